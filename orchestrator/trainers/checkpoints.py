"""Checkpoints that appear whole or not at all: written in `partial/`, renamed to `step-N/`."""

from __future__ import annotations

import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from orchestrator.trainers.recipe import Recipe

if TYPE_CHECKING:
    from orchestrator.trainers.loop import Engine, Ranks

PROGRESS_FILE = "progress.json"


@dataclass(frozen=True)
class Progress:
    """How far a run has come: what a checkpoint holds besides tensors."""

    recipe: Recipe
    step: int = 0
    train_loss: float | None = None
    seconds: float = 0.0  # Time spent in training steps, over all attempts.
    results: dict[str, int | float] | None = None  # Set by the last step.


class Checkpoints:
    def __init__(self, folder: Path, engine: Engine, ranks: Ranks) -> None:
        self._folder = folder
        self._engine = engine
        self._ranks = ranks
        self._saved_step = 0

    def resume(self, recipe: Recipe) -> Progress:
        """Load the latest checkpoint into the engine, if there is one."""
        # Nodes may see different cached listings of a shared folder, so the first rank chooses.
        latest = self._ranks.gather(max(self._complete(), default=None))[0]
        if latest is None:
            return Progress(recipe)
        progress = msgspec.json.decode((latest / PROGRESS_FILE).read_bytes(), type=Progress)
        self._require_same(progress.recipe, recipe)
        self._engine.load(latest)
        self._saved_step = progress.step
        return progress

    def save(self, progress: Progress) -> None:
        if progress.step == self._saved_step:
            return
        partial = self._folder / "partial"
        if self._ranks.is_first:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        self._ranks.wait_for_all()
        self._engine.save(partial)
        self._ranks.wait_for_all()
        if self._ranks.is_first:
            self._publish(partial, progress)
        self._saved_step = progress.step

    def _publish(self, partial: Path, progress: Progress) -> None:
        superseded = self._complete()
        (partial / PROGRESS_FILE).write_bytes(msgspec.json.encode(progress))
        _sync(*partial.iterdir(), partial)
        partial.rename(self._folder / f"step-{progress.step:09d}")
        _sync(self._folder)
        for checkpoint in superseded:
            shutil.rmtree(checkpoint)

    def _complete(self) -> list[Path]:
        return list(self._folder.glob("step-" + "[0-9]" * 9))

    def _require_same(self, saved: Recipe, wanted: Recipe) -> None:
        differences = [
            f"--{name} {value}"
            for name, value in asdict(saved).items()
            if value != getattr(wanted, name)
        ]
        if differences:
            raise click.UsageError(
                f"{self._folder} holds a run with {' '.join(differences)}. "
                "Give the same flags to resume it, or another --out."
            )


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
