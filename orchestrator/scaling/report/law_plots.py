"""Figures of the finished runs, and of the law through them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from orchestrator.scaling.fitting import Fit
from orchestrator.scaling.isoflop import Curve, find_curves
from orchestrator.scaling.law import Floats, Law, interval
from orchestrator.scaling.quantities import count, scientific
from orchestrator.scaling.report.style import (
    ACCENT,
    GREY,
    INK,
    Plot,
    add_size_bar,
    dots,
    label_log_axis,
    new_axes,
    shades,
)
from orchestrator.scaling.runs import Runs

_COMPUTE = "Training FLOPs (6ND)"
_LOSS = "Loss"
_MOST_LINES = 20
_MOST_LABELS = 14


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
    figure, axes = new_axes("Parameters", _LOSS)
    axes.set(xscale="log", yscale="log")
    budgets = shades(np.array([curve.budget for curve in curves]))
    labelled = curves[:: math.ceil(len(curves) / _MOST_LABELS)]
    for curve in curves:
        runs, (colour,) = curve.runs, budgets.to_rgba(np.array([curve.budget]))
        dots(axes, runs.params, runs.loss, colour, runs.indexes)
        log_n, loss = curve.parabola.linspace()
        label = scientific(curve.budget) if curve in labelled else None
        axes.plot(np.exp(log_n), loss, color=colour, label=label)
    if minima := [curve.minimum for curve in curves if curve.minimum]:
        _diamonds(axes, [m.params for m in minima], [m.loss for m in minima], "minimum")
    figure.legend(title="FLOPs", loc="outside right upper", handlelength=1.2)
    label_log_axis(axes.xaxis, count)
    label_log_axis(axes.yaxis, "{:g}".format)
    caption = (
        "A parabola through the best runs of each budget, and its minimum."
        if minima
        else "No budget has runs on both sides of its minimum."
    )
    return Plot("isoflop", "IsoFLOP curves", caption, figure)


def _by_size(runs: Runs, law: Law | None) -> Plot:
    figure, axes = new_axes("Tokens", _LOSS)
    axes.set(xscale="log", yscale="log")
    sizes = shades(runs.params)
    dots(axes, runs.tokens, runs.loss, sizes.to_rgba(runs.params), runs.indexes)
    caption = "Each dot is a finished run."
    distinct = np.unique(runs.params)
    if law and len(distinct) <= _MOST_LINES:
        caption += " Each line is the law at one size."
        for size, colour in zip(distinct, sizes.to_rgba(distinct), strict=True):
            trained = runs.tokens[runs.params == size]
            tokens = np.geomspace(trained.min() / 1.2, trained.max() * 1.2)
            axes.plot(tokens, law.loss(size, tokens), color=colour)
    add_size_bar(figure, axes, sizes)
    label_log_axis(axes.xaxis, count)
    label_log_axis(axes.yaxis, "{:g}".format)
    return Plot("sizes", "Loss by size and tokens", caption, figure)


def _frontier(fit: Fit, flops: Floats) -> Plot:
    figure, axes = new_axes(_COMPUTE, _LOSS)
    axes.set(xscale="log", yscale="log")
    runs, sizes = fit.runs, shades(fit.runs.params)
    dots(axes, runs.flops, runs.loss, sizes.to_rgba(runs.params), runs.indexes)
    _band(axes, fit, flops, fit.law.optimal_loss(flops), fit.resampled.optimal_loss(flops))
    axes.legend(loc="lower left")
    add_size_bar(figure, axes, sizes)
    label_log_axis(axes.xaxis, scientific)
    label_log_axis(axes.yaxis, "{:g}".format)
    caption = "The lowest loss that each budget can reach. It is dashed beyond the largest run."
    return Plot("frontier", "Compute frontier", caption, figure)


def _optimal_size(fit: Fit, flops: Floats) -> Plot:
    figure, axes = new_axes(_COMPUTE, "Parameters")
    axes.set(xscale="log", yscale="log")
    dots(axes, fit.runs.flops, fit.runs.params, GREY, fit.runs.indexes, alpha=0.6, label="runs")
    _band(axes, fit, flops, fit.law.optimal_params(flops), fit.resampled.optimal_params(flops))
    if frontier := fit.frontier:
        minima = [curve.minimum for curve in fit.curves if curve.minimum]
        axes.plot(
            flops,
            list(map(frontier.optimal_params, flops)),
            color=ACCENT,
            lw=0.8,
            label="through the minima",
        )
        _diamonds(axes, [m.flops for m in minima], [m.params for m in minima], "IsoFLOP minima")
    axes.legend(loc="lower right")
    label_log_axis(axes.xaxis, scientific)
    label_log_axis(axes.yaxis, count)
    caption = "The size at which each budget reaches its lowest loss."
    return Plot("optimal-size", "Compute-optimal size", caption, figure)


def _residuals(fit: Fit) -> Plot:
    figure, axes = new_axes(_COMPUTE, "Loss above the law (%)")
    axes.set(xscale="log")
    runs, sizes = fit.runs, shades(fit.runs.params)
    misses = 100 * (runs.loss / fit.law.loss(runs.params, runs.tokens) - 1)
    axes.axhline(0, color=INK, lw=0.8)
    dots(axes, runs.flops, misses, sizes.to_rgba(runs.params), runs.indexes)
    add_size_bar(figure, axes, sizes)
    label_log_axis(axes.xaxis, scientific)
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
