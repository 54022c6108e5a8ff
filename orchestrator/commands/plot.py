"""`plot`: one metric of some rows, step by step, drawn as text."""

import math
import string
from array import array
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import click
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from uniplot import plot_to_string

from orchestrator.commands.status import Overview
from orchestrator.model.errors import InputError, nearest
from orchestrator.model.units import name_rows
from orchestrator.results.columns import OUR_PREFIX
from orchestrator.results.curves import CURVE_COLUMNS, Curves, curve_lines
from orchestrator.sheet import column_name
from orchestrator.store.paths import Paths
from orchestrator.trainer_logs.names import figure_of

COLOURS = ("blue", "red", "green", "yellow", "magenta", "cyan")
LETTERS = string.ascii_lowercase
_LOSSES = ("train_loss", "val_loss")
_STRETCHES = 1000  # A curve is thinned in so many parts, more than a terminal has dots across.
_MARGIN = 15  # Characters for the frame and the labels beside it.


class RowCurve(NamedTuple):
    steps: "array[int]"
    values: "array[float]"

    def thinned(self) -> "NDArray[np.float64]":
        """The steps and values of each stretch's lowest and highest point, so that spikes stay."""
        points = np.array([self.steps, self.values], dtype=float)
        kept = {0, len(self.steps) - 1}
        for places in np.array_split(np.arange(len(self.steps)), min(_STRETCHES, len(self.steps))):
            kept |= {places[points[1, places].argmin()], places[points[1, places].argmax()]}
        return points[:, sorted(kept)]


class Plot(Struct, frozen=True):
    metric: str
    curves: dict[int, RowCurve]  # By row. Values that are not finite are left out.
    overview: Overview
    warnings: list[str]

    def __repr__(self) -> str:
        return f"<Plot of {self.metric} for {name_rows(self.curves)}>"

    def __str__(self) -> str:
        marks = zip(self.marks(colour=False), self.curves, strict=True)
        return "\n".join([self.draw(), *(f"{mark} row {idx}" for mark, idx in marks)])

    def marks(self, *, colour: bool) -> list[str]:
        """What stands for each curve in a legend."""
        marks = self._letters(colour) or ["⣿"] * len(self.curves)
        if not colour:
            return marks
        return [click.style(mark, fg=name) for mark, name in zip(marks, cycle(COLOURS))]

    @np.errstate(all="ignore")  # The labels of a diverged run's axis may overflow.
    def draw(
        self, width: int = 80, height: int = 16, *, colour: bool = False, log: bool = False
    ) -> str:
        if log and any(min(curve.values) <= 0 for curve in self.curves.values()):
            raise InputError(f"--log needs values above 0, and {self.metric} has others.")
        letters = self._letters(colour)
        thinned = [curve.thinned() for curve in self.curves.values()]
        heights = [np.log10(values) if log else values for _, values in thinned]
        low, high = min(map(min, heights)), max(map(max, heights))
        margin = (high - low) / 1000 or abs(high) / 10 or 1
        low, high = low - margin, high + margin
        lines = plot_to_string(
            heights,
            [steps for steps, _ in thinned],
            lines=[len(curve.steps) > 1 for curve in self.curves.values()],
            width=max(10, width - _MARGIN),
            height=height,
            color=list(COLOURS) if colour else False,
            character_set="ascii" if letters else "braille",
            force_ascii_characters=letters or ["+"],
            x_gridlines=[],
            y_gridlines=[],
            y_min=low,
            y_max=high,
            y_labels=False,  # uniplot would label 2.25 and 2.75 as 2 and 3.
        ).splitlines()
        middles = high - (np.arange(height) + 0.5) * (high - low) / height
        for line, label in _labels(10**middles if log else middles).items():
            lines[1 + line] = f"{lines[1 + line].rstrip()} {label}"
        return "\n".join(lines)

    def _letters(self, colour: bool) -> list[str]:
        """Curves that colours cannot tell apart are drawn in letters, which are coarser."""
        distinct = len(COLOURS) if colour else 1
        return list(LETTERS[: len(self.curves)]) if len(self.curves) > distinct else []


def _labels(values: "NDArray[np.float64]") -> dict[int, str]:
    """A label for every third line, with enough digits to tell it from its neighbours."""
    digits = next((n for n in (3, 4, 5) if len({f"{v:.{n}g}" for v in values}) == len(values)), 6)
    return {line: f"{values[line]:.{digits}g}" for line in range(len(values) - 1, -1, -3)}


def plot(paths: Paths, found: Overview, metric: str | None, first_step: int) -> Plot:
    if found.plan is None:
        raise InputError(found.complaint)
    stale = [entry.idx for entry in found.entries if entry.report.stale or not entry.row]
    started = [e for e in found.entries if e.report.attempts and e.idx not in stale]
    if len(started) > len(LETTERS):
        raise InputError(
            f"{len(started):,} curves are too many for a terminal. Name at most {len(LETTERS)} "
            "rows, or choose them with --where. `sweep report` draws them all."
        )
    only_validated = all(entry.report.train_loss is None for entry in started) and any(
        entry.report.val_loss is not None for entry in started
    )
    default = "val_loss" if only_validated else "train_loss"
    name = (figure_of(metric) or metric) if metric else default
    if name in _LOSSES:  # These are read without all the other metrics.
        lines = curve_lines(paths, started, found.plan)
        curves = _by_row(lines, CURVE_COLUMNS.index(name), first_step)
    else:
        table = Curves(paths, started, found.plan)
        name = _column(metric or "", table.columns[CURVE_COLUMNS.index(_LOSSES[0]) :])
        curves = _by_row(table, table.columns.index(name), first_step)
    what = f"{name} from step {first_step:,} on" if first_step else name
    empty = [entry.idx for entry in found.entries if entry.idx not in (*curves, *stale)]
    warnings = [f"No {what} was logged by {name_rows(empty)}."] if empty else []
    if stale:
        warnings.append(f"Left out {name_rows(stale)}: edited or removed since training.")
    if not curves:
        raise InputError(" ".join(warnings) or "No row is chosen, so there is nothing to plot.")
    return Plot(name, curves, found, warnings)


def _column(metric: str, known: Sequence[str]) -> str:
    """A metric is known by the name that `results` gives it, and by the trainer's own."""
    plain = column_name(metric)
    for spelling in (metric, plain, OUR_PREFIX + plain, figure_of(metric)):
        if spelling and spelling in known:
            return spelling
    raise InputError(
        f"--metric: these rows logged no {metric!r}. {nearest(metric, known, 'metric')}"
    )


def _by_row(lines: Iterable[Sequence[Any]], place: int, first_step: int) -> dict[int, RowCurve]:
    curves: dict[int, RowCurve] = {}
    for line in lines:
        idx, step, value = line[0], line[2], line[place]
        if value is not None and math.isfinite(value) and step >= first_step:
            if idx not in curves:
                curves[idx] = RowCurve(array("q"), array("d"))
            curves[idx].steps.append(step)
            curves[idx].values.append(value)
    return curves
