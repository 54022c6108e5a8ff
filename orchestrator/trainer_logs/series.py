"""A run's other metrics at every step, such as its rate and its gradient norm.

Fifty metrics at a million steps would take 400 MB, so they wait in a temporary file.
"""

import marshal
import math
import os
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby, zip_longest
from operator import itemgetter
from typing import Any

from msgspec import Struct

from orchestrator.trainer_logs.names import LONGEST_NAME
from orchestrator.trainer_logs.reports import STANDARD, Figures

MOST_SERIES = 900  # A trainer that puts a number into its keys has new names without end.
_BATCH = 1 << 16  # Values that are held before they are written.
_IN_MEMORY = 1 << 22  # Bytes. A smaller spool needs no file.
_NO_SERIES = STANDARD | {"params"}

_Record = tuple[Any, ...]  # A step, the record's place in the order of arrival, and its values.


class Spool:
    """A temporary file that many series share. It goes when the last of them does."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.arrivals = count()

    def new_series(self) -> "Series":
        return Series(self)

    def put(self, data: bytes) -> range:
        start = self._file.seek(0, os.SEEK_END)
        return range(start, start + self._file.write(data))

    def get(self, place: range) -> bytes:
        self._file.seek(place.start)
        return self._file.read(len(place))


class _Block(Struct):
    """Records with the same names, which lie in the spool."""

    names: tuple[str, ...]
    first_step: int
    place: range
    outdated: dict[str, int]  # For some of its names, the step up to which a better source counts.


class Series:
    """Takes figures in any order of steps. Of two for one name and step, the later counts."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._blocks: list[_Block] = []
        self._held: dict[tuple[str, ...], list[_Record]] = {}
        self._values_held = 0
        self._last_steps: dict[str, int] = {}

    @property
    def names(self) -> list[str]:
        self.flush()
        return list(self._last_steps)

    def add(self, step: int, figures: Figures) -> None:
        """The step, the target and the losses among the figures are left out."""
        if not figures.keys() <= _NO_SERIES:
            kept = {name: value for name, value in figures.items() if name not in _NO_SERIES}
            self._hold(tuple(kept), [(step, next(self._spool.arrivals), *kept.values())])

    def extend(self, steps: Sequence[int], columns: Mapping[str, Sequence[float]]) -> None:
        if kept := {name: values for name, values in columns.items() if name not in _NO_SERIES}:
            records = zip(steps, self._spool.arrivals, *kept.values(), strict=False)
            self._hold(tuple(kept), list(records))

    def take(self, other: "Series") -> None:
        """Adds the values of another series of the same spool."""
        for name in other.names:
            self._note(name, other._last_steps[name])
        self._blocks += other._blocks

    def correct(self, better: "Series") -> None:
        """Each of the other's metrics replaces its own, up to the last step that the other has."""
        self.flush()
        better.flush()
        for block in self._blocks:
            for name in better._last_steps.keys() & block.names:
                block.outdated[name] = max(better._last_steps[name], block.outdated.get(name, 0))
        self.take(better)

    def flush(self) -> None:
        for names, records in self._held.items():
            records.sort()
            if [name for name in names if self._note(name, records[-1][0])]:
                place = self._spool.put(marshal.dumps(records))
                self._blocks.append(_Block(names, records[0][0], place, {}))
        self._held, self._values_held = {}, 0

    def __iter__(self) -> Iterator[tuple[int, Figures]]:
        """In the order of steps. A block is read only when its first step is reached."""
        self.flush()
        blocks = sorted(self._blocks, key=lambda block: block.first_step)
        waiting: list[tuple[int, int, Figures]] = []
        for block, following in zip_longest(blocks, blocks[1:]):
            waiting += self._read(block)
            if following and following.first_step == block.first_step:
                continue
            waiting.sort(key=itemgetter(0, 1))
            until = following.first_step if following else math.inf
            due = bisect_left(waiting, until, key=itemgetter(0))
            for step, records in groupby(waiting[:due], itemgetter(0)):
                figures: Figures = {}
                for _, _, later in records:
                    figures |= later
                yield step, figures
            del waiting[:due]

    def _read(self, block: _Block) -> Iterator[tuple[int, int, Figures]]:
        for step, arrival, *values in marshal.loads(self._spool.get(block.place)):
            figures = dict(zip(block.names, values, strict=True))
            for name, until in block.outdated.items():
                if step <= until:
                    del figures[name]
            if figures:
                yield step, arrival, figures

    def _hold(self, names: tuple[str, ...], records: list[_Record]) -> None:
        self._held.setdefault(names, []).extend(records)
        self._values_held += (2 + len(names)) * len(records)
        if self._values_held > _BATCH:
            self.flush()

    def _note(self, name: str, step: int) -> bool:
        """Whether there is room for the name."""
        known = self._last_steps
        if name in known or (len(known) < MOST_SERIES and len(name) <= LONGEST_NAME):
            known[name] = max(step, known.get(name, 0))
        return name in known
