"""Tells the files that a retried stage wrote from those that its failed attempts left behind.

A file server's clock may differ from a node's, so a file's time is never compared with the time of
day. Each attempt notes the sizes and times of the files that it leaves, and a file that still has
those was not written again.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def note_files(note: Path, folder: Path, files: Sequence[Path]) -> None:
    with suppress(OSError):
        note.write_text(json.dumps([_stamp(folder, path) for path in files]))


def written_since_retry(
    files: Sequence[Path], folder: Path, note: Path, scripts: Sequence[Path]
) -> list[Path]:
    """`note` is that of the last attempt before the retry, and `scripts` are of those after it."""
    try:
        left = set(json.loads(note.read_bytes()))
    except (OSError, ValueError):
        # That attempt was killed before it could write a note. Each script was written as its
        # attempt began, and got its time from the file server.
        began = min((path.stat().st_mtime for path in scripts if path.exists()), default=0)
        return [path for path in files if path.stat().st_mtime >= began]
    return [path for path in files if _stamp(folder, path) not in left]


def _stamp(folder: Path, path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {path.relative_to(folder)}"
