"""Hugging Face's trainer_state.json, which has the exact figures that its log rounds or omits.

A run's folder can also hold the state of another training, such as the base model that it copied.
A copy may have a new time, so a state's figures count only if its loss is one that the run logged.
If the run logged nothing, they count if the file was written in the second half of the run,
because a copy is made before training starts.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from orchestrator.frameworks.huggingface import INCOMPLETE, STATE
from orchestrator.frameworks.huggingface.bar import all_figures, ran_out_of_epochs
from orchestrator.model.attempt import Progress, carried_on
from orchestrator.trainer_logs.names import standard_names
from orchestrator.trainer_logs.reports import Figures, is_summary

_PLACES = ("", "*/", "*/checkpoint-*/")
_QUICKEST_TRAINING = 2.0  # Seconds.


class _State(msgspec.Struct, frozen=True):
    global_step: int
    max_steps: int = 0
    epoch: float | None = None
    log_history: list[dict[str, Any]] = []
    best_global_step: int | None = None
    stateful_callbacks: dict[str, Any] | None = None

    @property
    def ended(self) -> bool:
        """Whether it was saved as training stopped, at its target or short of it."""
        summarised = any("train_samples_per_second" in entry for entry in self.log_history[-2:])
        control = (self.stateful_callbacks or {}).get("TrainerControl", {}).get("args", {})
        stopping = control.get("should_training_stop", False)
        return summarised or stopping or self.global_step >= self.max_steps

    @property
    def stopped_early(self) -> bool:
        """Whether an EarlyStoppingCallback had run out of patience at this step.

        Its counter is saved only with a checkpoint, and the last checkpoint may have been deleted
        for the best. So the evaluations since the best are counted too.
        """
        saved = (self.stateful_callbacks or {}).get("EarlyStoppingCallback", [])
        training = takewhile(lambda entry: "train_runtime" not in entry, self.log_history)
        evaluated = {
            entry.get("step", 0) for entry in training if _loss(entry, "val_loss") is not None
        }
        waited = sum(step > (self.best_global_step or math.inf) for step in evaluated)
        if not self.ended or self.global_step >= self.max_steps:
            return False
        return any(
            each.get("args", {}).get("early_stopping_patience", math.inf)
            <= max(
                each.get("attributes", {}).get("early_stopping_patience_counter", 0),
                waited if self.global_step in evaluated else 0,
            )
            for each in (saved if isinstance(saved, list) else [saved])
        )

    def after(self, step: int) -> "_State":
        later = [entry for entry in self.log_history if entry.get("step", math.inf) > step]
        return replace(self, log_history=later)

    def logged(self, figure: str) -> list[tuple[float, int]]:
        """Every "train_loss" or every "val_loss", each with its step."""
        return [
            (value, step)
            for entry in self.log_history
            if (value := _loss(entry, figure)) is not None
            and isinstance(step := entry.get("step", self.global_step), int)
        ]


def _loss(entry: dict[str, Any], figure: str) -> float | None:
    name = None if is_summary(entry) else standard_names(entry).get(figure)
    return value if name and isinstance(value := entry[name], int | float) else None


def with_trainer_state(
    progress: Progress,
    run_dir: Path,
    earlier: Progress | None = None,
    since: float = 0,
    until: float = math.inf,
    before: float = math.inf,
    inherited: int | None = None,
) -> Progress:
    """The progress with the figures of this run's newest state, unless the log went further.

    `earlier` is what the run's earlier attempts reported, and it ran from `since` until `until`.
    What was not written `before` the next attempt began belongs to a later one.
    A branch has `inherited` its parent's state, and so its history, up to that step.
    """
    earlier = earlier or Progress()
    newest = None
    silent = (progress.first_step, progress.train_loss, progress.val_loss) == (None, None, None)
    late = max(since + _QUICKEST_TRAINING, (since + until) / 2)
    for written, state in _states_of_target(run_dir, since, progress.total_steps, inherited):
        if written >= before:
            continue
        if _agrees_with_logs(state, progress, earlier) or (silent and written > late):
            return _with_early_stop(_with_losses(_with_position(progress, state), state), state)
        newest = newest or state
    if newest and _may_give_step(newest, progress, earlier):
        placed = _with_position(progress, newest)
        is_own = _logged_step(progress) == newest.global_step
        return _with_early_stop(placed, newest) if is_own else placed
    return progress


def saved_history(
    progress: Progress, run_dir: Path, since: float, inherited: int | None
) -> Iterator[tuple[int, Figures]]:
    """What was logged at each step, from the state that agrees with a run's progress."""
    states = (
        each for _, each in _states_of_target(run_dir, since, progress.total_steps, inherited)
    )
    state = next((each for each in states if _agrees_with_logs(each, progress, Progress())), None)
    if state is None:
        return
    seen = dict.fromkeys(("train_loss", "val_loss"), -1)
    for entry in state.log_history:
        step = entry.get("step", state.global_step)
        losses = {name: loss for name in seen if (loss := _loss(entry, name)) is not None}
        # A second validation at the last step may be of the best model, so the first counts.
        if is_summary(entry) or not isinstance(step, int) or any(seen[n] == step for n in losses):
            continue
        seen |= dict.fromkeys(losses, step)
        fields = {name: float(v) for name, v in entry.items() if type(v) in (int, float)}
        yield step, all_figures(fields) | losses


