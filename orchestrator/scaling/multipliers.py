"""How much compute the baseline needs to match a variant, and where that holds."""

from dataclasses import dataclass, replace

import numpy as np

from orchestrator.scaling.coupled import solve_multiplier
from orchestrator.scaling.forms import Z_95
from orchestrator.scaling.pairs import Pairs
from orchestrator.scaling.runs import Runs

_FEWEST_FOR_THIRDS = 9
_LEAST_SPREAD = 0.01  # The least error of log m, so that rounding never shows as a difference.
_TOO_WIDE = 4.0  # The high end of an interval over its low end.


@dataclass(frozen=True)
class Multiplier:
    value: float
    low: float
    high: float
    # The variant's compute over which the baseline has runs to match it. None if it has none.
    flops: tuple[float, float] | None
    thirds: tuple["Multiplier", ...] = ()  # For the variant's small, middle and large runs.
    cannot_be_estimated: str | None = None  # Why its figures must not be quoted.

    @property
    def differs(self) -> bool:
        return not self.low <= 1 <= self.high

    @property
    def changes_with_scale(self) -> bool:
        if not self.thirds:
            return False
        small, _, large = self.thirds
        return small.high < large.low or large.high < small.low


def multiplier(baseline: Runs, variant: Runs, pairs: Pairs | None, *, resamples: int) -> Multiplier:
    if variant is baseline:
        return Multiplier(1.0, 1.0, 1.0, _shared_compute(baseline, variant, 1.0))
    whole = _fit_together(baseline, variant, resamples)
    whole = replace(whole, cannot_be_estimated=_why_not(whole, pairs))
    if len(variant) < _FEWEST_FOR_THIRDS:
        return whole
    thirds = map(variant.take, np.array_split(variant.flops.argsort(), 3))
    return replace(whole, thirds=tuple(_fit_together(baseline, t, resamples) for t in thirds))


def _why_not(m: Multiplier, pairs: Pairs | None) -> str | None:
    if not m.high < _TOO_WIDE * m.low:
        return "the runs do not show what more compute is worth"
    if not m.flops:
        return "the baseline has no runs that reach the same losses"
    if pairs and pairs.cover_most_runs and pairs.differs and pairs.difference:
        return "the law contradicts the pairs" if (pairs.difference < 0) != (m.value > 1) else None
    return None


def _fit_together(baseline: Runs, variant: Runs, resamples: int) -> Multiplier:
    """The value weights runs equally. Its interval also holds the value for weights of √C."""
    params, tokens, loss = np.hstack([[r.params, r.tokens, r.loss] for r in (baseline, variant)])
    is_variant = np.repeat([0.0, 1.0], [len(baseline), len(variant)])
    m, resampled = solve_multiplier(params, tokens, loss, is_variant, np.ones_like(loss), resamples)
    weighted, _ = solve_multiplier(params, tokens, loss, is_variant, np.sqrt(params * tokens), 0)
    reach = float(np.exp(Z_95 * np.hypot(np.log(resampled).std(ddof=1), _LEAST_SPREAD)))
    low, high = min(m / reach, weighted), max(m * reach, weighted)
    return Multiplier(m, low, high, _shared_compute(baseline, variant, m))


def _shared_compute(baseline: Runs, variant: Runs, m: float) -> tuple[float, float] | None:
    low = max(variant.flops.min(), baseline.flops.min() / m)
    high = min(variant.flops.max(), baseline.flops.max() / m)
    return (float(low), float(high)) if low <= high else None
