"""What happens between attempts: whether a run continues, and whether a job may start it.

Runners and passes both ask here, so they cannot disagree.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.model.attempt import NO_OUTCOME, Attempt, Cause, Fault, Reason
from orchestrator.model.settings import RetryPolicy, Settings
from orchestrator.model.state import Run, State, Status
from orchestrator.model.units import count


class Rule(NamedTuple):
    status: Status  # WAITING means that the run continues, until it has stalled too often.
    blames_node: bool = False  # The fault counts against its nodes; see `nodes.py`.
    excused: bool = False  # The attempt is no stall if it ended before its first step.


RULES = {
    Reason.PREEMPTED: Rule(Status.WAITING, excused=True),
    Reason.TIMEOUT: Rule(Status.WAITING),
    Reason.UNFINISHED: Rule(Status.WAITING),
    Reason.HANG: Rule(Status.WAITING),
    Reason.NETWORK: Rule(Status.WAITING),
    Reason.NODE_FAILURE: Rule(Status.WAITING, blames_node=True),
    Reason.GPU_FAULT: Rule(Status.WAITING, blames_node=True),
    Reason.OUT_OF_MEMORY: Rule(Status.FAILED),
    Reason.DIVERGED: Rule(Status.FAILED),
    Reason.ERROR: Rule(Status.FAILED),
    Reason.WRONG_START: Rule(Status.FAILED),
    Reason.CANCELLED: Rule(Status.CANCELLED, excused=True),
    Reason.PRUNED: Rule(Status.CANCELLED, excused=True),
}
CONTINUES = frozenset(reason for reason, rule in RULES.items() if rule.status is Status.WAITING)
BY_US = (Cause.STOPPED_BY_US, Cause.ASKED_TO_SAVE)  # As for a pause, which costs no retry.
# A job or a script that never starts says nothing about the row, so it gets this many times as many
# tries. With the pauses between them, a disk or an installation may be away for half an hour.
FALSE_STARTS_A_STALL = 3
LAST_PASS = 60  # Seconds for which a job whose attempt has ended is left to make its pass.


def after(attempts: Sequence[Attempt], policy: RetryPolicy) -> tuple[Status, Fault | None]:
    """The status that a run takes when the last of these attempts has ended, and why."""
    fault = attempts[-1].fault
    if fault is None:
        return Status.DONE, None
    if fault.reason not in CONTINUES:
        return RULES[fault.reason].status, fault
    if (unstarted := _false_starts(attempts)) > FALSE_STARTS_A_STALL * policy.max_stalls:
        gave_up = f"its script was not started in {unstarted} attempts"
        return Status.FAILED, Fault(fault.reason, f"{gave_up}: {fault.message or fault.reason}")
    stalled = stalls(attempts)
    if stalled and stalled >= policy.max_stalls and not _leapt_ahead(attempts[-stalled - 1 :]):
        gave_up = f"no lasting progress in {count(stalled, 'attempt')}"
        return Status.FAILED, Fault(fault.reason, f"{gave_up}: {fault.message or fault.reason}")
    return Status.WAITING, None


def halved(state: State, now: float) -> Iterator[Run]:
    """The runs that ran out of memory and go on with the script for a smaller value."""
    for run in state.runs.values():
        fault = run.fault if run.halving and run.status is Status.FAILED else None
        if run.halving and fault and fault.reason is Reason.OUT_OF_MEMORY:
            used = run.halving.value_of(run.script)
            if smaller := [script for n, script in run.halving.scripts.items() if n < used]:
                again = run.dismiss(Status.WAITING, saves_until=now + LAST_PASS)
                yield replace(again, script=smaller[0], forgiven=len(run.attempts))


def runner_requeues(attempts: Sequence[Attempt], settings: Settings, *, may_requeue: bool) -> bool:
    """Whether the runner continues the run by requeueing its own job, without waiting for a pass.

    It leaves the run to a pass if a node is suspect or there is a budget, since only a pass knows
    which nodes to avoid and what the other rows have spent.
    """
    fault = attempts[-1].fault
    needs_a_pass = settings.budget_gpu_hours is not None or (
        fault is not None and RULES[fault.reason].blames_node
    )
    return may_requeue and not needs_a_pass and after(attempts, settings.retry)[0] is Status.WAITING


def job_makes_a_pass(attempt: Attempt) -> bool:
    """Not if the job only goes back into the queue, nor if a pass is what stopped it.

    A job that Slurm is ending may be killed while it holds the lock. Only a cancel is worth that,
    since after `scancel -u` no keeper is left to tell the sheet.
    """
    if attempt.cut_off and not (attempt.fault and attempt.fault.reason is Reason.CANCELLED):
        return False
    return not attempt.requeued and attempt.cause is not Cause.STOPPED_BY_US


def only_reports(attempt: Attempt) -> bool:
    """Whether the job's pass must submit nothing: after `scancel -u`, its user wants no new job."""
    fault = attempt.fault
    return fault is not None and fault.reason is Reason.CANCELLED and fault.cause not in BY_US


