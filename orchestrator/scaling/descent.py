"""The solver of every fit: a damped Gauss-Newton descent on a sum of Huber losses.

The Huber objective (δ = 0.001) is nearly a sum of absolute values, and a general optimiser stops
early at its kinks. This one does not, and it moves all of a bootstrap's resamples at once.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HUBER_DELTA = 1e-3

_MAX_STEPS = 300
_CELLS_PER_BATCH = 20_000  # Points × residuals that stay in a CPU's cache.


class Problem(Protocol):
    """Residuals to make small. A point is one value for each parameter."""

    lowest: Floats
    highest: Floats
    deltas: Floats  # Each residual's Huber δ. An infinite one makes its loss a square.
    tolerance: float  # A descent ends when a step would gain less than this share.

    def residuals(self, points: Floats) -> Floats:
        """An array with a line for each point and a column for each residual."""

    def linearise(self, points: Floats) -> tuple[Floats, Floats]:
        """The residuals, and their slopes by point, parameter and residual."""


def objective(problem: Problem, points: Floats, weights: Floats, aims: Floats | float) -> Floats:
    miss = np.abs(problem.residuals(points) - aims)
    inner = np.minimum(miss, problem.deltas)
    return np.asarray((weights * inner * (miss - inner / 2)).sum(axis=-1))


def descend(
    problem: Problem, starts: Floats, weights: Floats, aims: Floats | float = 0
) -> tuple[Floats, Floats]:
    """The minimum that each start leads to, and its objective.

    Starts, weights and aims (what the residuals should be) have a line for each descent, or one
    line for all.
    """
    lines = max(len(np.atleast_2d(each)) for each in (starts, weights))
    points = np.broadcast_to(starts, (lines, len(problem.lowest))).copy()
    weights, aims = (np.broadcast_to(a, (lines, len(problem.deltas))) for a in (weights, aims))
    for batch in np.array_split(np.arange(lines), 1 + weights.size // _CELLS_PER_BATCH):
        points[batch] = _descend(problem, points[batch], weights[batch], aims[batch])
    return points, objective(problem, points, weights, aims)


def _descend(problem: Problem, points: Floats, weights: Floats, aims: Floats) -> Floats:
    objectives = objective(problem, points, weights, aims)
    damping = np.ones(len(points))
    moving = np.arange(len(points))
    for _ in range(_MAX_STEPS):
        if not moving.size:
            break
        step, gain = _step(problem, points[moving], weights[moving], aims[moving], damping[moving])
        trials = np.clip(points[moving] + step, problem.lowest, problem.highest)
        reached = objective(problem, trials, weights[moving], aims[moving])
        better = reached < objectives[moving]
        points[moving[better]], objectives[moving[better]] = trials[better], reached[better]
        damping[moving] *= np.where(better, 1 / 3, 5)
        moving = moving[gain > problem.tolerance * (objectives[moving] + HUBER_DELTA**2)]
    return points


def _step(
    problem: Problem, points: Floats, weights: Floats, aims: Floats, damping: Floats
) -> tuple[Floats, Floats]:
    """A damped Gauss-Newton step from each point, and the fall in the objective that it predicts.

    The Huber loss has no curvature for residuals beyond δ, so Newton's step would overshoot.
    `damping` gives those runs some: at 1 the step is that of reweighted least squares, which is
    safe but slow, and near 0 it is Newton's.
    """
    residuals, slopes = problem.linearise(points)
    residuals = residuals - aims
    pull = 1 / np.maximum(np.abs(residuals) / problem.deltas, 1)
    gradient = (slopes @ (weights * pull * residuals)[..., None])[..., 0]
    curvature = weights * np.where(pull == 1, 1, damping[:, None] * pull)
    hessian = (slopes * curvature[:, None]) @ slopes.transpose(0, 2, 1)
    hessian += (1e-12 + 1e-5 * damping)[:, None, None] * np.eye(points.shape[1])

    def blocked(direction: Floats) -> NDArray[np.bool_]:
        """Which parameters are at a bound that `direction` would cross."""
        return np.where(direction < 0, points <= problem.lowest, points >= problem.highest)

    step = _newton(hessian, gradient, held=blocked(-gradient))
    step = _newton(hessian, gradient, held=blocked(-gradient) | blocked(step))
    return step, -(gradient * step).sum(axis=1)


def _newton(hessian: Floats, gradient: Floats, held: NDArray[np.bool_]) -> Floats:
    free = np.where(held[:, None] | held[..., None], np.eye(held.shape[1]), hessian)
    return np.asarray(np.linalg.solve(free, np.where(held, 0, -gradient)[..., None])[..., 0])
