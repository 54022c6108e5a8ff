"""Reading a flood of progress lines faster than it can be written, by passing over most of them."""

from collections import defaultdict

_PROGRESS_WORDS = (b"step", b"iter", b"loss", b"%|")
_FIGURES = bytes(range(ord("0"), ord("9") + 1)) + b" .,+-eE#" + "▏▎▍▌▋▊▉█".encode()
_ENDS_KEPT = 8
_ONE_IN = 64


def skimmed(chunk: bytes) -> bytes:
    """The chunk with most of each kind of progress line blanked, so that offsets stay true.

    Lines are of one kind if they differ only in their figures. So an error, an end marker, a rare
    evaluation or a NaN is of its own kind, and is kept, as are the first and last of every kind.
    """
    chunk = chunk.replace(b"\r", b"\n")
    places: dict[bytes, list[int]] = defaultdict(list)
    for place, kind in enumerate(chunk.translate(None, _FIGURES).split(b"\n")):
        places[kind].append(place)
    lines = chunk.split(b"\n")
    for alike in places.values():
        if len(alike) > _ONE_IN and any(word in lines[alike[0]] for word in _PROGRESS_WORDS):
            middle = alike[_ENDS_KEPT:-_ENDS_KEPT]
            del middle[::_ONE_IN]
            for place in middle:
                lines[place] = b"\t" * len(lines[place])  # Spaces would slow the search for words.
    return b"\n".join(lines)
