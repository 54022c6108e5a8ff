"""Which line of the sheet is which row, however the sheet has been edited."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from msgspec import Struct

from orchestrator.plan.fingerprint import Fingerprint


class Candidate(Struct, frozen=True):
    """A line: what its idx cell says, and what its values say."""

    idx: int | None
    fingerprint: Fingerprint


def identify(
    lines: Sequence[Candidate], known: Mapping[int, Sequence[Fingerprint]], next_idx: int
) -> list[int]:
    """An index for each line. `known` has the fingerprints of each row's runs, oldest first."""
    found: dict[int, int] = {}  # By position.
    taken: set[int] = set()

    def bind(position: int, idx: int) -> None:
        found[position] = idx
        taken.add(idx)

    def unbound() -> list[tuple[int, Candidate]]:
        return [(position, line) for position, line in enumerate(lines) if position not in found]

    # Both agree.
    for position, line in unbound():
        idx = line.idx
        if idx is not None and idx not in taken and line.fingerprint in known.get(idx, ()):
            bind(position, idx)
    # The values outrank an idx that is missing, doubled or left behind by a partial sort.
    free: dict[Fingerprint, deque[int]] = defaultdict(deque)
    for idx in sorted(known.keys() - taken):
        for fingerprint in known[idx]:
            free[fingerprint].append(idx)
    for position, line in unbound():
        twins = free[line.fingerprint]
        while twins and position not in found:
            if (idx := twins.popleft()) not in taken:
                bind(position, idx)
    # An edited row, or an idx that the user gave. Of a doubled idx, the least edited keeps it.
    for position, line in sorted(unbound(), key=lambda pair: _edits(pair[1], known)):
        if line.idx is not None and line.idx not in taken:
            bind(position, line.idx)
    next_idx = max(next_idx, max(taken, default=-1) + 1)
    for idx, (position, _) in enumerate(unbound(), start=next_idx):
        bind(position, idx)
    return [found[position] for position in range(len(lines))]


def _edits(line: Candidate, known: Mapping[int, Sequence[Fingerprint]]) -> int:
    earlier = known.get(line.idx, ()) if line.idx is not None else ()
    return min((len(line.fingerprint ^ fingerprint) for fingerprint in earlier), default=0)
