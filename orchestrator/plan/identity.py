"""Which line of the sheet is which row, however the sheet has been edited."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice

from msgspec import Struct

from orchestrator.model.state import Inputs
from orchestrator.plan.fingerprint import Fingerprint

LINES_COMPARED = 30  # Bounds the search for a similar line, which would otherwise be quadratic.


class MatchKey(Struct, frozen=True):
    """The values by which a line of the sheet is matched to a stored run."""

    fingerprint: Fingerprint
    inputs: Inputs  # With resources, tuning and spellings, which rows of one fingerprint differ in.


class Candidate(Struct, frozen=True):
    """A line of the sheet that needs an index. `idx` is the number in its idx cell, if any."""

    idx: int | None
    key: MatchKey


def identify(
    lines: Sequence[Candidate], known: Mapping[int, Sequence[MatchKey]], next_idx: int
) -> list[int]:
    """An index for each line. `known` has a key for each run of each stored row."""
    matching = _Matching(lines, known)
    matching.by_idx_and(lambda key: key)
    matching.by_idx_and(lambda key: key.fingerprint)
    # The values outrank an idx that is missing, doubled or left behind by a partial sort.
    matching.by_values(lambda key: frozenset(key.inputs.items()))
    matching.by_values(lambda key: key.fingerprint)
    matching.by_idx()
    # Without an idx, an edit looks like a row removed and one added, which would start unasked.
    if all(line.idx is None for line in lines):
        matching.by_similarity()
    matching.as_new(next_idx)
    return [matching.found[position] for position in range(len(lines))]


class _Matching:
    """Each method gives free indexes to some of the unmatched lines, in the sheet's order."""

    def __init__(self, lines: Sequence[Candidate], known: Mapping[int, Sequence[MatchKey]]) -> None:
        self.found: dict[int, int] = {}  # From a line's position to its index.
        self._unmatched, self._known = dict(enumerate(lines)), known
        self._taken: set[int] = set()

    def by_idx_and(self, part: Callable[[MatchKey], object]) -> None:
        for position, line in list(self._unmatched.items()):
            if any(part(key) == part(line.key) for key in self._keys_of(line.idx)):
                self._bind(position, line.idx)

    def by_values(self, part: Callable[[MatchKey], Hashable]) -> None:
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for idx in sorted(self._known.keys() - self._taken):
            for key in self._known[idx]:
                free[part(key)].append(idx)
        for position, line in list(self._unmatched.items()) if free else ():
            twins = free[part(line.key)]
            while twins and position in self._unmatched:
                self._bind(position, twins.popleft())

    def by_idx(self) -> None:
        """Trust the idx cell. If two lines have the same idx, the less edited one keeps it."""
        edits = {place: self._edits(line, line.idx) for place, line in self._unmatched.items()}
        for position in sorted(edits, key=edits.__getitem__):
            self._bind(position, self._unmatched[position].idx)

    def by_similarity(self) -> None:
        """Give each stored row that has no line the most similar of the first unmatched lines."""
        for idx in sorted(self._known.keys() - self._taken):
            next_few = islice(self._unmatched.items(), LINES_COMPARED)
            if edits := {place: self._edits(line, idx) for place, line in next_few}:
                self._bind(min(edits, key=edits.__getitem__), idx)

    def as_new(self, next_idx: int) -> None:
        first = max(next_idx, max(self._taken, default=-1) + 1)
        for idx, position in enumerate(list(self._unmatched), start=first):
            self._bind(position, idx)

    def _bind(self, position: int, idx: int | None) -> None:
        if idx is not None and idx not in self._taken:
            self.found[position] = idx
            self._taken.add(idx)
            del self._unmatched[position]

    def _keys_of(self, idx: int | None) -> Sequence[MatchKey]:
        return () if idx is None else self._known.get(idx, ())

    def _edits(self, line: Candidate, idx: int | None) -> int:
        ours = line.key.fingerprint
        return min((len(ours ^ key.fingerprint) for key in self._keys_of(idx)), default=0)
