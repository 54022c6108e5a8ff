"""The loss at which a running row will end, from how finished rows went on from the same point.

All is in logarithms. The fall that a finished run still had before it is regressed on its recent
falls, its loss and its length. Runs of a like length weigh most. The interval comes from how far
that regression misses each finished run when it is left out.
"""

import math
from collections.abc import Sequence
from operator import mul
from statistics import fmean

from msgspec import Struct

from orchestrator.model.curve import BriefCurve, Series, loss_at

FEWEST = 6  # Finished runs.
EARLIEST = 0.2  # Of the run.
FURTHEST = math.log(4)  # In length, from the nearest finished run.
WIDEST = 0.1  # A forecast with a wider interval, to either side, says nothing.
_RIDGE = 1e-6
_REACH = 0.3  # A run's weight falls by e for so much difference in the logarithm of its length.
_SMOOTHING = 0.05  # Training losses are averaged over so much of the run.

Vector = Sequence[float]


class Forecast(Struct, frozen=True):
    """A final loss, with an interval that is meant to hold 95% of them."""

    value: float
    low: float
    high: float


class Forecaster:
    def __init__(self, finished: Sequence[BriefCurve]) -> None:
        self._finished = {
            validated: [
                (curve.total_steps, series)
                for curve in finished
                if (series := _in_logs(curve, validated)) and series[-1][0] > 0.95
            ]
            for validated in (True, False)
        }
        self._fits: dict[tuple[bool, int, float, float], _Regression | None] = {}

    def forecast(self, curve: BriefCurve) -> Forecast | None:
        """Of the validation loss, or of the training loss if there is none so far."""
        validated = any(step for step, _ in curve.val)
        series = _in_logs(curve, validated)
        if len(series) < 2 or not EARLIEST <= (now := series[-1][0]) < 1:
            return None
        since = max(now / 2, series[0][0])
        key = validated, curve.total_steps, since, now
        if key not in self._fits:
            self._fits[key] = self._fit(*key)
        fit, features = self._fits[key], _features(series, since, now, 0)
        if not (fit and features):
            return None
        fall, spread = fit.predict(features)
        if not spread < WIDEST or abs(fall) > 5:
            return None
        final = series[-1][1] - fall
        return Forecast(*(float(f"{math.exp(final + d):.5g}") for d in (0, -spread, spread)))

    def _fit(self, validated: bool, total: int, since: float, now: float) -> "_Regression | None":
        rows, falls, distances = [], [], []
        for steps, series in self._finished[validated]:
            longer = math.log(steps / total)
            if features := _features(series, since, now, longer):
                rows.append(features)
                falls.append(features[0] - series[-1][1])
                distances.append(abs(longer))
        if len(rows) < FEWEST or min(distances) > FURTHEST:
            return None
        reach = max(_REACH, sorted(distances)[FEWEST - 1] / 2)
        return _Regression(rows, falls, [math.exp(-each / reach) for each in distances])


def _in_logs(curve: BriefCurve, validated: bool) -> Series:
    """The fraction of the run, and the logarithm of the loss. Empty if it cannot serve."""
    series = curve.val if validated else curve.train
    if curve.start or any(loss <= 0 for _, loss in series):
        return []
    points = [(step / curve.total_steps, math.log(loss)) for step, loss in series if step > 0]
    if validated:
        return points
    parts: dict[int, Series] = {}
    for point in points:
        parts.setdefault(math.ceil(point[0] / _SMOOTHING), []).append(point)
    whole = list(parts.values())
    if len(whole) > 1 and 2 * len(whole[-1]) < len(whole[-2]):
        whole.pop()
    return [(fmean([at for at, _ in part]), fmean([loss for _, loss in part])) for part in whole]


def _features(series: Series, since: float, now: float, longer: float) -> Vector | None:
    first, middle, last = (loss_at(series, at) for at in (since, math.sqrt(since * now), now))
    if first is None or middle is None or last is None:
        return None
    return last, first - last, middle - last, 0.05 * longer


class _Regression:
    """Weighted least squares with a ridge on the slopes."""

    def __init__(self, rows: Sequence[Vector], targets: Vector, weights: Vector) -> None:
        whole = sum(weights)
        weights = [weight / whole for weight in weights]
        self._means = [_dot(weights, column) for column in zip(*rows, strict=True)]
        self._mean = _dot(weights, targets)
        centred = [self._centred(row) for row in rows]
        columns = list(zip(*centred, strict=True))
        weighted = [list(map(mul, weights, column)) for column in columns]
        self._inverse = _inverse(
            [
                [_dot(a, b) + _RIDGE * (i == j) for j, b in enumerate(columns)]
                for i, a in enumerate(weighted)
            ]
        )
        moments = [_dot(column, targets) for column in weighted]
        self._slopes = [_dot(line, moments) for line in self._inverse]
        misses = [
            (target - self._mean - _dot(self._slopes, x))
            / max(1e-3, 1 - weight * (1 + self._distance(x)))
            for x, target, weight in zip(centred, targets, weights, strict=True)
        ]
        self._miss = math.sqrt(_dot(weights, [miss * miss for miss in misses]))
        self._count = 1 / _dot(weights, weights)  # So many runs of equal weight would tell as much.

    def predict(self, row: Vector) -> tuple[float, float]:
        """The value, and how far its interval reaches to either side."""
        x = self._centred(row)
        sigmas = 2 + 8 / self._count  # Few runs give only a rough idea of the misses.
        spread = sigmas * self._miss * math.sqrt(1 + self._distance(x) / self._count)
        return self._mean + _dot(self._slopes, x), spread

    def _centred(self, row: Vector) -> Vector:
        return [value - mean for value, mean in zip(row, self._means, strict=True)]

    def _distance(self, x: Vector) -> float:
        """Mahalanobis's, squared."""
        return _dot(x, [_dot(line, x) for line in self._inverse])


def _dot(a: Vector, b: Vector) -> float:
    total: float = sum(map(mul, a, b))
    return total


def _inverse(matrix: list[list[float]]) -> list[list[float]]:
    """Of a positive definite matrix. Importing numpy for it would double the time of `status`."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[size:] for row in rows]
