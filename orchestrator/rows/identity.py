"""Which line of the sheet is which row, however the sheet has been edited."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice

from msgspec import Struct

from orchestrator.model.state import Inputs
from orchestrator.rows.fingerprint import Fingerprint

LINES_COMPARED = 30


class Marks(Struct, frozen=True):
    """What a line or a run can be recognised by."""

    fingerprint: Fingerprint
    inputs: Inputs  # With resources and tuning, which tell apart rows of one fingerprint.


class Candidate(Struct, frozen=True):
    """A line: what its idx cell says, and what its values say."""

    idx: int | None
    marks: Marks


def identify(
    lines: Sequence[Candidate], known: Mapping[int, Sequence[Marks]], next_idx: int
) -> list[int]:
    """An index for each line. `known` has the marks of each row's runs."""
    matching = _Matching(lines, known)
    matching.where_both_agree()
    # The values outrank an idx that is missing, doubled or left behind by a partial sort.
    matching.by_values(lambda marks: frozenset(marks.inputs.items()))
    matching.by_values(lambda marks: marks.fingerprint)
    matching.by_idx()
    # Without an idx, an edit looks like a row removed and one added, which would start unasked.
    if all(line.idx is None for line in lines):
        matching.by_likeness()
    matching.as_new(next_idx)
    return [matching.found[position] for position in range(len(lines))]


class _Matching:
    """Each step binds some of the lines that are left, in order, to indexes that are left."""

    def __init__(self, lines: Sequence[Candidate], known: Mapping[int, Sequence[Marks]]) -> None:
        self.found: dict[int, int] = {}  # By position.
        self._left, self._known = dict(enumerate(lines)), known
        self._taken: set[int] = set()

    def where_both_agree(self) -> None:
        for position, line in list(self._left.items()):
            if any(marks.fingerprint == line.marks.fingerprint for marks in self._of(line.idx)):
                self._bind(position, line.idx)

    def by_values(self, key: Callable[[Marks], Hashable]) -> None:
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for idx in sorted(self._known.keys() - self._taken):
            for marks in self._known[idx]:
                free[key(marks)].append(idx)
        for position, line in list(self._left.items()) if free else ():
            twins = free[key(line.marks)]
            while twins and position in self._left:
                self._bind(position, twins.popleft())

    def by_idx(self) -> None:
        """An edited row, or an idx that the user gave. Of a doubled idx, the least edited wins."""
        edits = {place: self._edits(line, line.idx) for place, line in self._left.items()}
        for position in sorted(edits, key=edits.__getitem__):
            self._bind(position, self._left[position].idx)

    def by_likeness(self) -> None:
        """Each row that has lost its line takes the least edited of the next few that are left."""
        for idx in sorted(self._known.keys() - self._taken):
            next_few = islice(self._left.items(), LINES_COMPARED)
            if edits := {place: self._edits(line, idx) for place, line in next_few}:
                self._bind(min(edits, key=edits.__getitem__), idx)

    def as_new(self, next_idx: int) -> None:
        first = max(next_idx, max(self._taken, default=-1) + 1)
        for idx, position in enumerate(list(self._left), start=first):
            self._bind(position, idx)

    def _bind(self, position: int, idx: int | None) -> None:
        if idx is not None and idx not in self._taken:
            self.found[position] = idx
            self._taken.add(idx)
            del self._left[position]

    def _of(self, idx: int | None) -> Sequence[Marks]:
        return () if idx is None else self._known.get(idx, ())

    def _edits(self, line: Candidate, idx: int | None) -> int:
        ours = line.marks.fingerprint
        return min((len(ours ^ marks.fingerprint) for marks in self._of(idx)), default=0)
