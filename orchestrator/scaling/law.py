"""The law L = E + A/N^α + B/D^β, its optimum for a budget of C = 6ND FLOPs, and its solver.

With α and β fixed the law is linear in E, A and B, so a scan over the two exponents finds good
starting points cheaply. The Huber objective (δ = 0.001) is nearly a sum of absolute values, and a
general optimiser stops early at its kinks. So the solver is a damped Gauss-Newton descent of our
own, which also moves all of a bootstrap's resamples at once.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import nnls

Floats = NDArray[np.float64]

FLOPS_PER_PARAM_TOKEN = 6
USUAL_TOKENS_PER_PARAM = 20  # Where Hoffmann et al. found the optimum.
PARAMETERS = ("E", "A", "B", "alpha", "beta")
HUBER_DELTA = 1e-3
MIN_EXPONENT, MAX_EXPONENT = 0.01, 3.0

_SCANNED_EXPONENTS = np.geomspace(0.03, 2.0, 20)
_STARTS = 8
_MAX_STEPS = 300
_TOLERANCE = 1e-10
_CELLS_PER_BATCH = 20_000  # Resamples × runs that stay in a CPU's cache.

# A point is (E, log A, log B, α, β), for runs divided by their geometric means. Uncentred,
# log A and α are so nearly collinear that no step can move one without the other.
_LOWEST = np.array([0.0, -20.0, -20.0, MIN_EXPONENT, MIN_EXPONENT])
_HIGHEST = np.array([np.inf, 20.0, 20.0, MAX_EXPONENT, MAX_EXPONENT])


@dataclass(frozen=True, eq=False)
class Law:
    """One law, or a bootstrap's worth of them: the fields broadcast against the arguments."""

    E: Floats
    A: Floats
    B: Floats
    alpha: Floats
    beta: Floats

    def loss(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        n, d = np.asarray(params, float), np.asarray(tokens, float)
        return np.asarray(self.E + self.A / n**self.alpha + self.B / d**self.beta)

    @property
    def size_exponent(self) -> Floats:
        """The optimal size grows as compute to this power, and the tokens as 1 minus it."""
        return self.beta / (self.alpha + self.beta)

    def optimal_params(self, flops: ArrayLike) -> Floats:
        product = np.asarray(flops, float) / FLOPS_PER_PARAM_TOKEN
        balance = np.log(self.alpha * self.A / (self.beta * self.B)) / (self.alpha + self.beta)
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
    points, objectives = _descend(runs, _scan(runs), np.ones((_STARTS, len(loss))))
    best = points[objectives.argmin()]
    resampled = _bootstrap(runs, best, resamples)
    return Solution(runs.law(best), float(objectives.min()), runs.law(resampled[:, None]))


class _CentredRuns:
    def __init__(self, params: Floats, tokens: Floats, loss: Floats) -> None:
        logs = np.log([params, tokens, loss])
        self._centre = logs.mean(axis=1)
        self.log_n, self.log_d, self.log_loss = logs - self._centre[:, None]

    def law(self, points: Floats) -> Law:
        floor, log_a, log_b, alpha, beta = np.moveaxis(points, -1, 0)
        n, d, loss = self._centre
        a, b = np.exp(log_a + alpha * n + loss), np.exp(log_b + beta * d + loss)
        return Law(floor * np.exp(loss), a, b, alpha, beta)

    def objective(self, points: Floats, weights: Floats) -> Floats:
        miss = np.abs(np.log(sum(self._terms(points))) - self.log_loss)
        inner = np.minimum(miss, HUBER_DELTA)
        return np.asarray((weights * inner * (miss - inner / 2)).sum(axis=-1))

    def linearise(self, points: Floats) -> tuple[Floats, Floats]:
        """The residuals, by point and run, and their slopes, by point, parameter and run."""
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
    return points[runs.objective(points, ones).argsort()[:_STARTS]]


def _bootstrap(runs: _CentredRuns, start: Floats, resamples: int) -> Floats:
    """Rubin's Bayesian bootstrap, seeded so that a table always gets the same intervals.

    Drawing runs with replacement would often lose a whole model size from a small sweep, which
    makes its intervals far too wide.
    """
    weights = np.random.default_rng(0).exponential(size=(resamples, len(runs.log_loss)))
    points = np.tile(start, (resamples, 1))
    for batch in np.array_split(np.arange(resamples), 1 + weights.size // _CELLS_PER_BATCH):
        points[batch], _ = _descend(runs, points[batch], weights[batch])
    return points


def _descend(runs: _CentredRuns, starts: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Takes each start to its minimum, with the runs weighted by its line of `weights`."""
    points = starts.copy()
    objectives = runs.objective(points, weights)
    damping = np.ones(len(points))
    moving = np.arange(len(points))
    for _ in range(_MAX_STEPS):
        if not moving.size:
            break
        step, predicted = _step(runs, points[moving], weights[moving], damping[moving])
        trials = np.clip(points[moving] + step, _LOWEST, _HIGHEST)
        reached = runs.objective(trials, weights[moving])
        better = reached < objectives[moving]
        points[moving[better]], objectives[moving[better]] = trials[better], reached[better]
        damping[moving] *= np.where(better, 1 / 3, 5)
        moving = moving[predicted > _TOLERANCE * (objectives[moving] + HUBER_DELTA**2)]
    return points, objectives


def _step(
    runs: _CentredRuns, points: Floats, weights: Floats, damping: Floats
) -> tuple[Floats, Floats]:
    """A damped Gauss-Newton step from each point, and the fall in the objective that it predicts.

    The Huber loss has no curvature for residuals beyond δ, so Newton's step would overshoot.
    `damping` gives those runs some: at 1 the step is that of reweighted least squares, which is
    safe but slow, and near 0 it is Newton's.
    """
    residuals, slopes = runs.linearise(points)
    pull = HUBER_DELTA / np.maximum(np.abs(residuals), HUBER_DELTA)
    gradient = (slopes @ (weights * pull * residuals)[..., None])[..., 0]
    curvature = weights * np.where(pull == 1, 1, damping[:, None] * pull)
    hessian = (slopes * curvature[:, None]) @ slopes.transpose(0, 2, 1)
    hessian += (1e-12 + 1e-5 * damping)[:, None, None] * np.eye(len(_LOWEST))

    step = _newton(hessian, gradient, held=_blocked(points, -gradient))
    step = _newton(hessian, gradient, held=_blocked(points, -gradient) | _blocked(points, step))
    return step, -(gradient * step).sum(axis=1)


def _blocked(points: Floats, direction: Floats) -> NDArray[np.bool_]:
    """Which parameters are at a bound that `direction` would cross."""
    return np.where(direction < 0, points <= _LOWEST, points >= _HIGHEST)


def _newton(hessian: Floats, gradient: Floats, held: NDArray[np.bool_]) -> Floats:
    free = np.where(held[:, None] | held[..., None], np.eye(len(_LOWEST)), hessian)
    return np.asarray(np.linalg.solve(free, np.where(held, 0, -gradient)[..., None])[..., 0])
