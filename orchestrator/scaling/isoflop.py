"""The IsoFLOP estimate: a parabola through each budget's runs, and a power law through the minima.

It assumes nothing about the form of the law, so it is a check on the parametric fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from orchestrator.scaling.columns import FLOPS_NAMES
from orchestrator.scaling.law import Floats
from orchestrator.scaling.runs import Runs

_BUDGET_WORDS = {*FLOPS_NAMES, "budget", "isoflop"}
_EXACT_WIDTH = np.log(1.02)  # Rounded cells blur a budget this much,
_ROUGH_WIDTH = np.log(1.2)  # and whole steps or figures read off a chart this much.
_FEWEST_SIZES = 3
_MOST_RUNS = 2 / 3  # A table's budgets are exact if they hold this share of its runs.
# A rough budget counts as planned if it has this share of the fullest budget's runs. A table has
# curves if its planned budgets hold this share of all its runs.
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
    """A curve for each budget, by the count of FLOPs that the runs were planned with.

    That may be any column of FLOPs or budgets, or 6ND. It is the one in which most runs agree.
    """
    counts = [runs.budget, *_budget_columns(runs), runs.flops]
    planned = (_exact_budgets(runs, flops) for flops in counts)
    budgets = max(planned, key=lambda found: sum(map(len, found)))
    budgets = budgets or _rough_budgets(runs, runs.budget) or _rough_budgets(runs, runs.flops)
    return sorted(map(_curve, budgets), key=lambda curve: curve.budget)


def frontier_through(minima: list[Minimum]) -> Frontier | None:
    flops, params = np.log([m.flops for m in minima]), np.log([m.params for m in minima])
    if len(minima) < 2 or np.ptp(flops) < np.log(2):
        return None
    exponent, log_coefficient = np.polyfit(flops, params, 1)
    return Frontier(float(np.exp(log_coefficient)), float(exponent))


def _budget_columns(runs: Runs) -> Iterator[Floats]:
    """The cells of each column that is named like a budget, with NaN for an empty one."""
    rows = [seeds[0] for seeds in runs.rows]
    for name in dict.fromkeys(name for row in rows for name in row.values):
        if _BUDGET_WORDS.intersection(name.split("_")):
            yield np.array([row.number(name) for row in rows], float)


def _exact_budgets(runs: Runs, flops: Floats) -> list[Runs]:
    """The budgets in which larger models have fewer tokens, which rules out budgets of tokens."""
    budgets = [
        budget
        for budget in _budgets(runs, flops, _EXACT_WIDTH)
        if (np.diff(budget.tokens)[np.diff(budget.params) > 0] < 0).all()
    ]
    return budgets if sum(map(len, budgets)) >= _MOST_RUNS * len(runs) else []


def _rough_budgets(runs: Runs, flops: Floats) -> list[Runs]:
    """The budgets whose runs roughly agree, except those that a few runs share by chance."""
    budgets = list(_budgets(runs, flops, _ROUGH_WIDTH))
    planned = [budget for budget in budgets if len(budget) >= _PLANNED * len(budgets[0])]
    return planned if sum(map(len, planned)) >= _PLANNED * len(runs) else []


def _budgets(runs: Runs, flops: Floats, width: float) -> Iterator[Runs]:
    """The runs of each budget in order of size, the budget with the most runs first."""
    left = np.flatnonzero(flops > 0)
    left = left[flops[left].argsort()]
    while left.size:
        logs = np.log(flops[left])
        ends = np.searchsorted(logs, logs + width)
        first = (ends - np.arange(len(left))).argmax()
        members = left[first : ends[first]]
        if len(members) < _FEWEST_SIZES:
            return
        left = np.delete(left, slice(first, ends[first]))
        if len(set(runs.params[members])) >= _FEWEST_SIZES:
            yield replace(runs, budget=flops).take(members[runs.params[members].argsort()])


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
