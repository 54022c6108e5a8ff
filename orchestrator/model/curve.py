"""A run's losses in brief, as its runner records them for pruning and forecasts."""

from bisect import bisect_left

from msgspec import Struct

PARTS = 100  # A run is cut into so many parts, and each gives at most one point to a series.

Series = list[tuple[float, float]]
"""Steps, in rising order, each with its loss."""


class BriefCurve(Struct, frozen=True):
    total_steps: int
    start: int = 0  # The step at which a branch left its parent.
    val: Series = []  # The last validation loss of each part.
    train: Series = []  # The mean step and the mean training loss of each part.

    def fraction(self, step: float) -> float:
        """How much of the run is done at this step."""
        return (step - self.start) / (self.total_steps - self.start)


def loss_at(series: Series, step: float) -> float | None:
    """Read off the straight line between two points. None outside the series."""
    place = bisect_left(series, (step,))
    if place == len(series):
        return None
    after, loss = series[place]
    if after == step or not place:
        return loss if after == step else None
    before, earlier = series[place - 1]
    return earlier + (loss - earlier) * (step - before) / (after - before)
