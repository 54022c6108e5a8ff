"""Write-back: merge into the sheet as it is now, and change only the cells that differ."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.sheet.cells import Changes, Delayed, Edits, Fragile, Sheet, Unreadable, Value
from orchestrator.sheet.delimited import spell
from orchestrator.sheet.export import table_bytes
from orchestrator.sheet.numerals import Notation
from orchestrator.sheet.reading import Reading, interpret, read_bytes
from orchestrator.sheet.values import canonical, read_cell

_MERGES = 5


def write_back(path: Path, merge: Callable[[Sheet], Edits], backup: Path) -> Path:
    """Applies the edits that `merge` asks for, and returns the file that holds them.

    `merge` is called again whenever the sheet changed meanwhile. The file returned is `path`,
    unless that is a workbook which the edits would harm. Raises Delayed.
    """
    try:
        for _ in range(_MERGES):
            if written := _merge_once(path, merge, backup):
                return written
    except Unreadable as error:
        raise Delayed(f"{path} may be half-saved: {error}") from None
    except OSError as error:
        if not path.exists():
            raise Delayed(f"{path} is missing.") from None
        raise Delayed(f"{path} cannot be written: {error.strerror}.") from None
    raise Delayed(f"{path} keeps changing while results are merged into it.")


def _merge_once(path: Path, merge: Callable[[Sheet], Edits], backup: Path) -> Path | None:
    before = read_bytes(path)
    reading = interpret(path, before)
    changes = _locate(merge(reading.sheet), reading)
    if not changes.cells:
        return path
    try:
        after = reading.document.edited(changes)
    except Fragile:
        return _write_beside(path, reading, changes)
    if after == before:  # The file cannot hold the value exactly, and holds the nearest.
        return path
    check_writable(path)
    backup.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(backup, before, like=path)
    return path if replace_if_unchanged(path, before, after) else None


def _locate(edits: Edits, reading: Reading) -> Changes:
    """Turns names into positions, and drops the edits that the sheet already shows."""
    places = {name: places[0] for name, places in reading.positions.items()}
    new = dict.fromkeys(name for cells in edits.values() for name in cells if name not in places)
    added = dict(enumerate(new, reading.width))
    places |= {name: place for place, name in added.items()}
    changed: dict[int, dict[int, Value | None]] = {reading.header: {**added}}
    for number, cells in edits.items():
        texts = dict(enumerate(reading.document.grid[number]))
        changed[number] = {
            places[name]: value
            for name, value in cells.items()
            if not _shows(texts.get(places[name], ""), value, reading.notation)
        }
    return Changes(
        header=reading.header,
        lines=[line.number for line in reading.sheet.lines],
        added=added,
        cells={number: cells for number, cells in changed.items() if cells},
        decimal=reading.notation.decimal,
    )


def _shows(text: str, value: Value | None, notation: Notation) -> bool:
    if text == spell(value, notation.decimal):
        return True
    if not text or value is None:
        return False
    return canonical(read_cell(text, notation).value) == canonical(value)


def _write_beside(path: Path, reading: Reading, changes: Changes) -> Path:
    grid = reading.document.grid
    width = reading.width + len(changes.added)
    table = []
    for number in [changes.header, *changes.lines]:
        cells = dict(enumerate(grid[number])) | changes.cells.get(number, {})
        table.append([cells.get(place) for place in range(width)])
    beside = path.with_suffix(".results.csv")
    data = table_bytes(".csv", table)
    if not beside.exists() or beside.read_bytes() != data:
        write_atomically(beside, data, like=path)
    return beside


def check_writable(path: Path) -> None:
    """Raises Delayed if a spreadsheet program has the file open, or it is read-only."""
    for name in {path, path.resolve()}:
        for lock in (f"~${name.name}", f".~lock.{name.name}#"):
            if name.with_name(lock).exists():
                program = "Excel" if lock.startswith("~") else "LibreOffice"
                raise Delayed(f"{path} is open in {program}. If it is not, delete {lock}.")
    # A rename would get past the file's own permissions, and root gets past os.access.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise Delayed(f"{path} is read-only.")


def replace_if_unchanged(path: Path, before: bytes, after: bytes) -> bool:
    """Replaces the content of `path`, unless it is no longer `before`."""
    target = path.resolve()
    if not _survives_a_rename(target):
        return _overwrite_if_unchanged(target, before, after)
    with _staged(target, after, like=target) as staged:
        check_writable(path)
        if target.read_bytes() != before:
            return False
        staged.replace(target)
    return True


def write_atomically(path: Path, data: bytes, *, like: Path) -> None:
    """Writes a file that is no more widely readable than `like`."""
    with _staged(path, data, like) as staged:
        staged.replace(path)


def _survives_a_rename(path: Path) -> bool:
    """Whether a new file could take this one's place with its links, owner and group."""
    status = path.stat()
    return status.st_nlink == 1 and _can_give_away(status) and os.access(path.parent, os.W_OK)


def _can_give_away(status: os.stat_result) -> bool:
    groups = {os.getegid(), *os.getgroups()}
    return os.geteuid() == 0 or (status.st_uid == os.geteuid() and status.st_gid in groups)


@contextmanager
def _staged(path: Path, data: bytes, like: Path) -> Iterator[Path]:
    staged = path.with_name(f".sweep-{os.urandom(6).hex()}.tmp")
    try:
        with staged.open("xb") as file:
            if _can_give_away(status := like.stat()):
                os.chown(staged, status.st_uid, status.st_gid)
            shutil.copystat(like, staged)  # Before the write, which must move the file's time.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _overwrite_if_unchanged(path: Path, before: bytes, after: bytes) -> bool:
    with path.open("r+b") as file:
        if file.read() != before:
            return False
        try:
            # Growing first means that a full disk shows before any old byte is touched.
            _write_at(file.fileno(), after[len(before) :], len(before))
        except OSError:
            file.truncate(len(before))
            raise
        _write_at(file.fileno(), after[: len(before)], 0)
        file.truncate(len(after))
    return True


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)
    os.fsync(descriptor)
