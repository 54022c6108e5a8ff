"""The end of a log, as a terminal would have shown it.

`sweep tail` must start quickly, so this module imports nothing else from the package.
"""

import os
import re
from pathlib import Path

_ESCAPE = r"\x1b\[[0-?]*[ -/]*[@-~]"
_FIRST_READ = 1 << 16
_MOST_READ = 1 << 25
_WIDEST_LINE = 1 << 16


def strip_colour(text: str) -> str:
    """The text without colour codes and cursor movements."""
    return re.sub(_ESCAPE, "", text) if "\x1b" in text else text


def last_lines(path: Path, n: int, most: int = _MOST_READ) -> tuple[list[str], int]:
    """The last `n` lines within the file's final `most` bytes, and the offset at which they end."""
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        size, data = _FIRST_READ, b""
        while len(data) < end and size <= most and data.count(b"\n") <= n:
            start = file.seek(max(0, end - size))
            data = file.read(end - start)
            size *= 2
    if not data or n <= 0:
        return [], end
    return [as_drawn(line) for line in data.removesuffix(b"\n").rsplit(b"\n", n)[-n:]], end


def as_drawn(line: bytes) -> str:
    """The line's last state: a progress bar redraws itself after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2][-_WIDEST_LINE:].decode(errors="replace")
