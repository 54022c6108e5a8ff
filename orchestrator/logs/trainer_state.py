"""Hugging Face's trainer_state.json, which has the exact figures that its log rounds or omits."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from orchestrator.records.progress import Progress

_PLACES = ("", "*/", "*/checkpoint-*/")
_INCOMPLETE = "checkpoint-is-incomplete.txt"


class _State(msgspec.Struct, frozen=True):
    global_step: int
    max_steps: int = 0
    log_history: list[dict[str, Any]] = []
    stateful_callbacks: dict[str, Any] | None = None

    @property
    def ended(self) -> bool:
        """Whether it was saved as training stopped, at its target or short of it."""
        summarised = any("train_samples_per_second" in entry for entry in self.log_history[-2:])
        control = (self.stateful_callbacks or {}).get("TrainerControl", {}).get("args", {})
        stopping = control.get("should_training_stop", False)
        return summarised or stopping or self.global_step >= self.max_steps

    def last(self, key: str) -> tuple[float | None, int | None]:
        """The latest value logged under the key, if it is finite, and its step."""
        for entry in reversed(self.log_history):
            if isinstance(value := entry.get(key), int | float):
                return (value, entry.get("step")) if math.isfinite(value) else (None, None)
        return None, None


def with_trainer_state(progress: Progress, run_dir: Path) -> Progress:
    """The progress, improved by the newest whole state unless the log went further."""
    state = _newest(run_dir)
    inferred = progress.finished and progress.first_step is None
    logged = None if inferred else progress.step
    if state is None or state.global_step < (logged or 0):
        return progress
    # With no step in the log, this may be a checkpoint from long before its last line.
    if logged is None and progress.finished and not state.ended:
        return replace(progress, total_steps=state.max_steps or None)
    progress = replace(
        progress,
        step=state.global_step,
        total_steps=state.max_steps or progress.total_steps,
        finished=progress.finished and state.global_step >= state.max_steps,
    )
    train_loss, _ = state.last("loss")
    if train_loss:
        progress = replace(progress, train_loss=train_loss)
    val_loss, val_step = state.last("eval_loss")
    if val_loss is not None and (val_step or 0) >= (progress.val_step or 0):
        progress = replace(progress, val_loss=val_loss, val_step=val_step)
    return progress


def _newest(run_dir: Path) -> _State | None:
    written = []
    for place in _PLACES:
        for path in run_dir.glob(f"{place}trainer_state.json"):
            with suppress(OSError):  # The Trainer deletes old checkpoints as it goes.
                written.append((path.stat().st_mtime_ns, len(str(path)), path))
    for *_, path in sorted(written, reverse=True):
        if not path.with_name(_INCOMPLETE).exists():
            with suppress(OSError, ValueError, msgspec.ValidationError):
                return msgspec.convert(json.loads(path.read_bytes()), _State)
    return None
