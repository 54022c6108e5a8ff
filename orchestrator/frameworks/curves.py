"""A run's losses at every step, read from the logs of its attempts."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.frameworks.logs import LogReader
from orchestrator.trainer_logs.curves import Curve, feed_file


def read_curve(paths: Sequence[Path], patterns: Sequence[str] = ()) -> Curve:
    """`paths` are the logs of a run's attempts, in order."""
    curve = Curve()
    for attempt, path in enumerate(paths, 1):
        with suppress(FileNotFoundError):  # An attempt that was cancelled in the queue has no log.
            curve = curve.continued_by(_read_attempt(path, attempt, patterns))
    return curve


def _read_attempt(path: Path, attempt: int, patterns: Sequence[str]) -> Curve:
    curve = Curve()
    redrawn: dict[str, dict[int, float]] = {}

    def on_redrawn_loss(step: int, name: str, loss: float | None) -> None:
        redrawn.setdefault(name, {})[step] = math.nan if loss is None else loss

    on_loss = partial(curve.add, attempt)
    reader = LogReader(patterns, on_loss=on_loss, on_redrawn_loss=on_redrawn_loss)
    feed_file(path, reader, partial(curve.extend, attempt))
    if reader.redrawn_exactly:
        for name, losses in redrawn.items():
            curve = curve.corrected(name, losses, lambda _: attempt)
    return curve
