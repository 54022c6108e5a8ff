"""The report's charts as figures for papers. None of them touches pyplot's global state."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator.scaling.report.chart import MAKER, Axis, Chart, Series
from orchestrator.scaling.report.run_charts import CURVES, thinned_curve
from orchestrator.scaling.summary import abbreviated, scientific

_NAMED = {
    "ink": "#1c2430",
    "accent": "#c2410c",
    "done": "#2f8f6b",
    "running": "#3b78d8",
    "preempted": "#e0a020",
    "interrupted": "#9568c9",
    "failed": "#cf3f3f",
    "new": "#d5dae1",
}
_POINTS_PER_CURVE = 30  # Averaging down to so few points smooths away the noise of the batches.
_GREY = "#9aa3af"
_SPELLINGS: dict[str, Callable[[float], str]] = {
    "plain": "{:g}".format,
    "amount": abbreviated,
    "power": scientific,
}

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


@dataclass(frozen=True)
class Plot:
    name: str  # The stem of its file name.
    title: str
    caption: str
    figure: Figure

    def image(self, format: str) -> bytes:
        data = io.BytesIO()
        with mpl.rc_context(_STYLE):
            self.figure.savefig(data, format=format, metadata={"Creator": MAKER})
        return data.getvalue()


def draw(chart: Chart) -> Plot:
    """A paper shows the runs that its law rests on, so hollow dots are left out."""
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(5.5, 3.7), layout="constrained")  # As wide as a paper's text.
        axes, shades = figure.add_subplot(xlabel=chart.x.label, ylabel=chart.y.label), None
        axes.set(
            xscale="log" if chart.x.log else "linear", yscale="log" if chart.y.log else "linear"
        )
        if chart.scale:
            shades = ScalarMappable(LogNorm(chart.scale.low, chart.scale.high), _COLOURS)
            bar = figure.colorbar(
                shades, ax=axes, label=chart.scale.axis.label, aspect=35, pad=0.02
            )
            bar.ax.spines[:].set_visible(False)
            _set_ticks(bar.ax.yaxis, chart.scale.axis)
        for series in chart.series:
            if chart.family == CURVES:
                x, y = thinned_curve(np.asarray(series.x), np.asarray(series.y), _POINTS_PER_CURVE)
                series = replace(series, x=x, y=y)
            _draw_series(axes, series, _colour(series, shades), chart.y)
        if chart.y.limits:
            axes.set_ylim(*chart.y.limits)
        _set_ticks(axes.xaxis, chart.x)
        _set_ticks(axes.yaxis, chart.y)
        if any(series.label for series in chart.series):
            title = ", ".join(filter(None, [chart.group, chart.legend])) or None
            legend = figure.legend(
                loc="outside upper center", ncols=4, handlelength=1.4, title=title
            )
            for key in legend.get_lines():
                key.set_linewidth(min(6, key.get_linewidth()))
        elif chart.group:
            axes.set_title(chart.group, fontsize=9)
    return Plot(chart.name, chart.title, chart.caption, figure)


def _colour(series: Series, shades: ScalarMappable | None) -> Any:
    if shades and series.shade is not None:
        return shades.to_rgba(np.atleast_1d(series.shade)).squeeze()
    if isinstance(series.colour, int):
        return mpl.colormaps["tab20"](2 * series.colour % 20 + series.colour // 10 % 2)
    return _NAMED.get(series.colour, _GREY)


def _draw_series(axes: Axes, series: Series, colour: Any, y_axis: Axis) -> None:
    x, y, high = np.asarray(series.x), np.asarray(series.y), np.asarray(series.high)
    style = {"color": colour, "label": series.label or None}
    match series.kind:
        case "dots" | "diamonds":
            marker = "o" if series.kind == "dots" else "D"
            axes.scatter(x, y, s=20, marker=marker, edgecolors="white", lw=0.4, zorder=3, **style)
        case "line" | "dashes":
            axes.plot(x, y, "-" if series.kind == "line" else "--", lw=1.1, **style)
        case "band":
            axes.fill_between(x, y, high, alpha=0.13, lw=0, **style)
        case "bars":
            lanes = np.ptp(y_axis.limits or y)
            axes.hlines(y, x, high, linewidth=np.clip(140 / lanes, 0.4, 9), **style)


def _set_ticks(ticks: mpl.axis.Axis, axis: Axis) -> None:
    """Puts ticks at round numbers, however few decades the data span. Call it after drawing."""
    if axis.names:
        ticks.set_ticks(list(axis.names), list(axis.names.values()))
        return
    low, high = ticks.get_view_interval()
    if not axis.log or (decades := np.log10(high / low)) < 0.8:
        ticks.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    else:
        subs = (1, 2, 5) if decades < 1.5 else (1, 3) if decades < 3.2 else (1,)
        ticks.set_major_locator(LogLocator(subs=subs, numticks=10))
    ticks.set_major_formatter(FuncFormatter(lambda value, _: _SPELLINGS[axis.spelling](value)))
    ticks.set_minor_formatter(NullFormatter())
