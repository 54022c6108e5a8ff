"""Whether to stop an attempt that is running, how, and what to record as the cause.

The runner asks `stop_for_log` and `stop_for_claim` regularly, and the rest when a signal arrives.
What becomes of the run afterwards is in `attempts.py`. All times are in seconds.
"""

import math
from enum import Enum, auto

from msgspec import Struct

from orchestrator.model.attempt import (
    ASKED_TO_SAVE,
    STOPPED_BY_US,
    TIME_IS_UP,
    Cause,
    Fault,
    Progress,
    Reason,
)
from orchestrator.model.settings import RetryPolicy
from orchestrator.model.units import brief_time

# A stray SIGTERM may come in every attempt. As a preemption, it would be retried for ever.
SIGNALLED = Fault(Reason.UNFINISHED, "the job was sent SIGTERM")
SUPERSEDED = Fault(Reason.NODE_FAILURE, "a later attempt took over", cause=Cause.SUPERSEDED)


class Method(Enum):
    WARN = auto()  # A signal to the trainers only, which have until the time limit to save.
    END = auto()  # SIGTERM to every process, and SIGKILL soon after.
    KILL = auto()  # SIGKILL at once, so that no checkpoint is written.


class Stop(Struct, frozen=True):
    method: Method
    why: Fault | None  # None leaves the cause to the log and the exit code.
    delay: float = 0


# The delay lets the other nodes log their errors, one of which may be the real cause.
AFTER_A_NODE_FAILED = Stop(Method.KILL, None, delay=5)
AT_THE_TIME_LIMIT = Stop(Method.END, TIME_IS_UP)  # For a backend that does not enforce the limit.


class Activity(Struct, frozen=True):
    """What the runner has seen of a running attempt."""

    progress: Progress
    since_step: float  # Since the last new step, or since the launch.
    since_output: float
    expects_steps: bool = False  # The script has a target, or an earlier attempt logged steps.
    divergence: Fault | None = None
    wrong_start: Fault | None = None
    nodes: int = 1
    script_failed: bool = False  # The script has exited with an error on some node.


def stop_for_log(activity: Activity, policy: RetryPolicy) -> Stop | None:
    if activity.script_failed and activity.nodes > 1:
        return AFTER_A_NODE_FAILED
    if activity.wrong_start:
        return Stop(Method.KILL, activity.wrong_start)
    if activity.divergence and policy.stop_diverged:
        return Stop(Method.KILL, activity.divergence)
    if silence := _hang(activity, policy):
        return Stop(Method.END, Fault(Reason.HANG, silence))
    return None


def _hang(activity: Activity, policy: RetryPolicy) -> str | None:
    """What has been missing from the log for too long, if anything."""
    progress, since_step = activity.progress, activity.since_step
    if progress.step is None:
        late = (activity.expects_steps or progress.total_steps) and since_step > policy.startup
        return f"no step in the first {brief_time(since_step)}" if late else None
    patience = max(policy.startup, policy.hang_after)
    last_step = (progress.total_steps or math.inf) - (progress.first_step == 0)
    if progress.finished or progress.step >= last_step:  # An evaluation or a save prints no steps.
        late = activity.since_output > patience
        return f"no output for {brief_time(activity.since_output)} after training" if late else None
    # Step 0 is logged before the model is compiled and warmed up, so step 1 may take long.
    late = since_step > (policy.hang_after if progress.step else patience)
    return f"no new step for {brief_time(since_step)} after {progress.step}" if late else None


def stop_for_claim(*, superseded: bool, permitted: bool, may_save: bool = False) -> Stop | None:
    """A superseded attempt must not save, since the later one is using the same run folder."""
    if superseded:
        return Stop(Method.KILL, SUPERSEDED)
    if may_save:
        return Stop(Method.WARN, ASKED_TO_SAVE)
    return None if permitted else Stop(Method.END, STOPPED_BY_US)


def stop_for_time_limit(
    policy: RetryPolicy,
    *,
    time_limit: float | None,
    time_left: float,
    backend_cause: Fault | None,
    backend_silent: bool,
) -> Stop | None:
    """When to tell the trainer to save. If the answer has a delay, ask again after it.

    Slurm's warning signal can be a minute early, and is also sent for a preemption. So the signal
    is taken at its word only when Slurm does not answer how much time is left.
    """
    if backend_cause or backend_silent:
        return Stop(Method.WARN, backend_cause or TIME_IS_UP)
    if not time_limit:
        return None
    early_by = time_left - policy.warning_lead(time_limit)
    return Stop(Method.WARN, TIME_IS_UP, delay=early_by if early_by > 0.5 else 0)


def why_stopped(
    *, runner_cause: Fault | None, backend_cause: Fault | None, permitted: bool, signalled: bool
) -> Fault | None:
    """Why the script was stopped, or None if it ended by itself. The first that applies wins."""
    ours = runner_cause and runner_cause.cause
    if ours in (Cause.SUPERSEDED, Cause.ASKED_TO_SAVE):
        return runner_cause
    if not permitted:
        return STOPPED_BY_US
    # The script answered the warning by requeueing its job, as Lightning does.
    if ours is Cause.TIME_IS_UP and backend_cause and backend_cause.cause is Cause.REQUEUED:
        return TIME_IS_UP
    return backend_cause or runner_cause or (SIGNALLED if signalled else None)
