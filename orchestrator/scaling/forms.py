"""Which form of the law predicts a table's losses, and how far a real run may land from it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from orchestrator.scaling.coupled import solve_coupled
from orchestrator.scaling.law import (
    FLOPS_PER_PARAM_TOKEN,
    PARAMETERS,
    Floats,
    Law,
    Solution,
    interval,
)
from orchestrator.scaling.runs import Runs

Z_95 = 1.96

_FEWEST_TO_CHOOSE = 12
_NO_COUPLING = 0.15  # A fitted log k this near to 0 is taken for the plain law.
_DRIFT_PER_DECADE = 0.0075  # How far real runs leave any law, as a standard deviation of log L.


@dataclass(frozen=True)
class Optima:
    """The best run for each of several budgets.

    Each field has three lines: the estimates, and the low and high ends of their 95% intervals.
    """

    params: Floats
    tokens: Floats
    loss: Floats  # Its interval is for one real run.


@dataclass(frozen=True, eq=False)
class Form:
    name: str  # "plain" or "coupled".
    why: str
    law: Law
    refits: list[Law]  # The bootstraps of the fits that `law` is the mean of.
    runs: Runs

    def law_spread(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        """The standard deviation of the law's log L."""
        return _spread(_log_mean(self.refits, params, tokens))

    def optima(self, flops: Floats) -> Optima:
        params = np.vstack([self.law.optimal_params(flops), self._size_interval(flops)])
        tokens = flops / FLOPS_PER_PARAM_TOKEN / params[[0, 2, 1]]
        reach = np.exp(Z_95 * np.outer([0, -1, 1], self.run_spread(params[0], tokens[0])))
        return Optima(params, tokens, self.law.optimal_loss(flops) * reach)

    def _size_interval(self, flops: Floats) -> Floats:
        """The low and the high ends of the optimal size's 95% interval, for each budget."""
        sizes = np.log([law.optimal_params(flops) for law in self.refits]).mean(axis=0)
        if self.name == "plain":
            ends = interval(np.exp(sizes))
        else:
            reach = np.exp(Z_95 * np.outer([-1, 1], _spread(sizes)))
            ends = self.law.optimal_params(flops) * reach
        # A nearly flat term has no optimum to speak of, so keep N and D at least 1.
        return np.asarray(ends.clip(1, flops / FLOPS_PER_PARAM_TOKEN))

    def run_spread(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        """The standard deviation of a real run's log L, with its scatter and drift from the law."""
        runs = self.runs
        miss = np.average(_misses(self.law, runs), weights=np.sqrt(runs.flops))
        scatter = miss * np.sqrt(np.pi / 2 * len(runs) / (len(runs) - len(PARAMETERS)))
        drift = _DRIFT_PER_DECADE * self.decades_ahead(params, tokens)
        return np.asarray(np.sqrt(self.law_spread(params, tokens) ** 2 + scatter**2 + drift**2))

    def decades_ahead(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        flops = FLOPS_PER_PARAM_TOKEN * np.multiply(params, tokens, dtype=float)
        return np.asarray(np.maximum(np.log10(flops / self.runs.flops.max()), 0))


def choose_form(runs: Runs, plain: Solution, *, resamples: int = 0) -> Form:
    """The coupled law, unless there are enough runs to show that the plain one is as good."""
    columns = runs.params, runs.tokens, runs.loss
    equal = solve_coupled(*columns, np.ones(len(runs)), resamples=resamples)
    by_plain, by_coupled = (_misses(each.law, runs).mean() for each in (plain, equal))
    if len(runs) < _FEWEST_TO_CHOOSE:
        why = "its priors steady a fit to so few runs"
    elif by_plain > by_coupled:
        misses = f"{by_coupled:.2%}", f"{by_plain:.2%}"
        if misses[0] == misses[1]:
            why = "it fits as closely as the plain one"
        else:
            why = f"it fits closer ({' against '.join(misses)})"
    elif abs(np.log(equal.law.k)) > _NO_COUPLING:
        why = "it fits about as closely, and k is not 1"
    else:
        return Form("plain", "the coupled one fits no closer", plain.law, [plain.resampled], runs)
    weighted = solve_coupled(*columns, np.sqrt(runs.flops), resamples=resamples)
    law = _law_between([equal.law, weighted.law], runs)
    return Form("coupled", why, law, [equal.resampled, weighted.resampled], runs)


def _law_between(laws: list[Law], runs: Runs) -> Law:
    """One formula for the mean of these laws, at the runs and at 10 and 100 times their compute."""
    params, tokens = (np.outer([1, 10**0.5, 10], a).ravel() for a in (runs.params, runs.tokens))
    loss = np.exp(_log_mean(laws, params, tokens))
    return solve_coupled(params, tokens, loss, np.ones_like(loss)).law


def _log_mean(laws: list[Law], params: ArrayLike, tokens: ArrayLike) -> Floats:
    return np.asarray(np.log([law.loss(params, tokens) for law in laws]).mean(axis=0))


def _spread(samples: Floats) -> Floats:
    """A standard deviation, taken from quartiles since a few refits run wild."""
    low, high = np.quantile(samples, [0.25, 0.75], axis=0)
    return np.asarray((high - low) / 1.349)


def _misses(law: Law, runs: Runs) -> Floats:
    return np.asarray(np.abs(np.log(law.loss(runs.params, runs.tokens) / runs.loss)))
