"""What happens after an attempt. Runners and passes both ask here, so they cannot disagree."""

import math
from collections.abc import Sequence

from orchestrator.model.attempt import Attempt, Fault, Progress, Reason
from orchestrator.model.settings import RetryPolicy
from orchestrator.model.state import Status
from orchestrator.model.units import brief_time

CONTINUES = frozenset(
    {
        Reason.PREEMPTED,
        Reason.TIMEOUT,
        Reason.NODE_FAILURE,
        Reason.GPU_FAULT,
        Reason.NETWORK,
        Reason.HANG,
        Reason.UNFINISHED,
    }
)
BLAMES_NODE = frozenset({Reason.NODE_FAILURE, Reason.GPU_FAULT})
NOT_THE_ROWS_FAULT = frozenset({Reason.PREEMPTED, Reason.CANCELLED})


def after(attempts: Sequence[Attempt], policy: RetryPolicy) -> tuple[Status, Fault | None]:
    """The status that a run takes when the last of these attempts has ended, and why."""
    fault = attempts[-1].fault
    if fault is None:
        return Status.DONE, None
    if fault.reason is Reason.CANCELLED:
        return Status.CANCELLED, fault
    if fault.reason not in CONTINUES:
        return Status.FAILED, fault
    stalled = stalls(attempts)
    if stalled and stalled >= policy.max_stalls and not _broke_through(attempts[-stalled - 1 :]):
        gave_up = f"no lasting progress in {stalled} attempt{'s' * (stalled > 1)}"
        return Status.FAILED, Fault(fault.reason, f"{gave_up}: {fault.message or fault.reason}")
    return Status.WAITING, None


def stalls(attempts: Sequence[Attempt]) -> int:
    """How many attempts in a row, up to the last, resumed no later than the one before."""
    count, resumed_at = 0, None
    for attempt in attempts:
        start = attempt.progress.first_step
        if start is not None:
            count = 0 if resumed_at is None or start > resumed_at else count + 1
            resumed_at = start
        elif attempt.fault and attempt.fault.reason not in NOT_THE_ROWS_FAULT:
            count += 1
    return count


def _broke_through(attempts: Sequence[Attempt]) -> bool:
    """Whether the last went ten times as far as any other. Only the next can show if that lasts."""
    lengths = ((a.progress.step or 0) - (a.progress.first_step or 0) for a in attempts)
    *earlier, last = (max(0, length) for length in lengths)  # A second stage counts anew.
    return last > 10 * (1 + max(earlier, default=last))


def restarted(attempts: Sequence[Attempt]) -> bool:
    """Whether the run went back to its beginning, where it should have resumed."""
    stepped = [a.progress for a in attempts if a.progress.first_step is not None]
    if len(stepped) < 2:
        return False
    beginning = stepped[0].first_step or 0
    furthest = max(progress.step or 0 for progress in stepped[:-1])
    return (stepped[-1].first_step or 0) <= beginning < furthest


def hang(
    progress: Progress,
    since_step: float,
    since_output: float,
    expects_steps: bool,
    policy: RetryPolicy,
) -> Fault | None:
    """The times are seconds since the last new step and the last output, or since the launch."""
    if progress.step is None:
        late = (expects_steps or progress.total_steps) and since_step > policy.startup
        return (
            Fault(Reason.HANG, f"no step in the first {brief_time(since_step)}") if late else None
        )
    patience = max(policy.startup, policy.hang_after)
    last_step = (progress.total_steps or math.inf) - (progress.first_step == 0)
    if progress.finished or progress.step >= last_step:  # An evaluation or a save prints no steps.
        if since_output > patience:
            return Fault(Reason.HANG, f"no output for {brief_time(since_output)} after training")
    # Step 0 comes before compiling and warming up.
    elif since_step > (policy.hang_after if progress.step else patience):
        return Fault(Reason.HANG, f"no new step for {brief_time(since_step)} after {progress.step}")
    return None
