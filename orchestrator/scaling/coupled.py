"""Fits the coupled law, L = E + (A/N^(α/k) + B/D^(β/k))^k, which predicts larger runs better.

Weak priors keep k and the exponents near their usual values where the runs say little about them.
"""

import itertools

import numpy as np

from orchestrator.scaling.descent import HUBER_DELTA, Floats, descend
from orchestrator.scaling.law import MAX_EXPONENT, MIN_EXPONENT, Law, Solution

_USUAL_K, _USUAL_EXPONENT = 0.7, 0.3
_PRIOR_WEIGHT = 0.05 * HUBER_DELTA  # A prior one spread off costs as much as a run 2.5% off.

# A point is (E, log A^k, log B^k, log α, log β, log k, size gain, data gain), for runs divided by
# their geometric means. A variant's runs do as well as the baseline's with e^gain times the size or
# the data. Each prior is a combination of those parameters, divided by its spread.
_PRIORS = np.array(
    [
        [0, 0, 0, 0, 0, 2, 0, 0],  # k is near its usual value,
        [0, 0, 0, 1, 1, 0, 0, 0],  # so is the geometric mean of α and β,
        [0, 0, 0, 1, -1, 0, 0, 0],  # α is near β,
        [0, 0, 0, 0, 0, 0, 1, -1],  # and a variant gains about as much in size as in data.
    ],
    float,
)
_USUAL = np.log([1, 1, 1, _USUAL_EXPONENT, _USUAL_EXPONENT, _USUAL_K, 1, 1])
_LOWEST = np.array([0, -20, -20, *np.log([MIN_EXPONENT, MIN_EXPONENT, 0.05]), -10, -10])
_HIGHEST = np.array([np.inf, 20, 20, *np.log([MAX_EXPONENT, MAX_EXPONENT, 4]), 10, 10])


def solve_coupled(
    params: Floats, tokens: Floats, loss: Floats, weights: Floats, *, resamples: int = 0
) -> Solution:
    problem = _Coupled(params, tokens, loss)
    best, objective, resampled = problem.solve(weights, resamples)
    return Solution(problem.law(best), objective, problem.law(resampled[:, None]))


def solve_multiplier(
    params: Floats,
    tokens: Floats,
    loss: Floats,
    is_variant: Floats,
    weights: Floats,
    resamples: int,
) -> tuple[float, Floats]:
    """The compute that the baseline needs to match the variant, as a multiple, and its resamples.

    The lowest loss for a budget depends only on N × D, so the two gains multiply.
    """
    problem = _Coupled(params, tokens, loss, is_variant)
    best, _, resampled = problem.solve(weights, resamples)
    return float(np.exp(best[-2:].sum())), np.exp(resampled[:, -2:].sum(axis=1))


class _Coupled:
    tolerance = 1e-6

    def __init__(
        self, params: Floats, tokens: Floats, loss: Floats, is_variant: Floats | None = None
    ) -> None:
        logs = np.log([params, tokens, loss])
        self._centre = logs.mean(axis=1)
        self._log_n, self._log_d, self._log_loss = logs - self._centre[:, None]
        self._is_variant = is_variant
        # With no variant, a point lacks the two gains.
        self._size = len(_USUAL) - 2 if is_variant is None else len(_USUAL)
        self._priors = _PRIORS[:, : self._size].T
        self.lowest, self.highest = _LOWEST[: self._size], _HIGHEST[: self._size]
        self.deltas = np.repeat([HUBER_DELTA, np.inf], [len(loss), len(_PRIORS)])

    def solve(self, weights: Floats, resamples: int) -> tuple[Floats, float, Floats]:
        """A resample reweights the runs, and moves each prior's centre by a draw of its spread."""
        is_prior = np.isinf(self.deltas)
        weights = np.append(weights / weights.mean(), [_PRIOR_WEIGHT] * len(_PRIORS))
        points, objectives = descend(self, self._starts(), weights)
        best = points[objectives.argmin()]
        random, shape = np.random.default_rng(0), (resamples, len(weights))
        weights = weights * np.where(is_prior, 1, random.exponential(size=shape))
        aims = is_prior * random.normal(size=shape)
        resampled, _ = descend(self, np.tile(best, (resamples, 1)), weights, aims)
        return best, float(objectives.min()), resampled

    def law(self, points: Floats) -> Law:
        floor, log_a, log_b, *logs = np.moveaxis(points, -1, 0)
        alpha, beta, k = np.exp(logs)
        n, d, loss = self._centre
        a, b = np.exp(np.minimum([log_a + alpha * n + loss, log_b + beta * d + loss] / k, 700))
        return Law(floor * np.exp(loss), a, b, alpha, beta, k)

    def residuals(self, points: Floats) -> Floats:
        return self._evaluate(points)[0]

    def linearise(self, points: Floats) -> tuple[Floats, Floats]:
        residuals, total, log_n, log_d, log_of_size, log_of_data = self._evaluate(points)
        floor, (alpha, beta, k) = points[:, :1], np.exp(points.T[3:6, :, None])
        size, data = (1 - floor / total) * np.exp([log_of_size, log_of_data])
        by_k = -k * (size * log_of_size + data * log_of_data)
        slopes = [1 / total, size, data, -size * alpha * log_n, -data * beta * log_d, by_k]
        if self._is_variant is not None:
            slopes += [-size * alpha * self._is_variant, -data * beta * self._is_variant]
        priors = np.broadcast_to(self._priors, (len(points), *self._priors.shape))
        return residuals, np.concatenate([np.stack(slopes, axis=1), priors], axis=2)

    def _evaluate(self, points: Floats) -> tuple[Floats, ...]:
        """The residuals, the losses, log N, log D, and the log of each term's share of the two."""
        floor, log_a, log_b, log_alpha, log_beta, log_k, *gains = points.T[..., None]
        log_n, log_d, k = self._log_n, self._log_d, np.exp(log_k)
        if gains:
            log_n, log_d = log_n + gains[0] * self._is_variant, log_d + gains[1] * self._is_variant
        size, data = (log_a - np.exp(log_alpha) * log_n) / k, (log_b - np.exp(log_beta) * log_d) / k
        both = np.logaddexp(size, data)
        total = floor + np.exp(k * both)
        priors = (points - _USUAL[: self._size]) @ self._priors
        residuals = np.hstack([np.log(total) - self._log_loss, priors])
        return residuals, total, log_n, log_d, size - both, data - both

    def _starts(self) -> Floats:
        starts = []
        for share, exponent in itertools.product([0.3, 0.6, 0.85], np.log([0.2, 0.4])):
            floor = share * np.exp(self._log_loss.min())
            term = np.log(1 - floor) - _USUAL_K * np.log(2)
            starts.append([floor, term, term, exponent, exponent, np.log(_USUAL_K), 0, 0])
        return np.array(starts)[:, : self._size]
