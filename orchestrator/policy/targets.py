"""What a run has to reach, and how far short of that its output leaves it."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import Cause, Fault, Progress, Reason
from orchestrator.model.script import Target

_NO_STEP_READ = Fault(
    Reason.ERROR,
    "no step was read from its log, so nothing shows that it reached last_step. "
    "Give the step a pattern under [logs], or remove last_step",
    cause=Cause.READ_FROM_LOG,
)


class Goal(Struct, frozen=True):
    """A template's target outranks the log's total, which outranks `last_step`."""

    target: Target | None = None
    tracked_step: int | None = None  # The step in the target's tracker file.
    last_step: int | None = None  # From the config.
    unlogged_steps: int = 0  # A trainer that logs rarely may train so many after its last report.
    counts_from_zero: bool = False  # Some attempt's first step was step 0.
    results: str | None = None  # The files in which a stage has to leave its scores.
    unread_results: Fault | None = None  # Why it has none there.

    def is_shown_by(self, progress: Progress) -> bool:
        """Whether a run with no shortfall has shown its end, and not just lacked a target."""
        if self.target or self.results or progress.total_steps or progress.finished:
            return True
        return self.last_step is not None and self.steps_missing(progress) == 0

    def steps_missing(self, progress: Progress) -> int:
        """Steps 0 to 99 are all of 100."""
        short_by = (self._total(progress) or 0) - (progress.step or 0) - self.counts_from_zero
        return 0 if progress.finished else max(0, short_by)

    def shortfall(self, progress: Progress, *, was_stopped: bool) -> Fault | None:
        if was_stopped and self.counts_from_zero:  # At step 99, it may count from 0 to 100.
            return replace(self, counts_from_zero=False).shortfall(progress, was_stopped=True)
        target, step, total = self.target, progress.step or 0, self._total(progress)
        if self.unread_results or (progress.ended_early and not progress.interrupted_by):
            return self.unread_results
        if target and target.tracker:
            if (saved := self.tracked_step or 0) < target.steps:
                return _unfinished(f"with its checkpoint at step {saved} of {total}")
        elif self._is_by_config(progress) and progress.step is None:
            return _NO_STEP_READ
        elif self.steps_missing(progress) > self._allowance(progress):
            hint = f". If that is its end, have it report step {total}"
            is_near = step >= 0.9 * (total or 0)
            return _unfinished(f"at step {step} of {total}{hint if is_near else ''}")
        if target and target.evaluated and not progress.evaluated_last:
            return _unfinished("before its final evaluation")
        is_at_target = self.is_shown_by(progress) and not progress.finished
        if progress.interrupted_by and not is_at_target:
            return _unfinished(f"when {progress.interrupted_by} stopped it")
        return None

    def _total(self, progress: Progress) -> int | None:
        return self.target.steps if self.target else progress.total_steps or self.last_step

    def _is_by_config(self, progress: Progress) -> bool:
        return bool(self.last_step) and not (self.target or progress.total_steps)

    def _allowance(self, progress: Progress) -> int:
        """A trainer that names no target need not log its last step, if no report was due there."""
        return self.unlogged_steps if self._is_by_config(progress) else 0


def with_tracked_step(progress: Progress, target: Target | None, tracked: int | None) -> Progress:
    """Count the last step as reached if the tracker file holds it: often no log line does."""
    if target and tracked == target.steps:
        return replace(progress, step=tracked, total_steps=tracked)
    return progress


def _unfinished(state: str) -> Fault:
    return Fault(Reason.UNFINISHED, f"exited 0 {state}", cause=Cause.READ_FROM_LOG)
