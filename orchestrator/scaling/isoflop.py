"""The IsoFLOP estimate: a parabola through each budget's runs, and a power law through the minima.

It assumes nothing about the form of the law, so it is a check on the parametric fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from orchestrator.scaling.law import Floats
from orchestrator.scaling.runs import Runs

_BUDGET_WIDTH = np.log(1.2)  # Whole steps and rounded cells blur a budget by a few percent.
_FEWEST_SIZES = 3
# A budget counts as planned if it has this share of the fullest budget's runs. A table has curves
# if its planned budgets hold this share of all its runs.
_PLANNED = 0.4
_REACH = np.log(6)  # Further from its best size than this, a curve is no longer a parabola.


@dataclass(frozen=True)
class Minimum:
    params: float
    flops: float  # As 6ND, even where the table counts its budgets another way.
    loss: float


@dataclass(frozen=True, eq=False)
class Curve:
    """The runs that share one budget."""

    budget: float
    runs: Runs
    parabola: Polynomial  # Loss by log parameters. Its domain spans the runs it was fitted to.
    minimum: Minimum | None  # None unless there are runs on both sides of it.


@dataclass(frozen=True)
class Frontier:
    """The optimal size is `coefficient` × FLOPs ^ `size_exponent`."""

    coefficient: float
    size_exponent: float

    def optimal_params(self, flops: float) -> float:
        return float(self.coefficient * flops**self.size_exponent)


def find_curves(runs: Runs) -> list[Curve]:
    """A curve for each planned budget, ignoring the few runs that share a budget by chance."""
    budgets = list(_budgets(runs))
    planned = [members for members in budgets if len(members) >= _PLANNED * len(budgets[0])]
    if sum(map(len, planned)) < _PLANNED * len(runs):
        return []
    curves = [_curve(runs.take(members)) for members in planned]
    return sorted(curves, key=lambda curve: curve.budget)


def frontier_through(minima: list[Minimum]) -> Frontier | None:
    flops, params = np.log([m.flops for m in minima]), np.log([m.params for m in minima])
    if len(minima) < 2 or np.ptp(flops) < np.log(2):
        return None
    exponent, log_coefficient = np.polyfit(flops, params, 1)
    return Frontier(float(np.exp(log_coefficient)), float(exponent))


def _budgets(runs: Runs) -> Iterator[NDArray[np.intp]]:
    """The runs of each budget, the budget with the most runs first."""
    left = np.argsort(runs.budget)
    while left.size:
        logs = np.log(runs.budget[left])
        ends = np.searchsorted(logs, logs + _BUDGET_WIDTH)
        first = (ends - np.arange(len(left))).argmax()
        members = left[first : ends[first]]
        left = np.delete(left, slice(first, ends[first]))
        if len(set(runs.params[members])) >= _FEWEST_SIZES:
            yield members[runs.params[members].argsort()]


def _curve(runs: Runs) -> Curve:
    log_n = np.log(runs.params)
    near = _near_the_best(log_n, runs.loss)
    parabola = Polynomial.fit(log_n[near], runs.loss[near], 2)
    return Curve(float(np.median(runs.budget)), runs, parabola, _minimum(parabola, runs))


def _near_the_best(log_n: Floats, loss: Floats) -> NDArray[np.bool_]:
    best = log_n[loss.argmin()]
    enough = np.sort(np.abs(np.unique(log_n) - best))[_FEWEST_SIZES - 1]
    return np.asarray(np.abs(log_n - best) <= max(_REACH, enough))


def _minimum(parabola: Polynomial, runs: Runs) -> Minimum | None:
    if parabola.coef[2] <= 0:
        return None
    (vertex,) = parabola.deriv().roots().real
    if not parabola.domain[0] < vertex < parabola.domain[1]:
        return None
    flops = np.interp(vertex, np.log(runs.params), runs.flops)
    return Minimum(float(np.exp(vertex)), float(flops), float(parabola(vertex)))
