"""Whether a run began where it should: at step 0, at its parent's checkpoint, or at `first_step`.

A run that began earlier did not load its checkpoint. One that began later loaded some other run's.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import FIRST_GAPS, Attempt, Cause, Fault, Progress, Reason
from orchestrator.model.script import BranchPoint, Script
from orchestrator.model.state import Run, State, Status

UNEVEN_SLACK = 3  # A trainer that logs by the clock may leave this many times its usual gap.


class Start(Struct, frozen=True):
    """Where an attempt has to begin."""

    step: int
    parent: int | None = None  # The row whose checkpoint has that step.
    may_resume: bool = False  # An earlier attempt may have saved, so it may begin later.

    def lead(self, progress: Progress) -> int:
        """How many steps after the start its first report came, if that has to be explained."""
        return 0 if self.may_resume else max(0, (progress.first_step or 0) - self.step)


def start_of(script: Script, point: BranchPoint | None, earlier: Sequence[Attempt]) -> Start | None:
    """None if nothing is known of it."""
    may_resume = any(each.may_have_saved for each in earlier)
    if isinstance(script.first_step, int):
        return Start(script.first_step, None, may_resume)
    if point and point.pinned is not None and (script.first_step or point.into):
        return Start(point.pinned, point.idx, may_resume)
    return Start(0, None, may_resume) if script.first_step else None


def wrong_start(progress: Progress, start: Start | None, *, ended: bool) -> Fault | None:
    """By the attempt's own log. None until that leaves no doubt."""
    if start is None or progress.first_step is None:
        return None
    if progress.first_step < start.step - 1:  # A trainer may count its steps from 0.
        # With no loss under it, a progress bar may be the data's and not training's.
        has_loss = progress.train_loss is not None or progress.val_loss is not None
        is_training = has_loss or (progress.step or 0) >= (progress.total_steps or 0)
        return _too_early(progress.first_step, start) if is_training else None
    if not ended and len(progress.first_gaps) < FIRST_GAPS:
        return None
    interval = log_interval(progress)
    is_late = interval is not None and start.lead(progress) > interval + 1
    return _too_late(progress.first_step, start.step) if is_late else None


def log_interval(progress: Progress) -> int | None:
    """The most steps that its trainer may leave unlogged. One gap may be a short last one."""
    gaps = progress.first_gaps
    if len(gaps) < 2:
        return None
    return max(gaps) * (1 if set(gaps[:-1]) == {max(gaps)} else UNEVEN_SLACK)


def wrongly_started(state: State, run_keys: Collection[str]) -> Iterator[Run]:
    """Of these runs, the done ones that logged too little to judge, by others of their command."""
    for run in (state.runs[key] for key in run_keys):
        first = next((each for each in run.attempts if each.unexplained_lead), None)
        if not (first and run.status is Status.DONE):
            continue
        alike = (each for each in state.trainings if _has_the_command_of(run, each))
        intervals = [_interval_for(run, each) for each in alike]
        widest = any(intervals) and max([*intervals, *first.progress.first_gaps])
        if widest and first.unexplained_lead > widest + 1:
            began = first.progress.first_step or 0
            fault = _too_late(began, began - first.unexplained_lead)
            attempts = (*run.attempts[:-1], replace(run.attempts[-1], fault=fault))
            yield replace(run.becomes(Status.FAILED), fault=fault, attempts=attempts)


def _has_the_command_of(run: Run, other: Run) -> bool:
    return (run.recipe, run.inputs.get("command")) == (other.recipe, other.inputs.get("command"))


def _interval_for(run: Run, other: Run) -> int:
    """The log interval that `other` suggests for `run`, or 0 if its log shows none.

    Where the interval equals one of its values, such as `log_every`, the run's own value counts.
    """
    interval = max((log_interval(each.progress) or 0 for each in other.attempts), default=0)
    names = (name for name, text in other.inputs.items() if text == str(interval))
    own = (int(text) for name in names if (text := run.inputs.get(name, "")).isdecimal())
    return interval and max([interval, *own])


def _too_early(began: int, start: Start) -> Fault:
    if start.parent is None:
        what = f"not at step {start.step}. Have the trainer load its checkpoint, or mend first_step"
    else:
        what = (
            f"not at step {start.step} of row {start.parent}. Have the trainer resume from its "
            "run folder, or give it {{ parent.checkpoint }}. If it counts anew, set first_step = 0"
        )
    message = f"it began at step {began}, {what} under [logs]"
    return Fault(Reason.WRONG_START, message, cause=Cause.READ_FROM_LOG)


def _too_late(began: int, expected: int) -> Fault:
    message = (
        f"it began at step {began}, not at step {expected}, so it resumed a checkpoint that is not "
        "its own. Have the trainer save in {{ run_dir }}, or set first_step under [logs]"
    )
    return Fault(Reason.WRONG_START, message, cause=Cause.READ_FROM_LOG)
