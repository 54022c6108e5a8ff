"""Reading a flood of progress lines faster than it can be written, by passing over most of them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

_PROGRESS_WORDS = (b"step", b"iter", b"loss", b"%|")
_FIGURES = bytes(range(ord("0"), ord("9") + 1)) + b" .,+-eE#" + "▏▎▍▌▋▊▉█".encode()
_ENDS_KEPT = 8
_ONE_IN = 64


def skimmed(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    """The lines that are worth reading, each after how many bytes were passed over.

    Lines are of one kind if they differ only in their figures. So an error, an end marker, a rare
    evaluation or a NaN is of its own kind, and is kept, as are the first and last of every kind.
    """
    chunk = chunk.replace(b"\r", b"\n")
    places: dict[bytes, list[int]] = defaultdict(list)
    for place, kind in enumerate(chunk.translate(None, _FIGURES).split(b"\n")):
        places[kind].append(place)
    lines = chunk.split(b"\n")
    passed_over = set()
    for alike in places.values():
        first = lines[alike[0]]
        if len(alike) > _ONE_IN and (not first.strip() or any(w in first for w in _PROGRESS_WORDS)):
            middle = alike[_ENDS_KEPT:-_ENDS_KEPT]
            del middle[::_ONE_IN]
            passed_over.update(middle)
    lengths = [0, *accumulate(map(len, lines))]  # Without the line ends.
    kept = sorted(set(range(len(lines))) - passed_over) if passed_over else []
    start = end = skipped = 0
    for place in kept:
        if (here := lengths[place] + place) > end:
            yield skipped, chunk[start:end]
            start, skipped = here, here - end
        end = lengths[place + 1] + place + 1
    yield skipped, chunk[start:]
