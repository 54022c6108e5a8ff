"""Two groups compared by their matched pairs: runs of one size and token count. It needs no law."""

from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, stdtrit

from orchestrator.results.likeness import grouped, values_in
from orchestrator.results.table import Result
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.law import Floats
from orchestrator.scaling.runs import Excluded, Exclusion, Runs

# Sizes or token counts match if they differ by less than this share, which allows for whole steps
# and a few more norms or biases. A difference so small moves a loss by far less than a seed does.
_SAME = 0.002
# The least standard deviation of a difference, as a share of the loss. Without it, two differences
# that were rounded to the same figure would look like certainty.
_LEAST_SCATTER = 0.001
_SIGN_TEST_LEVEL = 0.01  # It is stricter than the interval, since either one may decide.

Selection = tuple[Runs, list[Excluded]]


@dataclass(frozen=True)
class Pair:
    params: float
    tokens: float
    losses: list[float]  # One for each seed. Shared seeds are in the same order on both sides.
    baseline_losses: list[float]
    rows: list[int]
    baseline_rows: list[int]

    @property
    def difference(self) -> float:
        return fmean(self.losses) - fmean(self.baseline_losses)


@dataclass(frozen=True)
class Pairs:
    """A group against the baseline. A difference below 0 means that the group's loss is lower."""

    matched: list[Pair]
    difference: float | None  # The mean over the pairs.
    interval: tuple[float, float] | None  # None without two pairs or two seeds.
    interval_over: Literal["pairs", "seeds"] | None
    unmatched: int = 0  # The group's runs that are in no pair.
    warnings: list[str] = field(default_factory=list)

    @property
    def n(self) -> int:
        return len(self.matched)

    @property
    def won(self) -> int:
        return sum(pair.difference < 0 for pair in self.matched)

    @property
    def lost(self) -> int:
        return sum(pair.difference > 0 for pair in self.matched)

    @property
    def cover_most_runs(self) -> bool:
        return self.n >= self.unmatched

    @property
    def differs(self) -> bool:
        """One huge win widens the interval, so a lopsided count of wins also decides."""
        if self.difference is None or self.interval is None:
            return False
        low, high = self.interval
        against = self.lost if self.difference < 0 else self.won
        is_lopsided = 2 * bdtr(against, self.won + self.lost, 0.5) < _SIGN_TEST_LEVEL
        return bool(is_lopsided or not low <= 0 <= high)

    def to_dict(self) -> dict[str, Any]:
        counts = {"n": self.n, "won": self.won, "lost": self.lost, "differs": self.differs}
        matched = [asdict(pair) | {"difference": pair.difference} for pair in self.matched]
        return counts | asdict(self) | {"matched": matched}


def match_pairs(
    group: Selection,
    baseline: Selection,
    names: tuple[str, str],
    columns: Columns,
    seeds: list[str],
) -> Pairs:
    """`names` are the group's and the baseline's, and `seeds` are the columns of seeds."""
    (runs, _), (base, _) = group, baseline
    ours, theirs = _matches(runs, base)
    runs, base = runs.take(ours), base.take(theirs)
    matched = []
    for params, tokens, *sides in zip(runs.params, runs.tokens, runs.rows, base.rows, strict=True):
        rows, base_rows = _on_shared_seeds(sides[0], sides[1], seeds)
        losses, base_losses = ([columns.loss_of(r) or 0 for r in s] for s in (rows, base_rows))
        indexes = [row.idx for row in rows], [row.idx for row in base_rows]
        matched.append(Pair(float(params), float(tokens), losses, base_losses, *indexes))
    warnings = [
        *_divergences(group, baseline[0], names, columns),
        *_divergences(baseline, group[0], (names[1], names[0]), columns),
    ]
    unmatched = len(group[0]) - len(matched)
    if not matched:
        return Pairs([], None, None, None, unmatched, warnings)
    if unmatched > len(matched):
        warnings.append(f"The pairs hold only {len(matched)} of {names[0]}'s {len(group[0])} runs.")
    tries = _runs_tried(runs, group[1], columns), _runs_tried(base, baseline[1], columns)
    if max(tries) >= 2 * min(tries):
        warnings.append(
            f"A pair has the best of about {tries[0]:.0f} tries for {names[0]} and"
            f" {tries[1]:.0f} for {names[1]}, which favours the one that was tuned more."
        )
    if _share_a_trunk(runs) or _share_a_trunk(base):
        warnings.append(
            "Some pairs branch from one trunk and share its luck, so they are weaker evidence"
            " than their count suggests."
        )
    warnings += _fading_lead(matched, names)
    return replace(_summed_up(matched), unmatched=unmatched, warnings=warnings)


