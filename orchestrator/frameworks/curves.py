"""A run's losses and other metrics at every step, read from the logs of its attempts."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.frameworks.logs import LogReader
from orchestrator.trainer_logs.curves import Curve, feed_file
from orchestrator.trainer_logs.series import Spool


def read_curve(
    paths: Sequence[Path], patterns: Sequence[str] = (), spool: Spool | None = None
) -> Curve:
    """`paths` are the logs of a run's attempts, in order. Without a spool, only losses are read."""
    curve = Curve(spool)
    for attempt, path in enumerate(paths, 1):
        with suppress(FileNotFoundError):  # An attempt that was cancelled in the queue has no log.
            curve = curve.continued_by(_read_attempt(path, attempt, patterns, spool))
    return curve


def _read_attempt(path: Path, attempt: int, patterns: Sequence[str], spool: Spool | None) -> Curve:
    curve, redrawn = Curve(spool), Curve(spool)
    reader = LogReader(
        patterns,
        on_loss=partial(curve.add, attempt),
        on_redrawn=partial(redrawn.add_figures, attempt),
        on_figures=curve.series.add if curve.series else None,
    )
    feed_file(path, reader, partial(curve.extend, attempt))
    return curve.corrected(redrawn) if reader.redrawn_exactly else curve
