"""What the figures have in common. None of it touches pyplot's global state."""

import io
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator.scaling.law import Floats
from orchestrator.scaling.quantities import count

MAKER = "sweep-orchestrator report"  # In every file, so that the next report may replace it.

INK, GREY, ACCENT = "#1c2430", "#9aa3af", "#c2410c"

# Viridis reads in greyscale and to the colour-blind. Its yellow end is lost on white.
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
    name: str  # Of its file.
    title: str
    caption: str
    figure: Figure

    def svg(self) -> str:
        text = io.StringIO()
        with styled():
            self.figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()[text.getvalue().index("<svg") :]

    def image(self, format: str) -> bytes:
        data = io.BytesIO()
        with styled():
            self.figure.savefig(data, format=format, metadata={"Creator": MAKER})
        return data.getvalue()


def styled() -> AbstractContextManager[None]:
    return mpl.rc_context(_STYLE)


def new_axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.5, 3.7), layout="constrained")  # As wide as a paper's text.
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def label_log_axis(axis: Axis, spell: Callable[[float], str]) -> None:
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


def shades(values: Floats) -> ScalarMappable:
    return ScalarMappable(LogNorm(values.min() / 1.05, values.max() * 1.05), _COLOURS)


def add_size_bar(figure: Figure, axes: Axes, sizes: ScalarMappable) -> None:
    bar = figure.colorbar(sizes, ax=axes, label="Parameters", aspect=35, pad=0.02)
    bar.ax.spines[:].set_visible(False)
    label_log_axis(bar.ax.yaxis, count)


def dots(
    axes: Axes, x: Floats, y: Floats, colour: Any, indexes: Sequence[int], **more: Any
) -> None:
    """In the page, each dot is a link to its row."""
    marks = axes.scatter(x, y, s=20, color=colour, edgecolors="white", lw=0.4, zorder=3, **more)
    marks.set_urls([row_link(idx) for idx in indexes])


def row_link(idx: int) -> str:
    return f"#row-{idx}"
