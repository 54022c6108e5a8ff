"""Telling a hang from a slow start, a long ending and a program that reports no steps."""

import math

from orchestrator.records.durations import brief_time
from orchestrator.records.progress import Fault, Progress, Reason
from orchestrator.records.settings import RetryPolicy


def hang(
    progress: Progress, silence: float, expects_steps: bool, policy: RetryPolicy
) -> Fault | None:
    """`silence` is the time since the last new step, or since the launch."""
    if progress.step is None:
        late = (expects_steps or progress.total_steps) and silence > policy.startup
        return Fault(Reason.HANG, f"no step in the first {brief_time(silence)}") if late else None
    # Step 0 comes before compiling and warming up; after the last come an evaluation and a save.
    training = 0 < progress.step < (progress.total_steps or math.inf) and not progress.finished
    if silence > (policy.hang_after if training else max(policy.startup, policy.hang_after)):
        return Fault(Reason.HANG, f"no new step for {brief_time(silence)} after {progress.step}")
    return None
