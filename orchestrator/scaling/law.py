"""A scaling law, its optimum for a budget of C = 6ND FLOPs, and the fit of its plain form.

With α and β fixed, the plain law L = E + A/N^α + B/D^β is linear in E, A and B. So a scan over the
two exponents finds good starting points cheaply.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from orchestrator.scaling.descent import HUBER_DELTA, descend, objective
from orchestrator.scaling.descent import Floats as Floats

FLOPS_PER_PARAM_TOKEN = 6
USUAL_TOKENS_PER_PARAM = 20  # Where Hoffmann et al. found the optimum.
PARAMETERS = ("E", "A", "B", "alpha", "beta")
MIN_EXPONENT, MAX_EXPONENT = 0.01, 3.0

_SCANNED_EXPONENTS = np.geomspace(0.03, 2.0, 20)
_STARTS = 8

# A point is (E, log A, log B, α, β), for runs divided by their geometric means. Uncentred,
# log A and α are so nearly collinear that no step can move one without the other.
_LOWEST = np.array([0.0, -20.0, -20.0, MIN_EXPONENT, MIN_EXPONENT])
_HIGHEST = np.array([np.inf, 20.0, 20.0, MAX_EXPONENT, MAX_EXPONENT])


@dataclass(frozen=True, eq=False)
class Law:
    """L = E + (A/N^(α/k) + B/D^(β/k))^k, which at k = 1 is the plain law.

    It is one law, or a bootstrap's worth of them: the fields broadcast against the arguments.
    """

    E: Floats
    A: Floats
    B: Floats
    alpha: Floats
    beta: Floats
    k: Floats | float = 1.0

    def loss(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        size = np.log(self.A) - self.alpha / self.k * np.log(np.asarray(params, float))
        data = np.log(self.B) - self.beta / self.k * np.log(np.asarray(tokens, float))
        return np.asarray(self.E + np.exp(self.k * np.logaddexp(size, data)))

    @property
    def size_exponent(self) -> Floats:
        """The optimal size grows as compute to this power, and the tokens as 1 minus it."""
        return self.beta / (self.alpha + self.beta)

    def optimal_params(self, flops: ArrayLike) -> Floats:
        product = np.asarray(flops, float) / FLOPS_PER_PARAM_TOKEN
        ratio = np.log(self.alpha * self.A) - np.log(self.beta * self.B)
        balance = self.k * ratio / (self.alpha + self.beta)
        # With a nearly flat term the optimum would be 0 or overflow, so keep N and D at least 1.
        log_params = np.clip(balance + self.size_exponent * np.log(product), 0, np.log(product))
        return np.asarray(np.exp(log_params))

    def optimal_tokens(self, flops: ArrayLike) -> Floats:
        return np.asarray(np.divide(flops, FLOPS_PER_PARAM_TOKEN * self.optimal_params(flops)))

    def optimal_loss(self, flops: ArrayLike) -> Floats:
        return self.loss(self.optimal_params(flops), self.optimal_tokens(flops))


def interval(samples: Floats) -> Floats:
    """The low and high ends of the central 95% of a bootstrap, whose laws run along axis 0."""
    return np.quantile(samples, [0.025, 0.975], axis=0)


@dataclass(frozen=True, eq=False)
class Solution:
    law: Law
    objective: float
    resampled: Law  # Each field has the shape (resamples, 1).


def solve(params: Floats, tokens: Floats, loss: Floats, *, resamples: int = 0) -> Solution:
    """The best law for these runs, and for each of `resamples` random weightings of them."""
    runs = _CentredRuns(params, tokens, loss)
    points, objectives = descend(runs, _scan(runs), np.ones_like(loss))
    best = points[objectives.argmin()]
    resampled = _bootstrap(runs, best, resamples)
    return Solution(runs.law(best), float(objectives.min()), runs.law(resampled[:, None]))


class _CentredRuns:
    lowest, highest, tolerance = _LOWEST, _HIGHEST, 1e-10

    def __init__(self, params: Floats, tokens: Floats, loss: Floats) -> None:
        logs = np.log([params, tokens, loss])
        self._centre = logs.mean(axis=1)
        self.log_n, self.log_d, self.log_loss = logs - self._centre[:, None]
        self.deltas = np.full(len(loss), HUBER_DELTA)

    def law(self, points: Floats) -> Law:
        floor, log_a, log_b, alpha, beta = np.moveaxis(points, -1, 0)
        n, d, loss = self._centre
        a, b = np.exp(log_a + alpha * n + loss), np.exp(log_b + beta * d + loss)
        return Law(floor * np.exp(loss), a, b, alpha, beta)

    def residuals(self, points: Floats) -> Floats:
        return np.asarray(np.log(sum(self._terms(points))) - self.log_loss)

    def linearise(self, points: Floats) -> tuple[Floats, Floats]:
        floor, size, data = self._terms(points)
        total = floor + size + data
        size, data = size / total, data / total
        slopes = np.stack([1 / total, size, data, -size * self.log_n, -data * self.log_d], axis=1)
        return np.log(total) - self.log_loss, slopes

    def _terms(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        floor, log_a, log_b, alpha, beta = points.T[..., None]
        return floor, np.exp(log_a - alpha * self.log_n), np.exp(log_b - beta * self.log_d)


def _scan(runs: _CentredRuns) -> Floats:
    """The best points of a grid of exponents, with E, A and B set by least relative error."""
    ones = np.ones_like(runs.log_loss)
    grid = []
    for alpha, beta in itertools.product(_SCANNED_EXPONENTS, repeat=2):
        terms = np.exp(
            np.array([0 * ones, -alpha * runs.log_n, -beta * runs.log_d]) - runs.log_loss
        )
        (floor, a, b), _ = nnls(terms.T, ones)
        grid.append([floor, np.log(max(a, 1e-6)), np.log(max(b, 1e-6)), alpha, beta])
    points = np.array(grid)
    return points[objective(runs, points, ones, 0).argsort()[:_STARTS]]


def _bootstrap(runs: _CentredRuns, start: Floats, resamples: int) -> Floats:
    """Rubin's Bayesian bootstrap, seeded so that a table always gets the same intervals.

    Drawing runs with replacement would often lose a whole model size from a small sweep, which
    makes its intervals far too wide.
    """
    weights = np.random.default_rng(0).exponential(size=(resamples, len(runs.log_loss)))
    return descend(runs, np.tile(start, (resamples, 1)), weights)[0]