def _fading_lead(matched: list[Pair], names: tuple[str, str]) -> Iterator[str]:
    """Warns of a lead that only the smaller runs have, which the mean would hide."""
    by_compute = sorted(matched, key=lambda pair: pair.params * pair.tokens)
    if (third := len(matched) // 3) < 2:
        return
    small, large = _summed_up(by_compute[:-third]), _summed_up(by_compute[-third:])
    if small.differs and small.difference:
        leader, won = (names[0], large.won) if small.difference < 0 else (names[1], large.lost)
        if 2 * won <= third:
            yield (
                f"Of {names[0]} and {names[1]}, {leader} leads in the smaller runs, but won"
                f" {won} of the {third} largest pairs."
            )


def _summed_up(matched: list[Pair]) -> Pairs:
    """The mean difference, with Student's t interval over either the pairs or the seeds.

    It is never over both at once, since the seeds of one pair are not independent pairs.
    """
    samples = [pair.difference for pair in matched]
    mean = fmean(samples)
    seeds = min(min(len(pair.losses), len(pair.baseline_losses)) for pair in matched)
    over: Literal["pairs", "seeds"] = "seeds" if seeds >= len(matched) else "pairs"
    if over == "seeds":
        samples = [fmean(p.losses[s] - p.baseline_losses[s] for p in matched) for s in range(seeds)]
    if len(samples) < 2:
        return Pairs(matched, mean, None, None)
    least = _LEAST_SCATTER * fmean(pair.baseline_losses[0] for pair in matched)
    error = max(stdev(samples), least) / np.sqrt(len(samples))
    reach = float(stdtrit(len(samples) - 1, 0.975) * error)
    return Pairs(matched, mean, (mean - reach, mean + reach), over)


def _distances(runs: Runs, params: float, tokens: float) -> Floats:
    return np.asarray(np.abs(np.log([runs.params / params, runs.tokens / tokens])).max(axis=0))


def _matches(runs: Runs, base: Runs) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The positions of the runs that match, in order of size. No run is in two pairs."""
    found: dict[int, int] = {}
    for place in np.lexsort([runs.tokens, runs.params]):
        distances = _distances(base, runs.params[place], runs.tokens[place])
        distances[list(found.values())] = np.inf
        if distances.min(initial=np.inf) < _SAME:
            found[place] = int(distances.argmin())
    return np.array(list(found), np.intp), np.array(list(found.values()), np.intp)


def _on_shared_seeds(
    rows: list[Result], base_rows: list[Result], seeds: list[str]
) -> tuple[list[Result], list[Result]]:
    """A seed's luck cancels only if both sides ran it. If they share none, all their runs count."""
    seed_of = values_in(seeds)
    shared = sorted(set(map(seed_of, rows)) & set(map(seed_of, base_rows)), key=str)
    if not shared:
        return rows, base_rows
    ours, theirs = (
        [r for s in shared for r in side if seed_of(r) == s] for side in (rows, base_rows)
    )
    return ours, theirs


def _rows_at(
    runs: Runs, excluded: list[Excluded], reason: Exclusion, columns: Columns
) -> Iterator[tuple[int, Result]]:
    """Each row left out for this reason that matches one of the runs, after that run's position."""
    for row in (each.row for each in excluded if each.reason is reason and len(runs)):
        params, tokens = columns.params_of(row), columns.tokens_of(row)
        if params and tokens and (distances := _distances(runs, params, tokens)).min() < _SAME:
            yield int(distances.argmin()), row


def _divergences(
    side: Selection, other: Runs, names: tuple[str, str], columns: Columns
) -> Iterator[str]:
    """Warns where one side diverged, since such a run has no loss and so loses no pair."""
    runs, excluded = side
    places = {place for place, _ in _rows_at(other, excluded, Exclusion.DIVERGED, columns)}
    if lost := len(places - set(_matches(runs, other)[1])):
        yield (
            f"{names[0]} diverged at {lost} of the sizes and token counts at which {names[1]}"
            " finished. Those make no pair."
        )


def _runs_tried(runs: Runs, excluded: list[Excluded], columns: Columns) -> float:
    """How many settings each of the runs is the best of, on average."""
    beaten = sum(1 for _ in _rows_at(runs, excluded, Exclusion.BEATEN, columns))
    return 1 + beaten / sum(map(len, runs.rows))


def _share_a_trunk(runs: Runs) -> bool:
    def parent(row: Result) -> Hashable:
        if row.entry:
            return row.entry.report.parent and row.entry.report.parent.idx
        return row.values.get("parent")

    branches = [seeds[0] for seeds in runs.rows if parent(seeds[0]) is not None]
    return len(grouped(branches, parent)) < len(branches)
