"""Splits a stream of bytes into lines, and decodes only those that can matter."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate

from msgspec import Struct

from orchestrator.trainer_logs.tail import strip_colour

LONGEST_LINE = 1 << 16
BAR = "%|"  # Every tqdm bar with a total holds this.

# srun --label, torchrun --tee and torch's excepthook, mpirun --tag-output. They nest.
_RANK = r"(?: *\d+: |\[[A-Za-z_]*\d+\]: ?|\[\d+,\d+\] ?<std(?:out|err)>: ?)+"

# If a block lacks one of these words, no trigger that holds the word needs to be searched for.
# A single character is searched for many times faster than a word.
_SHARED_WORDS = b"| = ( _ / : C E T loss step iter param rain rror".split()
_SMALL_BLOCK = 1 << 12  # Bytes. Below this, sorting out the triggers costs more than it spares.

_PROGRESS_WORDS = (b"step", b"iter", b"loss", b"%|")
_NUMBER_BYTES = bytes(range(ord("0"), ord("9") + 1)) + b" .,+-eE#" + "▏▎▍▌▋▊▉█".encode()
_ENDS_KEPT = 8
_KEEP_ONE_IN = 64

# Compiling every pattern up front would delay each job's start; most are never needed.
regex: Callable[[str], re.Pattern[str]] = cache(re.compile)


class Line(Struct, frozen=True, gc=False):
    """One line, or one drawing of a progress bar."""

    text: str  # Without rank prefixes or colour.
    rank: str = ""  # The prefixes, which tell interleaved writers apart.
    offset: int = 0
    moves_up: bool = False  # The cursor went back up, as after a bar drawn below another.


def clean(raw: str, offset: int = 0) -> Line:
    """Separates what a process wrote from the rank prefixes and colour codes around it."""
    text = strip_colour(raw)
    prefix = regex(_RANK).match(text)
    rank = prefix[0] if prefix else ""
    return Line(text[len(rank) :].rstrip(), rank.strip(), offset, "\x1b[A" in raw)


class LineScanner:
    """Yields the lines that hold a trigger, and all others while `wants_all()` is true.

    A trigger is a literal text. The empty trigger selects every line.
    """

    def __init__(self, triggers: Iterable[str], wants_all: Callable[[], bool]) -> None:
        self._triggers = [trigger.encode() for trigger in shortest(triggers)]
        self._added: list[bytes] = []  # Triggers not yet searched for in the current block.
        self._wants_all = wants_all
        self._pending = b""
        self._offset = 0  # Of the first pending byte.
        self._in_long_line = False  # Its beginning has been read, and the rest is passed over.

    def feed(self, chunk: bytes) -> Iterator[Line]:
        data = self._pending + chunk.replace(b"\r", b"\n")
        if self._in_long_line:
            rest, line_end, data = data.partition(b"\n")
            self._offset += len(rest) + len(line_end)
            self._in_long_line = not line_end
        end = data.rfind(b"\n") + 1
        if len(data) - end > LONGEST_LINE:
            end, self._in_long_line = len(data), True
        offset = self._offset
        self._pending, self._offset = data[end:], offset + end
        return self._scan(data[:end], offset) if end else iter(())

    def watch_for(self, triggers: Iterable[str]) -> None:
        """Adds triggers, which apply from the next line on."""
        encoded = (trigger.encode() for trigger in shortest(triggers))
        new = [one for one in encoded if not any(known in one for known in self._triggers)]
        self._triggers += new
        self._added += new

    def skip(self, length: int) -> None:
        """Advances the offset past whole lines that will not be fed."""
        self._offset += length

    def _scan(self, block: bytes, offset: int) -> Iterator[Line]:
        start = 0
        marks = sorted({len(block), *_triggered_lines(block, self._triggers)}, reverse=True)
        while marks:
            mark = marks.pop()
            while start <= mark and start < len(block):
                if start < mark and not self._wants_all():
                    start = mark
                    continue
                end = block.find(b"\n", start) + 1 or len(block)
                raw = block[start : min(end, start + LONGEST_LINE)]
                yield clean(raw.decode(errors="replace"), offset + start)
                start = end
                if self._added:
                    marks = sorted({mark, *marks, *_triggered_lines(block, self._added)})[::-1]
                    self._added = []
                    break


def _triggered_lines(block: bytes, triggers: list[bytes]) -> Iterator[int]:
    """Where the lines that hold a trigger start."""
    if len(block) > _SMALL_BLOCK:
        for word in _SHARED_WORDS:
            if word not in block:
                triggers = [trigger for trigger in triggers if word not in trigger]
    for trigger in triggers:
        end = 0
        while end >= 0 and (hit := block.find(trigger, end)) >= 0:
            yield block.rfind(b"\n", 0, hit) + 1
            end = block.find(b"\n", hit) + 1 or -1


def shortest(triggers: Iterable[str]) -> list[str]:
    """Drops each trigger that contains another: it would cost a search and find nothing new."""
    unique = set(triggers)
    return sorted(one for one in unique if not any(other in one for other in unique - {one}))


def sample_lines(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    """Thins out a flood of progress lines. Yields (bytes skipped, lines to read) in order.

    Lines are of one kind if they differ only in their numbers. An error, an end marker, a rare
    evaluation or a NaN is thus a kind of its own, and is kept. So are each kind's first and last.
    """
    chunk = chunk.replace(b"\r", b"\n")
    places: dict[bytes, list[int]] = defaultdict(list)
    for place, kind in enumerate(chunk.translate(None, _NUMBER_BYTES).split(b"\n")):
        places[kind].append(place)
    lines = chunk.split(b"\n")
    dropped = set()
    for alike in places.values():
        if len(alike) > _KEEP_ONE_IN and _is_progress_or_blank(lines[alike[0]]):
            middle = alike[_ENDS_KEPT:-_ENDS_KEPT]
            del middle[::_KEEP_ONE_IN]
            dropped.update(middle)
    lengths = [0, *accumulate(map(len, lines))]  # Without the line ends.
    kept = sorted(set(range(len(lines))) - dropped) if dropped else []
    start = end = skipped = 0
    for place in kept:
        if (here := lengths[place] + place) > end:
            yield skipped, chunk[start:end]
            start, skipped = here, here - end
        end = lengths[place + 1] + place + 1
    yield skipped, chunk[start:]


def _is_progress_or_blank(line: bytes) -> bool:
    return not line.strip() or any(word in line for word in _PROGRESS_WORDS)
