"""The charts of a sweep at work: its loss curves, its trees and its attempts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import numpy as np
import pandas as pd

from orchestrator.model.attempt import Reason
from orchestrator.results.curves import CurveLine
from orchestrator.results.table import Result
from orchestrator.results.view import RowStatus
from orchestrator.scaling.law import Floats
from orchestrator.scaling.report.chart import PARAMETERS, Axis, Chart, Scale, Series

CURVES = "Loss curves"

RowCurve = tuple[int, Floats]
"""An index, and lines of a step, its training loss and its validation loss. Either may be NaN."""

_STEP = Axis("Step", "amount")
_ALL_POINTS, _MOST_POINTS = 100_000, 1000  # Of one kind of loss: in the whole page, and in a curve.
_MOST_NAMED_LANES = 24
_UNITS = {"Days": 86400, "Hours": 3600, "Minutes": 60, "Seconds": 1}
_ENDINGS = ("done", "running", "preempted", "interrupted", "failed", "cancelled")
_ENDING_OF: dict[str, str] = {
    Reason.PREEMPTED: "preempted",
    **dict.fromkeys([Reason.CANCELLED, Reason.PRUNED], "cancelled"),
    **dict.fromkeys([Reason.OUT_OF_MEMORY, Reason.DIVERGED, Reason.ERROR], "failed"),
}


def by_row(lines: Iterable[CurveLine]) -> Iterator[RowCurve]:
    for idx, points in groupby(lines, itemgetter(0)):
        yield idx, np.array(list(points), float)[:, 2:]


def curve_charts(
    curves: Iterable[RowCurve], rows: Mapping[int, Result], sizes: Mapping[int, float]
) -> Iterator[Chart]:
    """`rows` and `sizes` are by index. Only one run's whole curve is in memory at a time."""
    most = int(np.clip(_ALL_POINTS // max(1, len(rows)), 10, _MOST_POINTS))
    kinds: dict[str, list[Series]] = {"Training loss": [], "Validation loss": []}
    thinned = set()
    for idx, points in curves:
        steps, *losses = points.T
        for (kind, series), loss in zip(kinds.items(), losses, strict=True):
            logged = (steps > 0) & (loss > 0) & np.isfinite(loss)
            if logged.any() and idx in rows:
                x, y = thinned_curve(steps[logged], loss[logged], most)
                if len(x) < logged.sum():
                    thinned.add(kind)
                series.append(Series("line", x, y, "", "grey", sizes.get(idx), rows=[[rows[idx]]]))
    names = iter(["loss-curves", "validation-curves"])
    for kind, series in kinds.items():
        # A validation at the very end is no curve.
        if series and (
            kind == "Training loss" or _have_shapes(series) or not kinds["Training loss"]
        ):
            caption = "Each row across its attempts."
            if kind in thinned:
                caption += f" A long curve is averaged down to {most:,} points."
            # A run that blew up must not flatten the rest.
            firsts, lows = zip(*((np.ravel(s.y)[0], np.min(s.y)) for s in series), strict=True)
            axis = Axis(kind, limits=(min(lows) / 1.03, 1.1 * max(firsts)))
            scale = Scale.of(PARAMETERS, sizes.values())
            yield Chart(next(names), kind, caption, _STEP, axis, series, scale, CURVES)


def _have_shapes(curves: list[Series]) -> bool:
    return any(np.size(curve.x) > 2 for curve in curves)


def thinned_curve(steps: Floats, losses: Floats, most: int) -> tuple[Floats, Floats]:
    """Means over stretches that grow with the step. The first and last points stay as logged."""
    if len(steps) <= most:
        return steps, losses
    starts = np.unique((np.linspace(0, 1, most) ** 1.5 * (len(steps) - 1)).astype(int))
    starts = np.union1d(starts, [1])
    counts = np.diff(starts, append=len(steps))
    mean_steps, mean_losses = (np.add.reduceat(each, starts) / counts for each in (steps, losses))
    return mean_steps.round(), mean_losses


def branches_chart(statuses: Sequence[RowStatus], rows: Mapping[int, Result]) -> Chart | None:
    """A lane for each row of a tree, with each branch below its parent."""
    known = {status.idx: status for status in statuses if status.idx in rows}
    children: dict[int | None, list[RowStatus]] = {}
    for status in known.values():
        parent = status.parent.idx if status.parent and status.parent.idx in known else None
        children.setdefault(parent, []).append(status)
    pending = [status for status in reversed(children.pop(None, [])) if status.idx in children]
    lanes: dict[int, int] = {}
    bars: dict[str, list[tuple[float, float, int, Result]]] = {}
    forks: list[tuple[float, float]] = []
    while pending:
        status = pending.pop()
        pending += reversed(children.get(status.idx, []))
        lane = lanes[status.idx] = len(lanes)
        start = (status.parent and status.parent.step) or 0
        end = max(start, status.step or 0)
        bars.setdefault(status.status, []).append((start, end, lane, rows[status.idx]))
        if (status.total_steps or 0) > end + 1:
            bars.setdefault("to go", []).append(
                (end, status.total_steps or 0, lane, rows[status.idx])
            )
        if status.parent and status.parent.idx in lanes:
            forks += [(start, lanes[status.parent.idx]), (start, lane), (np.nan, np.nan)]
    if not forks:
        return None
    steps, fork_lanes = np.transpose(forks)
    series = [Series("line", steps, fork_lanes, "", "grey")]
    series += [_bars(each, name, name.replace("to go", "new")) for name, each in bars.items()]
    names = {lane: str(rows[idx].values.get("name", idx))[:16] for idx, lane in lanes.items()}
    y = Axis("", log=False, limits=(len(lanes) - 0.3, -0.7))
    y = replace(y, names=dict(list(names.items())[:: math.ceil(len(lanes) / _MOST_NAMED_LANES)]))
    caption = "Each branch leaves its parent at a checkpoint, and trains only the steps after it."
    return Chart("branches", "Trunks and branches", caption, replace(_STEP, log=False), y, series)


def timeline(attempts: pd.DataFrame, rows: Mapping[int, Result], now: pd.Timestamp) -> Chart | None:
    """`attempts` is what `Sweep.attempts` returns."""
    attempts = attempts[attempts["started"].notna() & attempts["idx"].isin(list(rows))]
    if attempts.empty:
        return None
    began, idxs = attempts["started"].min(), attempts["idx"].tolist()
    times = attempts["started"], [now if pd.isna(end) else end for end in attempts["ended"]]
    seconds = np.array([[(time - began).total_seconds() for time in side] for side in times])
    unit = next((unit for unit, size in _UNITS.items() if seconds.max() > 3 * size), "Seconds")
    bars: dict[str, list[tuple[float, float, int, Result]]] = {ending: [] for ending in _ENDINGS}
    endings = map(_ending, attempts["reason"], attempts["ended"])
    for ending, idx, (start, end) in zip(endings, idxs, seconds.T / _UNITS[unit], strict=True):
        bars[ending].append((start, end, idx, rows[idx]))
    series = [_bars(each, f"{name} ({len(each)})", name) for name, each in bars.items() if each]
    x = Axis(f"{unit} since {began:%Y-%m-%d %H:%M} UTC", log=False, unit=_UNITS[unit])
    y = Axis("Row", log=False, limits=(max(idxs) + 0.7, min(idxs) - 0.7))
    y = replace(y, names={idx: str(idx) for idx in idxs} if max(idxs) - min(idxs) < 8 else {})
    caption = "Each bar is an attempt. Interrupted means a timeout, a hang or a cluster fault."
    return Chart("timeline", "Attempts and preemptions", caption, x, y, series)


def _bars(bars: list[tuple[float, float, int, Result]], label: str, colour: str) -> Series:
    starts, ends, lanes, rows = zip(*bars, strict=True)
    return Series("bars", starts, lanes, label, colour, high=ends, rows=[[row] for row in rows])


def _ending(reason: object, ended: pd.Timestamp) -> str:
    if isinstance(reason, str):
        return _ENDING_OF.get(reason, "interrupted")
    return "running" if pd.isna(ended) else "done"
