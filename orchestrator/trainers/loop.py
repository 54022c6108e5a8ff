"""The training loop of both trainers. It resumes, steps, reports, and saves on SIGTERM.

A checkpoint appears whole or not at all: it is written in `partial/`, and renamed to `step-N/`.
"""

import json
import math
import os
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

import click
import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn

from orchestrator.trainers import process
from orchestrator.trainers.corpus import Corpus
from orchestrator.trainers.recipe import Flags, Recipe

T = TypeVar("T")

PROGRESS_FILE = "progress.json"


class Engine(Protocol):
    """A model and its optimizer, on one rank.

    Every rank is given the whole batch and returns its share of the loss. The shares of all ranks
    add up to the batch's mean loss.
    """

    device: torch.device
    optimizer: torch.optim.Optimizer

    def backward(self, batch: Tensor) -> float:
        """Leave the gradient of the whole batch on this rank's parameters."""

    def evaluate(self, batch: Tensor) -> float: ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """The training loop sets the learning rate before each step."""
    return torch.optim.AdamW(parameters, lr=0.0, betas=(0.9, 0.95), fused=True)


def make_repeatable(seed: int) -> None:
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        # Some of CUDA's fastest kernels add in an order that changes from call to call.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


class Ranks:
    """The processes of a run, one or many. Every rank must make the same calls."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._alone = not dist.is_initialized()
        self.is_first = self._alone or dist.get_rank() == 0

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        if not self._alone:
            dist.all_reduce(total)
        return total.item()

    def any(self, condition: bool) -> bool:
        return self.sum(condition) > 0

    def count(self) -> int:
        """The ranks that answer. WORLD_SIZE also counts any that a launcher left unconnected."""
        return round(self.sum(1))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self._alone:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def wait_for_all(self) -> None:
        self.sum(0)

    def disconnect(self) -> None:
        if not self._alone:
            self.wait_for_all()
            dist.destroy_process_group()


@dataclass(frozen=True)
class Progress:
    """How far a run has come: what a checkpoint holds besides tensors."""

    recipe: Recipe
    step: int = 0
    train_loss: float | None = None
    seconds: float = 0.0  # Time spent in training steps, over all attempts.
    results: dict[str, int | float] | None = None  # Set by the last step.


class Checkpoints:
    def __init__(self, flags: Flags, engine: Engine, ranks: Ranks) -> None:
        self._folder = flags.out
        # Another run may branch from any regular checkpoint of a run with a constant rate.
        self._keep_every = None if flags.recipe.cooldown is None else flags.save_every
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
        if recipe.continues(progress.recipe, progress.step):  # It may be a parent's checkpoint.
            progress = replace(progress, recipe=recipe, results=None)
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
            step = int(checkpoint.name.removeprefix("step-"))
            if not self._keep_every or step % self._keep_every:
                shutil.rmtree(checkpoint)

    def _complete(self) -> list[Path]:
        return list(self._folder.glob("step-" + "[0-9]" * 9))

    def _require_same(self, saved: Recipe, wanted: Recipe) -> None:
        differences = [
            f"no --{name}" if value is None else f"--{name} {value}"
            for name, value in asdict(saved).items()
            if value != getattr(wanted, name)
        ]
        if differences:
            raise click.UsageError(
                f"{self._folder} holds a run with {' '.join(differences)}. "
                "Give the same flags to resume it, or another --out."
            )


class Loop:
    def __init__(self, flags: Flags, engine: Engine) -> None:
        self._flags = flags
        self._recipe = flags.recipe
        self._engine = engine
        self._ranks = Ranks(engine.device)
        self._corpus = Corpus(flags.recipe)
        self._checkpoints = Checkpoints(flags, engine, self._ranks)

    def run(self) -> NoReturn:
        progress = self._checkpoints.resume(self._recipe)
        self._report(progress)
        process.listen_for_sigterm()
        # All ranks stop if any got SIGTERM. One that stopped alone would hang the others.
        while not progress.results and not self._ranks.any(process.sigterm_received()):
            progress = self._step(progress)
            if progress.step == self._recipe.total_steps:
                progress = replace(progress, results=self._results(progress))
            if progress.results or progress.step % self._flags.save_every == 0:
                self._checkpoints.save(progress)
            if progress.results or progress.step % self._flags.log_every == 0:
                self._report(progress)
        if not progress.results:
            self._stop(progress)
        self._ranks.disconnect()
        process.exit_cleanly(self._engine)

    def _step(self, before: Progress) -> Progress:
        started = time.perf_counter()
        step = before.step + 1
        loss = self._ranks.sum(self._engine.backward(self._corpus.training_batch(step)))
        optimizer = self._engine.optimizer
        for group in optimizer.param_groups:
            group["lr"] = self._recipe.lr_at(step)
        optimizer.step()
        optimizer.zero_grad()
        after = Progress(self._recipe, step, loss, before.seconds + time.perf_counter() - started)
        self._require_finite(loss, after)
        return after

    def _results(self, progress: Progress) -> dict[str, float]:
        with torch.no_grad():
            share = statistics.fmean(map(self._engine.evaluate, self._corpus.validation_batches()))
        val_loss = self._ranks.sum(share)
        self._require_finite(val_loss, progress)
        tokens = progress.step * self._recipe.tokens_per_step
        return {
            "val_loss": val_loss,
            "params": self._recipe.params,
            "non_embedding_params": self._recipe.non_embedding_params,
            "tokens": tokens,
            "tokens_per_second": round(tokens / progress.seconds),
            "peak_memory_mb": max(self._ranks.gather(_peak_memory_mb(self._engine.device))),
            "world_size": self._ranks.count(),
        }

    def _stop(self, progress: Progress) -> None:
        self._checkpoints.save(progress)
        self._report(progress)
        if self._ranks.is_first:
            click.echo(f"Stopped by SIGTERM at step {progress.step}.", err=True)

    def _require_finite(self, loss: float, progress: Progress) -> None:
        if not math.isfinite(loss):
            self._report(progress)
            raise click.ClickException(f"The loss is {loss} at step {progress.step}. Lower --lr.")

    def _report(self, progress: Progress) -> None:
        line: dict[str, float] = {"step": progress.step, "total_steps": self._recipe.total_steps}
        if progress.train_loss is not None:
            line["train_loss"] = progress.train_loss
        if self._ranks.is_first:
            click.echo(json.dumps(line | (progress.results or {})))


def _peak_memory_mb(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) // 2**20
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // units_per_mb


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
