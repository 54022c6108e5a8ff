"""Writes results back into the user's sheet, and exports tables as new files.

Write-back merges into the sheet as it is now, and changes only the cells that differ.
"""

import io
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from orchestrator.model.errors import InputError
from orchestrator.sheet.cells import (
    Changes,
    Delayed,
    Edits,
    Sheet,
    Unreadable,
    UnsafeEdit,
    Value,
    letters,
)
from orchestrator.sheet.delimited import cell_text, quote_if_needed
from orchestrator.sheet.numerals import Notation
from orchestrator.sheet.reading import ParsedSheet, parse_sheet, read_bytes
from orchestrator.sheet.values import canonical, read_cell

Table = Sequence[Sequence[Value | None]]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MERGE_ATTEMPTS = 5


def write_back(path: Path, merge: Callable[[Sheet], Edits], backup: Path) -> Path:
    """Applies the edits that `merge` asks for, and returns the file that holds them.

    `merge` is called again whenever the sheet changed meanwhile. The file returned is `path`,
    unless that is a workbook which the edits would harm. Raises Delayed.
    """
    try:
        for _ in range(_MERGE_ATTEMPTS):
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
    parsed = parse_sheet(path, before)
    changes = _locate(merge(parsed.sheet), parsed)
    if not changes.cells:
        return path
    try:
        after = parsed.document.edited(changes)
    except UnsafeEdit:
        return _write_beside(path, parsed, changes)
    if after == before:  # The cells already hold the nearest values that the file can store.
        return path
    _check_writable(path)
    backup.parent.mkdir(parents=True, exist_ok=True)
    _write_atomically(backup, before, like=path)
    return path if _replace_if_unchanged(path, before, after) else None


def _locate(edits: Edits, parsed: ParsedSheet) -> Changes:
    """Turns names into positions, and drops the edits that the sheet already shows."""
    places = {name: places[0] for name, places in parsed.positions.items()}
    new = dict.fromkeys(name for cells in edits.values() for name in cells if name not in places)
    added = dict(enumerate(new, parsed.width))
    places |= {name: place for place, name in added.items()}
    changed: dict[int, dict[int, Value | None]] = {parsed.sheet.header_line: {**added}}
    for number, cells in edits.items():
        texts = dict(enumerate(parsed.document.grid[number]))
        changed[number] = {
            places[name]: value
            for name, value in cells.items()
            if not _already_shows(texts.get(places[name], ""), value, parsed.notation)
        }
    return Changes(
        header=parsed.sheet.header_line,
        lines=[line.number for line in parsed.sheet.lines],
        added=added,
        cells={number: cells for number, cells in changed.items() if cells},
        decimal=parsed.notation.decimal,
    )


def _already_shows(text: str, value: Value | None, notation: Notation) -> bool:
    if text == cell_text(value, notation.decimal):
        return True
    if not text or value is None:
        return False
    return canonical(read_cell(text, notation).value) == canonical(value)


def _write_beside(path: Path, parsed: ParsedSheet, changes: Changes) -> Path:
    """Writes the edited table to NAME.results.csv, for a workbook that must not be changed."""
    grid = parsed.document.grid
    width = parsed.width + len(changes.added)
    table = []
    for number in [changes.header, *changes.lines]:
        cells = dict(enumerate(grid[number])) | changes.cells.get(number, {})
        table.append([cells.get(place) for place in range(width)])
    beside = path.with_suffix(".results.csv")
    data = _table_bytes(".csv", table)
    if not beside.exists() or beside.read_bytes() != data:
        _write_atomically(beside, data, like=path)
    return beside


def _check_writable(path: Path) -> None:
    """Raises Delayed if a spreadsheet program has the file open, or it is read-only."""
    for name in {path, path.resolve()}:
        for lock in (f"~${name.name}", f".~lock.{name.name}#"):
            if name.with_name(lock).exists():
                program = "Excel" if lock.startswith("~") else "LibreOffice"
                raise Delayed(f"{path} is open in {program}. If it is not, delete {lock}.")
    # A rename ignores the file's own permissions, and os.access always lets root write.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise Delayed(f"{path} is read-only.")


def _replace_if_unchanged(path: Path, before: bytes, after: bytes) -> bool:
    """Replaces the content of `path`, unless it is no longer `before`."""
    target = path.resolve()
    if not _survives_a_rename(target):
        return _overwrite_if_unchanged(target, before, after)
    with _staged(target, after, like=target) as staged:
        _check_writable(path)
        if target.read_bytes() != before:
            return False
        staged.replace(target)
    return True


def _write_atomically(path: Path, data: bytes, *, like: Path) -> None:
    """Writes a file that is no more widely readable than `like`."""
    with _staged(path, data, like) as staged:
        staged.replace(path)


def _survives_a_rename(path: Path) -> bool:
    """Whether a new file could take this one's place with its links, owner and group."""
    status = path.stat()
    return status.st_nlink == 1 and _can_keep_owner(status) and os.access(path.parent, os.W_OK)


def _can_keep_owner(status: os.stat_result) -> bool:
    groups = {os.getegid(), *os.getgroups()}
    return os.geteuid() == 0 or (status.st_uid == os.geteuid() and status.st_gid in groups)


@contextmanager
def _staged(path: Path, data: bytes, like: Path) -> Iterator[Path]:
    staged = path.with_name(f".sweep-{os.urandom(6).hex()}.tmp")
    try:
        with staged.open("xb") as file:
            if _can_keep_owner(status := like.stat()):
                os.chown(staged, status.st_uid, status.st_gid)
            shutil.copystat(like, staged)  # This copies the mtime too, so it precedes the write.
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
            # The new tail is written first, so a full disk fails before any old byte changes.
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


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Value | None]]) -> None:
    """Writes a .csv, .tsv or .xlsx file. None and NaN are empty cells; no text is a formula."""
    suffix = path.suffix.lower()
    if suffix not in {*_SEPARATORS, ".xlsx"}:
        raise InputError(f"{path}: a table is written as .csv, .tsv or .xlsx. Use one of these.")
    table = [[None if _is_nan(value) else value for value in row] for row in rows]
    try:
        path.write_bytes(_table_bytes(suffix, [header, *table]))
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None


def _table_bytes(suffix: str, table: Table) -> bytes:
    if suffix == ".xlsx":
        return _workbook_bytes(table)
    separator = _SEPARATORS[suffix]
    rows = ([quote_if_needed(cell_text(value), separator) for value in row] for row in table)
    text = "".join(separator.join(row) + "\n" for row in rows)
    # Excel needs the byte-order mark to see UTF-8. Other tools are happier without it.
    return text.encode("ascii" if text.isascii() else "utf_8_sig", errors="replace")


def _workbook_bytes(table: Table) -> bytes:
    from openpyxl import Workbook

    from orchestrator.sheet.xlsx.cells import storable

    workbook = Workbook()
    tab = workbook.worksheets[0]
    tab.title, tab.freeze_panes = "runs", "A2"
    for number, row in enumerate(table, 1):
        for column, value in enumerate(row, 1):
            cell = tab.cell(number, column, None if value is None else storable(value))
            if isinstance(cell.value, str):
                cell.data_type = "s"  # openpyxl takes a leading = for a formula.
    for column, name in enumerate(table[0]):
        tab.column_dimensions[letters(column)].width = max(10, len(str(name)) + 2)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _is_nan(value: Value | None) -> bool:
    return isinstance(value, float) and math.isnan(value)
