"""Whether an attempt that has ended is done, and if not, why. The runner and --reparse ask here.

Exit code 0 alone proves nothing: a trainer gives it after saving on a preemption notice, and so
does an srun that has lost its node.
"""

import signal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import REQUEUED, Attempt, Fault, Progress, Reason
from orchestrator.model.script import Target

# For an attempt that was stopped for one of these reasons, the errors in its log that explain more.
_EXPLAINED_BY = {
    Reason.CANCELLED: (Reason.PREEMPTED, Reason.TIMEOUT, Reason.NODE_FAILURE),
    Reason.HANG: (Reason.OUT_OF_MEMORY, Reason.GPU_FAULT, Reason.NETWORK),
}

_BY_REPARSE = ", by --reparse"  # Ends the message of a failure that a later --reparse may undo.
_EXITED = "exited 0 "
_END = ("step", "total_steps", "finished", "evaluated_last", "ended_early")
_NO_TARGET = Fault(
    Reason.UNFINISHED,
    "its log names no target, so --reparse cannot tell whether it trained to its end. "
    "Give total_steps a pattern under [logs], or run `sweep retry`",
)


class Evidence(Struct, frozen=True):
    exit_code: int
    progress: Progress  # Filled in from earlier attempts, which may have named the target.
    logged: Fault | None = None  # The log's first real error.
    stop: Fault | None = None  # Why the script was told to stop, if it was.
    cut_off: bool = False  # The backend is ending the job, which makes exit code 0 meaningless.
    failed_step: Fault | None = None  # A training command failed, even if the script went on.
    suspicion: Fault | None = None  # A weaker sign that a training command failed.
    log_error: str | None = None  # Why the end of the log may be missing.
    stepped: bool = True  # This attempt itself logged a step.
    counts_from_zero: bool = False  # Some attempt's first step was step 0.
    target: Target | None = None
    tracked_step: int | None = None  # The step in the target's tracker file.


def verdict(evidence: Evidence) -> Fault | None:
    """Why the attempt is not done, or None if it is. The first rule that applies wins."""
    logged, stop = evidence.logged, evidence.stop
    exit_code = evidence.exit_code or (128 + signal.SIGTERM if evidence.cut_off else 0)
    short = _shortfall(evidence)
    reached = short is None and _names_target(evidence)
    failed = evidence.failed_step or (None if reached else evidence.suspicion)
    clean = exit_code == 0 and not failed

    if _is(logged, Reason.DIVERGED) and not _is(stop, Reason.CANCELLED):
        return logged
    if evidence.log_error and not stop:  # The trainer may also have died of the same full disk.
        return Fault(Reason.UNFINISHED, f"its log could not be written: {evidence.log_error}")
    if (
        clean
        and short is None
        and not evidence.log_error
        and (stop is None or (reached and _finished_anyway(evidence)))
    ):
        return None
    if stop == REQUEUED and _is(logged, Reason.NODE_FAILURE):
        return logged  # A node may be up again by the time that the runner asks Slurm about it.
    if stop:
        return logged if _is(logged, *_EXPLAINED_BY.get(stop.reason, ())) else stop
    if logged and logged.reason is Reason.CANCELLED:  # One srun step was cancelled, not the job.
        logged = replace(logged, reason=Reason.ERROR)
    if clean and short:
        return logged if logged and logged.reason is not Reason.ERROR else short
    return logged or (exit_code == 0 and failed) or _exit(exit_code)


def with_tracked_step(progress: Progress, target: Target | None, tracked: int | None) -> Progress:
    """Count the last step as reached if the tracker file holds it: often no log line does."""
    if target and tracked == target.steps:
        return replace(progress, step=tracked, total_steps=tracked)
    return progress


def may_have_ended_early(evidence: Evidence, own: Progress) -> bool:
    """Whether the attempt trained, and then ended short of its target unasked and with no error."""
    progress, target = evidence.progress, evidence.target
    total = target.steps if target else progress.total_steps
    troubled = evidence.exit_code or evidence.stop or evidence.cut_off or evidence.logged
    return (
        not (troubled or evidence.failed_step or evidence.suspicion or own.ended_early)
        and (bool(own.step) or own.train_loss is not None)
        and _short_of_total(progress, total, evidence.counts_from_zero) is not None
    )