def _agrees_with_logs(state: _State, progress: Progress, earlier: Progress) -> bool:
    """Whether the state holds the run's latest logged loss, at a step that the run reached."""
    known = carried_on(earlier, progress)
    history, loss = state.logged("train_loss"), known.train_loss
    if not history and loss is None:
        history, loss = state.logged("val_loss"), known.val_loss
    step = _logged_step(progress)
    if step is None and progress.train_loss is None:
        # An earlier attempt that was killed may have trained on after its last record.
        step = _logged_step(earlier) if earlier.first_step is not None else None
    else:
        history = history[-1:]
    if loss is None or state.global_step < (step or 0):
        return False
    return any(
        _is_printed_as(saved, loss) and (step is None or at <= step) for saved, at in history
    )


def _is_printed_as(saved: float, printed: float) -> bool:
    """The Trainer prints four decimals, or from version 5 four digits."""
    return math.isclose(saved, printed, rel_tol=5e-4, abs_tol=5e-5)


def _may_give_step(state: _State, progress: Progress, earlier: Progress) -> bool:
    """Whether to take the step from a state whose loss the log does not confirm.

    If the log shows no step, a state short of its target keeps the run from being done, and a
    later attempt's state can then show that it is.
    """
    known = carried_on(earlier, progress)
    short = state.global_step < state.max_steps
    if (step := _logged_step(progress)) is not None:
        return short and step == state.global_step and known.train_loss is None
    if progress.finished:  # A state saved at this end would hold the last logged loss.
        return short and not (state.logged("train_loss") and known.train_loss is not None)
    if earlier.first_step is not None:
        return False
    held_back = earlier.step is not None and earlier.total_steps == state.max_steps
    return short or (held_back and known.train_loss is None)


def _logged_step(progress: Progress) -> int | None:
    """The step, unless it was only inferred from the Trainer's summary."""
    return None if progress.finished and progress.first_step is None else progress.step


def _with_position(progress: Progress, state: _State) -> Progress:
    # With no step in the log, this may be a checkpoint from long before its last line.
    if _logged_step(progress) is None and progress.finished and not state.ended:
        return replace(progress, total_steps=state.max_steps or None)
    step, total = state.global_step, state.max_steps
    ended_there = step == _logged_step(progress) or ran_out_of_epochs(step, total, state.epoch or 0)
    return replace(
        progress,
        step=step,
        total_steps=total or progress.total_steps,
        finished=progress.finished and (step >= total or ended_there),
        interrupted_by=None if 0 < total <= step else progress.interrupted_by,
    )


def _with_early_stop(progress: Progress, state: _State) -> Progress:
    return replace(progress, ended_early="early_stopping") if state.stopped_early else progress


def _with_losses(progress: Progress, state: _State) -> Progress:
    for loss, _ in state.logged("train_loss")[-1:]:
        if loss and math.isfinite(loss):
            progress = replace(progress, train_loss=loss)
    for loss, step in state.logged("val_loss")[-1:]:
        if _is_last_validation(loss, step, progress):
            cleared = tuple(name for name in progress.cleared if name != "val_loss")
            progress = replace(progress, val_loss=loss, val_step=step, cleared=cleared)
            if not math.isfinite(loss):
                progress = replace(progress, val_loss=None, cleared=(*cleared, "val_loss"))
    return progress


def _is_last_validation(loss: float, step: int, progress: Progress) -> bool:
    """Whether the state's last validation is the log's last, or one that came after it.

    After training, a script may evaluate its best model, which often only the log shows.
    """
    if not progress.has_validated:
        # A run that resumes from another's checkpoint inherits its history.
        return step >= (progress.first_step or 0)
    if progress.val_loss is not None and _is_printed_as(loss, progress.val_loss):
        return step >= (progress.val_step or 0)
    return progress.val_step is not None and step > progress.val_step


def _states_of_target(
    run_dir: Path, since: float, total: int | None, inherited: int | None
) -> Iterator[tuple[float, _State]]:
    """As `_states`, without those of another target and without what a branch inherited."""
    for written, state in _states(run_dir, since):
        if state.max_steps and total not in (None, state.max_steps):
            continue
        if not inherited:
            yield written, state
        elif state.global_step > inherited:
            yield written, state.after(inherited)


def _states(run_dir: Path, since: float) -> Iterator[tuple[float, _State]]:
    """The whole states that were written since then, with their times, the newest first."""
    written = []
    for place in _PLACES:
        for path in run_dir.glob(f"{place}{STATE}"):
            with suppress(OSError):  # The Trainer deletes old checkpoints as it goes.
                written.append((path.stat().st_mtime, len(str(path)), path))
    for mtime, _, path in sorted(written, reverse=True):
        # Some file systems keep only whole seconds.
        if mtime >= math.floor(since) and not path.with_name(INCOMPLETE).exists():
            with suppress(OSError, ValueError, msgspec.ValidationError):
                yield mtime, msgspec.convert(json.loads(path.read_bytes()), _State)
