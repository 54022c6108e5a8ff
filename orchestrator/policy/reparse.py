"""Which verdicts `--reparse` may change, and what it keeps of the runner's."""

from msgspec.structs import replace

from orchestrator.model.attempt import Attempt, Cause, Fault, Progress, Reason
from orchestrator.policy.verdict import Evidence, verdict

_END = ("step", "total_steps", "finished", "evaluated_last", "ended_early")
_NO_TARGET = Fault(
    Reason.UNFINISHED,
    "its log names no target, so --reparse cannot tell whether it trained to its end. "
    "Give total_steps a pattern under [logs], or run `sweep retry`",
)


def was_done(attempt: Attempt) -> bool:
    """Whether its runner, or an earlier --reparse, found the attempt done."""
    return attempt.fault is None or attempt.fault.cause is Cause.REPARSED


def is_open_to_reparse(attempt: Attempt) -> bool:
    """Whether the attempt's verdict rests only on how its output was read."""
    fault = attempt.fault or Fault(Reason.ERROR)
    by_reading = fault.reason is Reason.DIVERGED or fault.cause is Cause.READ_FROM_LOG
    return was_done(attempt) or (by_reading and attempt.exit_code == 0 and not attempt.cut_off)


def with_known_end(
    stored: Attempt, progress: Progress, evidence: Evidence
) -> tuple[Progress, Evidence]:
    """What --reparse read, with the end that the runner saw in checkpoints that may now be gone."""
    known, goal = stored.progress, evidence.goal
    if known.ended_early == "may_end_early" or not was_done(stored):
        return progress, evidence
    goal = replace(goal, tracked_step=goal.target.steps if goal.target else None)
    evidence = replace(evidence, goal=goal)
    total = evidence.progress.total_steps
    is_unproven = not total or evidence.stop or evidence.shortfall
    if stored.done and known.total_steps and total in (None, known.total_steps) and is_unproven:
        progress = replace(progress, **{name: getattr(known, name) for name in _END})
        reached = replace(evidence.progress, finished=True, evaluated_last=True)
        evidence = replace(evidence, progress=reached, stop=None)
    return progress, evidence


def verdict_on_reparse(stored: Attempt, evidence: Evidence) -> Fault | None:
    """The verdict on an attempt that is open to --reparse.

    A failed attempt becomes done only if it shows a target: what named the one that it missed may
    be gone, and a stored divergence does not say whether the attempt was also told to stop.
    """
    fault = verdict(evidence)
    if was_done(stored):
        message = fault and f"{fault.message}, by --reparse"
        return fault and replace(fault, message=message, cause=Cause.REPARSED)
    if fault or evidence.reached_target:
        return fault
    assert stored.fault
    return _NO_TARGET if stored.fault.reason is Reason.DIVERGED else stored.fault
