"""Figures of how the runs went: their loss curves, and their attempts over time."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from orchestrator.records.progress import Reason
from orchestrator.scaling.law import Floats
from orchestrator.scaling.quantities import count
from orchestrator.scaling.report.style import (
    GREY,
    Plot,
    add_size_bar,
    label_log_axis,
    new_axes,
    row_link,
    shades,
)

_POINTS_A_CURVE = 40  # Smooths the batches' noise, and keeps a page of a thousand curves small.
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


def loss_curves(curves: pd.DataFrame, params: Mapping[int, float]) -> Plot | None:
    """`curves` is what `Sweep.curves` returns, and `params` gives the size of a row."""
    kind = "train_loss" if curves["train_loss"].notna().any() else "val_loss"
    logged = curves[(curves["step"] > 0) & curves[kind].between(0, np.inf, inclusive="neither")]
    if logged.empty:
        return None
    lines = {int(rows["idx"].iloc[0]): _curve(rows, kind) for _, rows in logged.groupby("idx")}
    figure, axes = new_axes("Step", "Training loss" if kind == "train_loss" else "Validation loss")
    axes.set(xscale="log", yscale="log")
    drawn = LineCollection(list(lines.values()), linewidths=0.9, alpha=0.85, colors=GREY)
    drawn.set_urls(list(map(row_link, lines)))
    if known := [params[idx] for idx in lines if idx in params]:
        sizes = shades(np.array(known))
        colours = dict(zip(params, sizes.to_rgba(np.array(list(params.values()))), strict=True))
        drawn.set_color([colours.get(idx, GREY) for idx in lines])
        add_size_bar(figure, axes, sizes)
    axes.add_collection(drawn)
    axes.autoscale_view()
    # One diverged run must not flatten the rest.
    lowest = min(line[:, 1].min() for line in lines.values())
    axes.set_ylim(lowest / 1.05, 1.15 * max(line[0, 1] for line in lines.values()))
    label_log_axis(axes.xaxis, count)
    label_log_axis(axes.yaxis, "{:g}".format)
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
    figure, axes = new_axes(f"{unit} since {began:%Y-%m-%d %H:%M} UTC", "Row")
    endings = np.array(list(map(_ending, attempts["reason"], attempts["ended"])))
    rows = attempts["idx"].to_numpy(int)
    thickness = np.clip(140 / (np.ptp(rows) + 1), 0.4, 9)
    for ending, colour in _ENDINGS.items():
        if (these := endings == ending).any():
            label = f"{ending} ({these.sum()})"
            bars = axes.hlines(rows[these], starts[these], ends[these], colour, label=label)
            bars.set(linewidth=thickness, urls=list(map(row_link, rows[these])))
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
        points.groupby(pd.cut(np.log(points["step"]), _POINTS_A_CURVE)).mean().dropna().to_numpy()
    )


def _ending(reason: object, ended: pd.Timestamp) -> str:
    if isinstance(reason, str):
        return _ENDING_OF.get(reason, "interrupted")
    return "running" if pd.isna(ended) else "done"
