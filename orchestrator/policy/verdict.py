"""Whether an attempt that has ended is done, and if not, why. The runner and --reparse ask here.

An attempt is done only if none of the `RULES` has an objection. Exit code 0 alone proves nothing: a
trainer gives it after saving on a preemption notice, and so does a wrapper whose trainer crashed.
"""

import signal
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import Cause, Fault, Progress, Reason
from orchestrator.policy.targets import Goal


class Evidence(Struct, frozen=True):
    exit_code: int
    progress: Progress  # Filled in from earlier attempts, which may have named the target.
    goal: Goal = Goal()
    stepped: bool = True  # This attempt itself logged a step.
    wrong_start: Fault | None = None
    stop: Fault | None = None  # Why the script was told to stop, if it was.
    cut_off: bool = False  # The backend is ending the job, which makes exit code 0 meaningless.
    log_error: str | None = None  # Why the end of the log may be missing.
    not_launched: bool = False  # What failed was sweep's own way of starting the script.
    # The rest is what went wrong after its last step.
    logged: Fault | None = None  # The error that best explains a failure.
    standing_error: Fault | None = None  # As `logged`, but never noise at shutdown.
    failed_training: Fault | None = None  # A training command of the row's own script failed.
    failed_program: Fault | None = None  # Any program failed, and its script went on.
    work_left: Fault | None = None  # It was left in the background, or handed to another job.

    @property
    def shortfall(self) -> Fault | None:
        return self.goal.shortfall(self.progress, was_stopped=self.stop is not None)

    @property
    def reached_target(self) -> bool:
        return not self.shortfall and self.goal.is_shown_by(self.progress)


def _began_elsewhere(seen: Evidence) -> Fault | None:
    return seen.wrong_start


def _diverged(seen: Evidence) -> Fault | None:
    is_cancelled = _is(seen.stop, Reason.CANCELLED)
    return seen.logged if _is(seen.logged, Reason.DIVERGED) and not is_cancelled else None


def _was_stopped(seen: Evidence) -> Fault | None:
    """Unless it had logged its last step and evaluated it, and so had no work left."""
    stop, progress = seen.stop, seen.progress
    evaluated = progress.val_step == progress.step or progress.finished or progress.evaluated_last
    is_clean = not (seen.exit_code or seen.cut_off or seen.log_error or seen.failed_training)
    if stop is None or (is_clean and seen.reached_target and seen.stepped and evaluated):
        return None
    explaining = _EXPLAINED_BY.get(stop.cause) or _EXPLAINED_BY.get(stop.reason, ())
    return seen.logged if _is(seen.logged, *explaining) else stop


def _lost_its_log(seen: Evidence) -> Fault | None:
    """The trainer may also have died of the same full disk."""
    message = f"its log could not be written: {seen.log_error}"
    return Fault(Reason.UNFINISHED, message) if seen.log_error else None


def _was_not_launched(seen: Evidence) -> Fault | None:
    """Such an error says nothing of the row, and passes, as when sweep is being reinstalled."""
    fault = _exited_with_an_error(seen) if seen.not_launched else None
    return replace(fault, reason=Reason.UNFINISHED) if fault and _is(fault, Reason.ERROR) else None


def _exited_with_an_error(seen: Evidence) -> Fault | None:
    code = seen.exit_code or (128 + signal.SIGTERM if seen.cut_off else 0)
    return _explained(seen, _exit(code)) if code else None


def _a_program_failed(seen: Evidence) -> Fault | None:
    failed = seen.failed_training or (None if seen.reached_target else seen.failed_program)
    return failed and _explained(seen, failed)


def _left_work_undone(seen: Evidence) -> Fault | None:
    return None if seen.reached_target else seen.work_left


def _fell_short(seen: Evidence) -> Fault | None:
    short, logged = seen.shortfall, seen.logged
    return logged if short and logged and not _is(logged, *_VAGUE) else short


def _an_error_stands(seen: Evidence) -> Fault | None:
    if seen.reached_target or not seen.standing_error:
        return None
    return replace(_explained(seen, seen.standing_error), cause=Cause.READ_FROM_LOG)


# The first objection is the verdict.
RULES: tuple[Callable[[Evidence], Fault | None], ...] = (
    _began_elsewhere,
    _diverged,
    _was_stopped,
    _lost_its_log,
    _was_not_launched,
    _exited_with_an_error,
    _a_program_failed,
    _left_work_undone,
    _fell_short,
    _an_error_stands,
)

# For an attempt that was stopped in one of these ways, the errors in its log that explain more.
_EXPLAINED_BY: dict[Cause | Reason | None, tuple[Reason, ...]] = {
    Cause.REQUEUED: (Reason.NODE_FAILURE,),  # The node may be up again when the runner asks.
    Reason.CANCELLED: (Reason.PREEMPTED, Reason.TIMEOUT, Reason.NODE_FAILURE),
    Reason.HANG: (Reason.OUT_OF_MEMORY, Reason.GPU_FAULT, Reason.NETWORK),
}
_VAGUE = (Reason.ERROR, Reason.CANCELLED)


def verdict(evidence: Evidence) -> Fault | None:
    """Why the attempt is not done, or None if it is."""
    return next(filter(None, (rule(evidence) for rule in RULES)), None)


def may_have_ended_early(evidence: Evidence, own: Progress) -> bool:
    """Whether the attempt trained, and its only fault is that it ended short of its target."""
    trained = bool(own.step) or own.train_loss is not None
    declared = replace(evidence, progress=replace(evidence.progress, ended_early="may_end_early"))
    troubled = evidence.stop or evidence.logged or evidence.failed_program or evidence.work_left
    is_short = evidence.goal.steps_missing(evidence.progress) > 0 and not own.ended_early
    return trained and is_short and not (troubled or own.interrupted_by or verdict(declared))


def _explained(seen: Evidence, fault: Fault) -> Fault:
    """The log's error says more than an exit code. A cancel in it was of one step, not the job."""
    logged = seen.logged or fault
    return replace(logged, reason=Reason.ERROR) if logged.reason is Reason.CANCELLED else logged


def _is(fault: Fault | None, *reasons: Reason) -> bool:
    return fault is not None and fault.reason in reasons


def _exit(code: int) -> Fault:
    if code == 128 + signal.SIGKILL:
        return Fault(Reason.ERROR, "killed by SIGKILL, as happens when memory runs out")
    if code - 128 in signal.Signals.__members__.values():
        return Fault(Reason.ERROR, f"exit code {code} ({signal.Signals(code - 128).name})")
    return Fault(Reason.ERROR, f"exit code {code}")