def objection_to_start(
    attempts: Sequence[Attempt],
    token: str,
    policy: RetryPolicy,
    *,
    permitted: bool,
    outdated: bool = False,
) -> str | None:
    """Why the job with this token must not start an attempt after these, or None if it may."""
    if not permitted:
        return "it was cancelled or given to a later job"
    if attempts and attempts[-1].done:
        return "it is done"
    if outdated:
        return "it was edited, and gets a new job"
    # The same token means a requeue, which Slurm may have made without regard to our rules.
    # A new token comes from a pass, which has applied them.
    if attempts and attempts[-1].token == token:
        status, fault = after([each.closed(NO_OUTCOME) for each in attempts], policy)
        if status is Status.FAILED and fault:
            return f"it has failed: {fault.message}"
    return None


def stalls(attempts: Sequence[Attempt]) -> int:
    """How many attempts in a row, up to the last, resumed no later than the one before."""
    stalled, resumed_at, we_stopped_it = 0, None, False
    for attempt in attempts:
        start = attempt.progress.first_step
        if start is not None:
            if resumed_at is None or start > resumed_at:
                stalled = 0
            elif not we_stopped_it:
                stalled += 1
            resumed_at, we_stopped_it = start, attempt.cause in BY_US
        elif attempt.script_started and not _is_excused(attempt):
            stalled += 1
    return stalled


def _false_starts(attempts: Sequence[Attempt]) -> int:
    """How many attempts in a row, up to the last, ended before their script started."""
    unstarted = takewhile(lambda attempt: not attempt.script_started, reversed(attempts))
    return sum(not _is_excused(attempt) for attempt in unstarted)


def _is_excused(attempt: Attempt) -> bool:
    return attempt.fault is None or RULES[attempt.fault.reason].excused


def _leapt_ahead(attempts: Sequence[Attempt]) -> bool:
    """Whether the last attempt trained over ten times as many steps as any of the others.

    It earns one more attempt, which shows by where it resumes whether those steps were saved.
    """
    lengths = ((a.progress.step or 0) - (a.progress.first_step or 0) for a in attempts)
    # A length is negative if the script began a second training, which counts its steps anew.
    *earlier, last = (max(0, length) for length in lengths)
    return last > 10 * (1 + max(earlier, default=last))


def lost_steps(attempts: Sequence[Attempt]) -> tuple[int, int] | None:
    """The latest time that a trainer was told to save and then did not resume from there.

    Gives the step that it had logged, and the first step that it logged afterwards.
    """
    stepped = [attempt for attempt in attempts if attempt.progress.first_step is not None]
    for stopped, resumed in reversed(list(pairwise(stepped))):
        reached, began = stopped.progress.step or 0, resumed.progress.first_step or 0
        if stopped.told_to_save and began < reached:
            return reached, began
    return None


def restarted(attempts: Sequence[Attempt]) -> bool:
    """Whether the run went back to its beginning, where it should have resumed."""
    stepped = [a.progress for a in attempts if a.progress.first_step is not None]
    if len(stepped) < 2:
        return False
    beginning = stepped[0].first_step or 0
    furthest = max(progress.step or 0 for progress in stepped[:-1])
    return (stepped[-1].first_step or 0) <= beginning < furthest
