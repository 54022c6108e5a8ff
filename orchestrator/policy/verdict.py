"""Whether an attempt reached its target, and if not, why."""

import signal

from msgspec import Struct

from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.model.script import Target

_SLURMS_DOING = (Reason.PREEMPTED, Reason.TIMEOUT, Reason.NODE_FAILURE)
_CAUSES_OF_A_HANG = (Reason.OUT_OF_MEMORY, Reason.GPU_FAULT, Reason.NETWORK)


class Evidence(Struct, frozen=True):
    exit_code: int
    progress: Progress  # With what earlier attempts said, such as the target.
    logged: Fault | None = None  # The log's first real error.
    stop: Fault | None = None  # Why the script was told to stop, if it was.
    failed_step: Fault | None = None  # A training command failed, whatever the script went on to.
    suspicion: Fault | None = None  # One seems to have failed.
    stepped: bool = True  # This attempt itself said where training stands.
    counts_from_zero: bool = False
    target: Target | None = None
    tracked_step: int | None = None  # What the target's tracker file holds.


def verdict(evidence: Evidence) -> Fault | None:
    """None means done."""
    logged, stop = evidence.logged, evidence.stop
    if logged and logged.reason is Reason.DIVERGED and not _is(stop, Reason.CANCELLED):
        return logged
    short = shortfall(evidence)
    reached = short is None and _names_target(evidence)
    failed = evidence.failed_step or (None if reached else evidence.suspicion)
    clean = evidence.exit_code == 0 and not failed
    if clean and short is None and (stop is None or (reached and _had_wound_up(evidence))):
        return None
    if stop:
        knows_better = (stop.reason is Reason.CANCELLED and _is(logged, *_SLURMS_DOING)) or (
            stop.reason is Reason.HANG and _is(logged, *_CAUSES_OF_A_HANG)
        )
        return logged if knows_better else stop
    if logged and logged.reason is Reason.CANCELLED:  # Of one step, while the job went on.
        logged = Fault(Reason.ERROR, logged.message, logged.offset)
    if clean and short:
        return logged if logged and logged.reason is not Reason.ERROR else short
    return logged or (evidence.exit_code == 0 and failed) or _exit(evidence.exit_code)


def _names_target(evidence: Evidence) -> bool:
    return bool(evidence.target or evidence.progress.total_steps or evidence.progress.finished)


def _had_wound_up(evidence: Evidence) -> bool:
    """Whether a stop came too late to matter: not while resuming, nor before a last evaluation."""
    progress = evidence.progress
    evaluated = progress.val_step in (None, progress.step) or progress.finished
    return evidence.stepped and (evaluated or progress.evaluated_last)


def shortfall(evidence: Evidence) -> Fault | None:
    """How the run falls short of its target, if it has one."""
    progress, target = evidence.progress, evidence.target
    total = target.steps if target else progress.total_steps
    if target and target.tracker:
        if (evidence.tracked_step or 0) < target.steps:
            return _unfinished(
                f"with its checkpoint at step {evidence.tracked_step or 0} of {total}"
            )
    elif total and not progress.finished:
        step = progress.step or 0
        # Steps 0 to 99 are all of 100, unless the trainer was stopped and may count to 100.
        if step + (evidence.counts_from_zero and not evidence.stop) < total:
            cure = f". If that is its end, have it report step {total}" * (step >= 0.9 * total)
            return _unfinished(f"at step {step} of {total}{cure}")
    if target and target.evaluated and not progress.evaluated_last:
        return _unfinished("before its final evaluation")
    return None


def _unfinished(state: str) -> Fault:
    return Fault(Reason.UNFINISHED, f"exited 0 {state}")


def _is(fault: Fault | None, *reasons: Reason) -> bool:
    return fault is not None and fault.reason in reasons


def _exit(code: int) -> Fault:
    if code == 128 + signal.SIGKILL:
        return Fault(Reason.ERROR, "killed by SIGKILL, as happens when memory runs out")
    if code - 128 in signal.Signals.__members__.values():
        return Fault(Reason.ERROR, f"exit code {code} ({signal.Signals(code - 128).name})")
    return Fault(Reason.ERROR, f"exit code {code}")
