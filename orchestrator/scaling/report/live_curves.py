"""The loss curves of a live page, kept current without reading every log again.

A row's curve is read now and then, from its runner's brief curve or else from its logs. In between
it grows by the losses in the row's status, which cost no further file.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.model.state import ENDED
from orchestrator.plan.rows import Plan
from orchestrator.results.curves import curve_lines
from orchestrator.results.view import Entry, RowStatus
from orchestrator.scaling.law import Floats
from orchestrator.scaling.report.run_charts import RowCurve, by_row, thinned_curve
from orchestrator.store.curves import load_curve
from orchestrator.store.paths import Paths

_MOST_READ = 100  # Each update but the first reads at most so many curves.
_SECONDS_FOR_LOGS, _AT_FIRST = 0.3, 3.0  # The CPU time that an update may spend reading logs.

_MOST_POINTS = 300  # Of each kind of loss in one curve.
_GAP = 0.02  # A row that got this share of its steps further between two updates is read again.
_TRAIN, _VALIDATION = 1, 2  # The columns of a curve.


@dataclass
class _Held:
    points: Floats = field(default_factory=lambda: np.empty((0, 3)))
    attempt: tuple[int, bool] | None = None  # At the last reading: its number, and if it had ended.
    read_at: float = 0  # The time of the last reading.
    read_step: int = 0
    step: int = 0  # At the last update.
    has_a_gap: bool = False


class LiveCurves:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._held: dict[str, _Held] = {}  # By the key of the run.
        self.is_behind = False  # Whether the last update left curves to be read by the next.

    def update(self, entries: Sequence[Entry], plan: Plan) -> list[RowCurve]:
        shown = {
            entry.run.key: entry
            for entry in entries
            if entry.run and entry.row and entry.report.step and not entry.report.stale
        }
        most, seconds = (_MOST_READ, _SECONDS_FOR_LOGS) if self._held else (None, _AT_FIRST)
        self._held = {key: self._held.get(key) or _Held() for key in shown}
        due = [key for key, held in self._held.items() if _is_due(held, shown[key].report)]
        due.sort(key=lambda key: self._held[key].read_at)
        read = dict(self._read({key: shown[key] for key in due[:most]}, plan, seconds))
        self.is_behind = len(read) < len(due)
        for key, points in read.items():
            row = shown[key].report
            step = row.step or 0
            self._held[key] = _Held(points, _attempt(row), time.time(), step, step)
        for key, held in self._held.items():
            _extend(held, shown[key].report)
        return [(shown[key].idx, held.points) for key, held in self._held.items()]

    def _read(
        self, due: dict[str, Entry], plan: Plan, seconds: float
    ) -> Iterator[tuple[str, Floats]]:
        """The curves of as many of these runs as one update may read."""
        by_log: dict[int, str] = {}
        for key, entry in due.items():
            # A run has no brief curve in its first hundredth, or if its length is not known.
            brief = load_curve(self._paths, key)
            if brief and (brief.train or brief.val):
                train = [(step, loss, math.nan) for step, loss in brief.train]
                yield key, np.array(train + [(step, math.nan, loss) for step, loss in brief.val])
            else:
                by_log[entry.idx] = key
        if not by_log:
            return
        deadline = time.process_time() + seconds
        entries = [due[key] for key in by_log.values()]
        for idx, points in by_row(curve_lines(self._paths, entries, plan)):
            yield by_log.pop(idx), _thinned(points)
            if time.process_time() > deadline:
                return
        yield from ((key, np.empty((0, 3))) for key in by_log.values())  # Their logs are gone.


def _attempt(row: RowStatus) -> tuple[int, bool]:
    return row.attempts, row.status in ENDED


def _is_due(held: _Held, row: RowStatus) -> bool:
    step = row.step or 0
    if row.total_steps:
        held.has_a_gap |= step - held.step > _GAP * row.total_steps
    else:  # Only its whole log has the curve, so that is read whenever it has grown by half.
        held.has_a_gap = step > 1.5 * held.read_step
    return held.has_a_gap or held.attempt != _attempt(row)


def _extend(held: _Held, row: RowStatus) -> None:
    held.step = row.step or 0
    latest = {_TRAIN: (row.step, row.train_loss), _VALIDATION: (row.val_step, row.val_loss)}
    for column, (step, loss) in latest.items():
        steps = held.points[~np.isnan(held.points[:, column]), 0]
        if step and loss is not None and step > steps.max(initial=0):
            point = [step, math.nan, math.nan]
            point[column] = loss
            held.points = np.vstack([held.points, point])
    if len(held.points) > 3 * _MOST_POINTS:
        held.points = _thinned(held.points)


def _thinned(points: Floats) -> Floats:
    if len(points) <= _MOST_POINTS:
        return points
    parts = []
    for column in (_TRAIN, _VALIDATION):
        logged = points[np.isfinite(points[:, column])]
        steps, losses = thinned_curve(logged[:, 0], logged[:, column], _MOST_POINTS)
        parts.append(np.full((len(steps), 3), math.nan))
        parts[-1][:, 0], parts[-1][:, column] = steps, losses
    return np.vstack(parts)