def was_done(attempt: Attempt) -> bool:
    """Whether its runner, or an earlier --reparse, found the attempt done."""
    return attempt.fault is None or attempt.fault.message.endswith(_BY_REPARSE)


def is_open_to_reparse(attempt: Attempt) -> bool:
    """Whether the attempt's verdict rests only on how its output was read."""
    fault = attempt.fault or Fault(Reason.ERROR)
    by_reading = fault.reason is Reason.DIVERGED or fault.message.startswith(_EXITED)
    return was_done(attempt) or (by_reading and attempt.exit_code == 0 and not attempt.cut_off)


def with_known_end(
    stored: Attempt, progress: Progress, evidence: Evidence
) -> tuple[Progress, Evidence]:
    """What --reparse read, with the end that the runner saw in checkpoints that may now be gone."""
    known, target = stored.progress, evidence.target
    if known.ended_early == "may_end_early" or not was_done(stored):
        return progress, evidence
    evidence = replace(evidence, tracked_step=target.steps if target else None)
    total = evidence.progress.total_steps
    is_unproven = not total or evidence.stop or _shortfall(evidence)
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
        return fault and replace(fault, message=fault.message + _BY_REPARSE)
    if fault or _names_target(evidence):
        return fault
    return _NO_TARGET if _is(stored.fault, Reason.DIVERGED) else stored.fault


def _names_target(evidence: Evidence) -> bool:
    return bool(evidence.target or evidence.progress.total_steps or evidence.progress.finished)


def _finished_anyway(evidence: Evidence) -> bool:
    """Whether an attempt that was stopped at its last step had no work left.

    It had if it was still loading its checkpoint, or had not yet run its last evaluation.
    """
    progress = evidence.progress
    evaluated = progress.val_step in (None, progress.step) or progress.finished
    return evidence.stepped and (evaluated or progress.evaluated_last)


def _shortfall(evidence: Evidence) -> Fault | None:
    """How the run falls short of its target, if it has one."""
    progress, target = evidence.progress, evidence.target
    total = target.steps if target else progress.total_steps
    if progress.interrupted_by:
        where = _short_of_total(progress, total) or "before its end"
        return _unfinished(f"{where}, stopped by {progress.interrupted_by}")
    if progress.ended_early:
        return None
    # Steps 0 to 99 are all of 100. But a trainer that was stopped at 99 may count from 0 to 100.
    spare = int(evidence.counts_from_zero and not evidence.stop)
    if target and target.tracker:
        if (saved := evidence.tracked_step or 0) < target.steps:
            return _unfinished(f"with its checkpoint at step {saved} of {total}")
    elif total and (position := _short_of_total(progress, total, spare)):
        if (progress.step or 0) >= 0.9 * total:
            position += f". If that is its end, have it report step {total}"
        return _unfinished(position)
    if target and target.evaluated and not progress.evaluated_last:
        return _unfinished("before its final evaluation")
    return None


def _short_of_total(progress: Progress, total: int | None, spare: int = 0) -> str | None:
    """Where training stopped, if that is more than `spare` steps before `total`."""
    step = progress.step or 0
    short = total and not progress.finished and step + spare < total
    return f"at step {step} of {total}" if short else None


def _unfinished(state: str) -> Fault:
    return Fault(Reason.UNFINISHED, _EXITED + state)


def _is(fault: Fault | None, *reasons: Reason) -> bool:
    return fault is not None and fault.reason in reasons


def _exit(code: int) -> Fault:
    if code == 128 + signal.SIGKILL:
        return Fault(Reason.ERROR, "killed by SIGKILL, as happens when memory runs out")
    if code - 128 in signal.Signals.__members__.values():
        return Fault(Reason.ERROR, f"exit code {code} ({signal.Signals(code - 128).name})")
    return Fault(Reason.ERROR, f"exit code {code}")
