"""Whether runs are enough for a law, and how well the smaller ones predict the largest."""

from dataclasses import dataclass

import numpy as np

from orchestrator.scaling import isoflop
from orchestrator.scaling.forms import choose_form
from orchestrator.scaling.law import PARAMETERS, Law, solve
from orchestrator.scaling.runs import Runs

# Runs above this share of the largest budget are held out. The extra 1% keeps a budget of exactly
# a tenth in the fit, however its cells were rounded.
_TOP_DECADE = 0.1 * 1.01

_FEWEST_RUNS = len(PARAMETERS) + 1
_FEWEST_VALUES = 3  # A power law and its floor need three points along each axis.


@dataclass(frozen=True)
class Holdout:
    """The error on the top decade of compute, of a law that was fitted without those runs."""

    n: int
    error_pct: float  # The mean of the absolute errors.
    bias_pct: float  # Above 0 when the predicted losses are too high.
    size_error_pct: float | None  # Of the optimal size, against those runs' IsoFLOP minima.


def hold_out_top_decade(
    runs: Runs, curves: list[isoflop.Curve]
) -> tuple[Holdout, Holdout] | tuple[None, None]:
    """The errors of the plain law, and of the form that the remaining runs choose."""
    limit = _TOP_DECADE * runs.budget.max()
    is_top = runs.budget > limit
    below, top = runs.take(np.flatnonzero(~is_top)), runs.take(np.flatnonzero(is_top))
    if shortage(below):
        return None, None
    minima = [c.minimum for c in curves if c.minimum and c.runs.budget.min() > limit]

    def tested(law: Law) -> Holdout:
        errors = 100 * (law.loss(top.params, top.tokens) / top.loss - 1)
        sizes = [100 * abs(law.optimal_params(m.flops) / m.params - 1) for m in minima]
        size_error = float(np.mean(sizes)) if sizes else None
        return Holdout(len(top), float(np.abs(errors).mean()), float(errors.mean()), size_error)

    plain = solve(below.params, below.tokens, below.loss)
    return tested(plain.law), tested(choose_form(below, plain).law)


def shortage(runs: Runs) -> str | None:
    """Why these runs are too few to fit, or None if they are enough."""
    if len(runs) < _FEWEST_RUNS:
        return f"a fit needs {_FEWEST_RUNS} finished runs, and has {len(runs)}"
    for values, what in (runs.params, "model sizes"), (runs.tokens, "token counts"):
        if len(set(values)) < _FEWEST_VALUES:
            return f"a fit needs {_FEWEST_VALUES} different {what}, and has {len(set(values))}"
    return None
