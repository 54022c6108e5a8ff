"""The report's figures. None of them touches pyplot's global state."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator.model.attempt import Reason
from orchestrator.scaling.fitting import Fit
from orchestrator.scaling.isoflop import Curve, find_curves
from orchestrator.scaling.law import Floats, Law, interval
from orchestrator.scaling.runs import Runs
from orchestrator.scaling.summary import abbreviated, scientific

Spelling = Callable[[float], str]

MAKER = "sweep-orchestrator report"  # Marks a file as one that a later report may replace.

INK, GREY, ACCENT = "#1c2430", "#9aa3af", "#c2410c"

# Viridis reads in greyscale and to the colour-blind. Its yellow end is too pale on white.
_COLOURS = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.9, 256)))

_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.parse_math": False,  # A $ in a label is a dollar sign.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "grid.linewidth": 0.6,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.85,
    "legend.fontsize": 8,
    "lines.linewidth": 1.3,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
}

_COMPUTE = "Training FLOPs (6ND)"
_LOSS = "Loss"
_MOST_LINES = 20
_MOST_LABELS = 14
_POINTS_PER_CURVE = 40  # Smooths the batches' noise, and keeps a page of a thousand curves small.
_UNITS = {"Days": 86400, "Hours": 3600, "Minutes": 60, "Seconds": 1}

_ENDINGS = {
    "done": "#2f8f6b",
    "running": "#3b78d8",
    "preempted": "#e0a020",
    "interrupted": "#9568c9",
    "failed": "#cf3f3f",
    "cancelled": GREY,
}
_ENDING_OF: dict[str, str] = {
    Reason.PREEMPTED: "preempted",
    Reason.CANCELLED: "cancelled",
    **dict.fromkeys([Reason.OUT_OF_MEMORY, Reason.DIVERGED, Reason.ERROR], "failed"),
}


@dataclass(frozen=True)
class Plot:
    name: str  # The stem of its file name.
    title: str
    caption: str
    figure: Figure

    def svg(self) -> str:
        text = self._saved("svg", {"Date": None, "Creator": None}).decode()
        return text[text.index("<svg") :]

    def image(self, format: str) -> bytes:
        return self._saved(format, {"Creator": MAKER})

    def _saved(self, format: str, metadata: dict[str, str | None]) -> bytes:
        data = io.BytesIO()
        with styled():
            self.figure.savefig(data, format=format, metadata=metadata)
        return data.getvalue()


def styled() -> AbstractContextManager[None]:
    return mpl.rc_context(_STYLE)


def law_plots(runs: Runs, fit: Fit | None, budgets: Sequence[float]) -> Iterator[Plot]:
    curves = find_curves(runs)
    if not any(curve.minimum for curve in curves):
        yield _by_size(runs, fit.law if fit else None)
    if curves:
        yield _isoflop(curves)
    if fit:
        asked = [optimum.flops for optimum in fit.optima(budgets)]
        flops = np.geomspace(min(runs.flops.min(), *asked), max(runs.flops.max(), *asked), 80)
        yield _frontier(fit, flops)
        yield _optimal_size(fit, flops)
        yield _residuals(fit)


def _isoflop(curves: list[Curve]) -> Plot:
    figure, axes = _new_axes("Parameters", _LOSS)
    budgets = _shades(np.array([curve.budget for curve in curves]))
    labelled = curves[:: math.ceil(len(curves) / _MOST_LABELS)]
    for curve in curves:
        runs, (colour,) = curve.runs, budgets.to_rgba(np.array([curve.budget]))
        _dots(axes, runs.params, runs.loss, colour, runs.indexes)
        log_n, loss = curve.parabola.linspace()
        label = scientific(curve.budget) if curve in labelled else None
        axes.plot(np.exp(log_n), loss, color=colour, label=label)
    if minima := [curve.minimum for curve in curves if curve.minimum]:
        _diamonds(axes, [m.params for m in minima], [m.loss for m in minima], "minimum")
    figure.legend(title="FLOPs", loc="outside right upper", handlelength=1.2)
    _label_axes(axes, abbreviated)
    caption = (
        "A parabola through the best runs of each budget, and its minimum."
        if minima
        else "No budget has runs on both sides of its minimum."
    )
    return Plot("isoflop", "IsoFLOP curves", caption, figure)


def _by_size(runs: Runs, law: Law | None) -> Plot:
    figure, axes = _new_axes("Tokens", _LOSS)
    sizes = _dots_by_size(axes, runs, runs.tokens, runs.loss)
    caption = "Each dot is a finished run."
    distinct = np.unique(runs.params)
    if law and len(distinct) <= _MOST_LINES:
        caption += " Each line is the law at one size."
        for size, colour in zip(distinct, sizes.to_rgba(distinct), strict=True):
            trained = runs.tokens[runs.params == size]
            tokens = np.geomspace(trained.min() / 1.2, trained.max() * 1.2)
            axes.plot(tokens, law.loss(size, tokens), color=colour)
    _label_axes(axes, abbreviated)
    return Plot("sizes", "Loss by size and tokens", caption, figure)


def _frontier(fit: Fit, flops: Floats) -> Plot:
    figure, axes = _new_axes(_COMPUTE, _LOSS)
    _dots_by_size(axes, fit.runs, fit.runs.flops, fit.runs.loss)
    _band(axes, fit, flops, fit.law.optimal_loss(flops), fit.resampled.optimal_loss(flops))
    axes.legend(loc="lower left")
    _label_axes(axes, scientific)
    caption = "The lowest loss that each budget can reach. It is dashed beyond the largest run."
    return Plot("frontier", "Compute frontier", caption, figure)


def _optimal_size(fit: Fit, flops: Floats) -> Plot:
    figure, axes = _new_axes(_COMPUTE, "Parameters")
    _dots(axes, fit.runs.flops, fit.runs.params, GREY, fit.runs.indexes, alpha=0.6, label="runs")
    _band(axes, fit, flops, fit.law.optimal_params(flops), fit.resampled.optimal_params(flops))
    if frontier := fit.frontier:
        minima, sizes = fit.minima, list(map(frontier.optimal_params, flops))
        axes.plot(flops, sizes, color=ACCENT, lw=0.8, label="through the minima")
        _diamonds(axes, [m.flops for m in minima], [m.params for m in minima], "IsoFLOP minima")
    axes.legend(loc="lower right")
    _label_axes(axes, scientific, abbreviated)
    caption = "The size at which each budget reaches its lowest loss."
    return Plot("optimal-size", "Compute-optimal size", caption, figure)


def _residuals(fit: Fit) -> Plot:
    figure, axes = _new_axes(_COMPUTE, "Loss above the law (%)", y="linear")
    runs = fit.runs
    misses = 100 * (runs.loss / fit.law.loss(runs.params, runs.tokens) - 1)
    axes.axhline(0, color=INK, lw=0.8)
    _dots_by_size(axes, runs, runs.flops, misses)
    _label_log_axis(axes.xaxis, scientific)
    caption = "A lone high run may be badly tuned. A trend is a flaw in the law."
    return Plot("residuals", "Residuals", caption, figure)


def _band(axes: Axes, fit: Fit, flops: Floats, best: Floats, resampled: Floats) -> None:
    measured = flops <= fit.runs.flops.max()
    axes.plot(flops[measured], best[measured], color=INK, label="the law", zorder=4)
    ahead = slice(max(0, measured.sum() - 1), None)
    axes.plot(flops[ahead], best[ahead], color=INK, linestyle="--", zorder=4)
    low, high = interval(resampled)
    axes.fill_between(flops, low, high, color=INK, alpha=0.13, lw=0, label="95% interval")


def _diamonds(axes: Axes, x: list[float], y: list[float], label: str) -> None:
    axes.plot(x, y, "D", color=ACCENT, markersize=5, mec="white", mew=0.6, zorder=5, label=label)


def loss_curves(curves: pd.DataFrame, params: Mapping[int, float]) -> Plot | None:
    """`curves` is what `Sweep.curves` returns, and `params` gives the size of a row."""
    kind = "train_loss" if curves["train_loss"].notna().any() else "val_loss"
    logged = curves[(curves["step"] > 0) & curves[kind].between(0, np.inf, inclusive="neither")]
    if logged.empty:
        return None
    lines = {int(rows["idx"].iloc[0]): _curve(rows, kind) for _, rows in logged.groupby("idx")}
    figure, axes = _new_axes("Step", "Training loss" if kind == "train_loss" else "Validation loss")
    drawn = LineCollection(list(lines.values()), linewidths=0.9, alpha=0.85, colors=GREY)
    drawn.set_urls(list(map(_row_link, lines)))
    if known := [params[idx] for idx in lines if idx in params]:
        sizes = _add_size_bar(axes, np.array(known))
        colours = dict(zip(params, sizes.to_rgba(np.array(list(params.values()))), strict=True))
        drawn.set_color([colours.get(idx, GREY) for idx in lines])
    axes.add_collection(drawn)
    axes.autoscale_view()
    # One diverged run must not flatten the rest.
    lowest = min(line[:, 1].min() for line in lines.values())
    axes.set_ylim(lowest / 1.05, 1.15 * max(line[0, 1] for line in lines.values()))
    _label_axes(axes, abbreviated)
    return Plot("loss-curves", "Loss curves", "Each row across its attempts, smoothed.", figure)


def timeline(attempts: pd.DataFrame, now: pd.Timestamp) -> Plot | None:
    """`attempts` is what `Sweep.attempts` returns."""
    attempts = attempts.dropna(subset="started")
    if attempts.empty:
        return None
    began = attempts["started"].min()
    times = attempts["started"], [now if pd.isna(end) else end for end in attempts["ended"]]
    seconds = np.array([[(time - began).total_seconds() for time in side] for side in times])
    unit = next((unit for unit, size in _UNITS.items() if seconds.max() > 3 * size), "Seconds")
    starts, ends = seconds / _UNITS[unit]
    figure, axes = _new_axes(
        f"{unit} since {began:%Y-%m-%d %H:%M} UTC", "Row", x="linear", y="linear"
    )
    endings = np.array(list(map(_ending, attempts["reason"], attempts["ended"])))
    rows = attempts["idx"].to_numpy(int)
    thickness = np.clip(140 / (np.ptp(rows) + 1), 0.4, 9)
    for ending, colour in _ENDINGS.items():
        if (these := endings == ending).any():
            label = f"{ending} ({these.sum()})"
            bars = axes.hlines(rows[these], starts[these], ends[these], colour, label=label)
            bars.set(linewidth=thickness, urls=list(map(_row_link, rows[these])))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(rows.max() + 0.7, rows.min() - 0.7)
    legend = figure.legend(loc="outside upper center", ncols=3, handlelength=1)
    for key in legend.get_lines():
        key.set(linewidth=6, solid_capstyle="butt")
    caption = "Each bar is an attempt. Interrupted means a timeout, a hang or a cluster fault."
    return Plot("timeline", "Attempts and preemptions", caption, figure)


def _curve(rows: pd.DataFrame, kind: str) -> Floats:
    """Step and loss, averaged over stretches that are equally long on a log axis."""
    # A resumed attempt repeats the steps since the last checkpoint.
    rows = rows.sort_values(["step", "attempt"]).drop_duplicates("step", keep="last")
    points = rows[["step", kind]].astype(float)
    return (
        points.groupby(pd.cut(np.log(points["step"]), _POINTS_PER_CURVE)).mean().dropna().to_numpy()
    )


def _ending(reason: object, ended: pd.Timestamp) -> str:
    if isinstance(reason, str):
        return _ENDING_OF.get(reason, "interrupted")
    return "running" if pd.isna(ended) else "done"


def _new_axes(xlabel: str, ylabel: str, x: str = "log", y: str = "log") -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.5, 3.7), layout="constrained")  # As wide as a paper's text.
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel, xscale=x, yscale=y)


def _label_axes(axes: Axes, x: Spelling, y: Spelling = "{:g}".format) -> None:
    _label_log_axis(axes.xaxis, x)
    _label_log_axis(axes.yaxis, y)


def _label_log_axis(axis: Axis, spell: Spelling) -> None:
    """Round ticks, however few decades the data span. Call it once the data are drawn."""
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    else:
        subs = (1, 2, 5) if decades < 1.5 else (1, 3) if decades < 3.2 else (1,)
        axis.set_major_locator(LogLocator(subs=subs, numticks=10))
    axis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
    axis.set_minor_formatter(NullFormatter())


def _shades(values: Floats) -> ScalarMappable:
    return ScalarMappable(LogNorm(values.min() / 1.05, values.max() * 1.05), _COLOURS)


def _add_size_bar(axes: Axes, params: Floats) -> ScalarMappable:
    sizes = _shades(params)
    bar = axes.figure.colorbar(sizes, ax=axes, label="Parameters", aspect=35, pad=0.02)
    bar.ax.spines[:].set_visible(False)
    _label_log_axis(bar.ax.yaxis, abbreviated)
    return sizes


def _dots_by_size(axes: Axes, runs: Runs, x: Floats, y: Floats) -> ScalarMappable:
    sizes = _add_size_bar(axes, runs.params)
    _dots(axes, x, y, sizes.to_rgba(runs.params), runs.indexes)
    return sizes


def _dots(
    axes: Axes, x: Floats, y: Floats, colour: Any, indexes: Sequence[int], **more: Any
) -> None:
    """In the page, each dot is a link to its row."""
    marks = axes.scatter(x, y, s=20, color=colour, edgecolors="white", lw=0.4, zorder=3, **more)
    marks.set_urls([_row_link(idx) for idx in indexes])


def _row_link(idx: int) -> str:
    return f"#row-{idx}"
