"""Telling a hang from a slow start, a long ending and a program that reports no steps."""

import math

from orchestrator.records.durations import brief_time
from orchestrator.records.progress import Fault, Progress, Reason
from orchestrator.records.settings import RetryPolicy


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
