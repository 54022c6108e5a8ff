"""A chart as data. The page draws it with Plotly, and `plots` with Matplotlib."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from orchestrator.results.table import Result

MAKER = "sweep-orchestrator report"  # Marks a file as one that a later report may replace.


@dataclass(frozen=True)
class Axis:
    label: str
    spelling: Literal["plain", "amount", "power"] = "plain"  # 2.5, 70M or 3e18.
    log: bool = True
    limits: tuple[float, float] | None = None
    names: dict[int, str] = field(default_factory=dict)  # Labels in place of numbers.
    unit: float = 1  # Seconds in a timeline's unit. When it changes, a live page rescales its zoom.


COMPUTE = Axis("Training FLOPs (6ND)", "power")
PARAMETERS = Axis("Parameters", "amount")
LOSS = Axis("Loss")


@dataclass(frozen=True)
class Series:
    """`bars` run from `x` to `high`, and a `band` from `y` to `high`."""

    kind: Literal["dots", "hollow", "diamonds", "line", "dashes", "band", "bars"]
    x: ArrayLike
    y: ArrayLike
    label: str = ""
    # A colour of the theme, or the number of a group. `shade` takes its place, if it is given.
    colour: str | int = "ink"
    shade: ArrayLike | None = None  # A value on the chart's scale, or one for each dot.
    high: ArrayLike | None = None
    rows: Sequence[Sequence[Result]] = ()  # Those behind each dot or bar, or behind the whole line.


@dataclass(frozen=True)
class Scale:
    """What the shades of a chart stand for. It is logarithmic."""

    axis: Axis
    low: float
    high: float

    @classmethod
    def of(cls, axis: Axis, values: Iterable[float]) -> "Scale | None":
        """None unless the values differ."""
        known = np.array(list(values), float)
        return cls(axis, known.min(), known.max()) if known.size and np.ptp(known) else None


@dataclass(frozen=True)
class Chart:
    name: str  # The stem of its file name.
    title: str
    caption: str
    x: Axis
    y: Axis
    series: list[Series]
    scale: Scale | None = None
    family: str = ""  # On the page, the charts of a family share a place and a menu.
    group: str | None = None  # The only group of rows that it shows.
    column: str | None = None  # The score that it shows, if that is not the loss.
    legend: str = ""  # The title of its legend.
