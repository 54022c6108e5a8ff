"""`history.jsonl`: the events that no attempt records, appended under the sweep's lock.

A line holds all the rows to which one thing happened at once, as by a submit of 1,000 rows.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import BufferedReader

import msgspec

from orchestrator.model.event import Event
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths
from orchestrator.store.readers import readers_of

_FIRST_READ = 1 << 16


class _Line(msgspec.Struct, omit_defaults=True, gc=False):
    time: float
    event: str
    rows: list[int | None]
    stage: str | None = None
    by: str | None = None
    detail: str = ""


def append_events(paths: Paths, events: Sequence[Event]) -> None:
    """Call it right after a write of the state, whose owner and readers the journal takes."""
    lines: dict[tuple[str, str | None, str | None, str], _Line] = {}
    for each in events:
        if (key := (each.event, each.stage, each.by, each.detail)) not in lines:
            lines[key] = _Line(each.time, each.event, [], each.stage, each.by, each.detail)
        lines[key].rows.append(each.idx)
    added = msgspec.json.Encoder().encode_lines(list(lines.values()))
    earlier = b""
    with suppress(FileNotFoundError):
        if _access(paths.history.lstat()) == _access(paths.state.stat()):
            with paths.history.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                file.write(_line_end_after(file.read()) + added)
            return
        with _open(paths) as old:
            earlier = old.read()
    content = earlier + _line_end_after(earlier) + added
    replace_file(paths.history, content, readers_of(paths.state), durable=False)


def read_events(paths: Paths, last: int | None = None) -> list[Event]:
    """In the order of writing. With `last`, only an end of the file that has at least that many."""
    with suppress(FileNotFoundError), _open(paths) as file:
        end = file.seek(0, os.SEEK_END)
        size = end if last is None else _FIRST_READ
        while True:
            file.seek(max(0, end - size))
            events = list(_events_in(file))
            if size >= end or len(events) >= (last or 0):
                return events
            size *= 4
    return []


def _events_in(lines: Iterable[bytes]) -> Iterable[Event]:
    decode = msgspec.json.Decoder(_Line).decode
    for text in lines:
        try:
            line = decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError):  # A crash or a full disk tore this line.
            continue
        for idx in line.rows:
            yield Event(line.time, idx, line.stage, line.event, line.by, line.detail)


def _open(paths: Paths) -> BufferedReader:
    """In a shared folder, a link in the journal's place must not get another file copied."""
    return os.fdopen(os.open(paths.history, os.O_RDONLY | os.O_NOFOLLOW), "rb")


def _access(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_uid, status.st_gid, status.st_mode


def _line_end_after(text: bytes) -> bytes:
    """A torn last line is ended, so that it does not spoil the next one."""
    return b"" if text[-1:] in (b"", b"\n") else b"\n"
