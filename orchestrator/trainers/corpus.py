"""The text to learn: the bytes of Python's standard library, which needs no download."""

import math
import sysconfig
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.trainers.recipe import Recipe

VALIDATION_TOKENS = 32_768


class Corpus:
    """Global batches of shape (batch, seq + 1): inputs and targets overlap in all but one token."""

    def __init__(self, recipe: Recipe) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._recipe = recipe
        self._training = _read(file for file in files if not _is_held_out(file))
        self._validation = _read(file for file in files if _is_held_out(file))

    def training_batch(self, step: int) -> Tensor:
        """Depends on the seed and the step alone, so a checkpoint needs no data state."""
        random = np.random.default_rng([self._recipe.seed, step])
        starts = random.integers(len(self._training) - self._recipe.seq, size=self._recipe.batch)
        return self._sequences(self._training, starts)

    def validation_batches(self) -> tuple[Tensor, ...]:
        """Spread evenly over the held-out files, and the same for every seed."""
        batches = math.ceil(VALIDATION_TOKENS / self._recipe.tokens_per_step)
        last_start = len(self._validation) - self._recipe.seq - 1
        starts = np.linspace(0, last_start, batches * self._recipe.batch, dtype=np.int64)
        return self._sequences(self._validation, starts).chunk(batches)

    def _sequences(self, text: NDArray[np.uint8], starts: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(text[starts[:, None] + np.arange(self._recipe.seq + 1)]).long()


def _is_held_out(file: Path) -> bool:
    return zlib.crc32(file.name.encode()) % 10 == 0


def _read(files: Iterable[Path]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(file.read_bytes() for file in files), dtype=np.uint8)
