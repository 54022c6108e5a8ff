"""Writes results back into the user's sheet, and exports tables as new files.

Write-back merges into the sheet as it is now, and changes only the cells that differ.
"""

import codecs
import io
import marshal
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

from orchestrator.model.errors import InputError
from orchestrator.sheet.cells import (
    Additions,
    Changes,
    Copy,
    Delayed,
    Edits,
    Sheet,
    Unreadable,
    UnsafeEdit,
    Value,
    check_file_size,
    check_size,
    letters,
)
from orchestrator.sheet.delimited import cell_text, quote_if_needed
from orchestrator.sheet.reading import ParsedSheet, parse_sheet, read_bytes
from orchestrator.sheet.values import Notation, canonical, read_cell

Table = Iterable[Sequence[Value | None]]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MERGE_ATTEMPTS = 5
_WORKBOOK_ROWS = 2**20 - 1  # Excel's limit, less the header.
_SPOOLED_IN_MEMORY = 1 << 23  # Bytes. A larger export waits in a temporary file.


def write_back(
    path: Path,
    merge: Callable[[Sheet], Edits],
    backup: Path,
    tab: str | None = None,
    encoding: str | None = None,
    *,
    inputs: Collection[str] = (),
) -> Path:
    """Applies the edits that `merge` asks for, and returns the file that holds them.

    `merge` is called again whenever the sheet changed meanwhile. The file returned is `path`,
    unless the edits would harm that sheet. They would if they made it too large to read, or changed
    what a formula gives in one of `inputs`, the columns that scripts read. `merge` may add to
    `inputs`. Raises Delayed.
    """
    return _until_written(path, lambda: _merge_once(path, merge, inputs, backup, tab, encoding))


def append_lines(
    path: Path,
    choose: Callable[[Sheet], list[Copy]],
    backup: Path,
    tab: str | None = None,
    encoding: str | None = None,
) -> None:
    """Adds lines below the runs. `choose` is called again whenever the sheet changed meanwhile."""
    _until_written(path, lambda: _append_once(path, choose, backup, tab, encoding))


def replace_sheet(path: Path, before: bytes, after: bytes, backup: Path) -> None:
    """Writes `after` into the file, if it still holds `before`. Raises Delayed."""
    if after != before:
        _until_written(path, lambda: _save(path, before, after, backup))


def results_beside(path: Path) -> Path:
    """Where the results go if the workbook must not be changed."""
    return path.with_suffix(".results.csv")


def _until_written(path: Path, write_once: Callable[[], Path | None]) -> Path:
    try:
        for _ in range(_MERGE_ATTEMPTS):
            if written := write_once():
                return written
    except Unreadable as error:
        raise Delayed(f"{path} may be half-saved: {error}") from None
    except OSError as error:
        if not path.exists():
            raise Delayed(f"{path} is missing.") from None
        raise Delayed(f"{path} cannot be written: {error.strerror}.") from None
    raise Delayed(f"{path} keeps changing while results are merged into it.")


def _merge_once(
    path: Path,
    merge: Callable[[Sheet], Edits],
    inputs: Collection[str],
    backup: Path,
    tab: str | None,
    encoding: str | None,
) -> Path | None:
    before = read_bytes(path)
    parsed = parse_sheet(path, before, tab, encoding)
    changes = _locate(merge(parsed.sheet), parsed, inputs)
    if not changes.cells:
        return path
    try:
        after = parsed.document.edited(changes)
        if changes.added:
            check_size(len(changes.lines), max(changes.added) + 1)
        check_file_size(len(after))
    except (UnsafeEdit, Unreadable):
        return _write_beside(path, parsed, changes)
    if after == before:  # The cells already hold the nearest values that the file can store.
        return path
    return _save(path, before, after, backup)


def _append_once(
    path: Path,
    choose: Callable[[Sheet], list[Copy]],
    backup: Path,
    tab: str | None,
    encoding: str | None,
) -> Path | None:
    before = read_bytes(path)
    parsed = parse_sheet(path, before, tab, encoding)
    sheet = parsed.sheet
    copies = [
        (
            copy.line,
            {place: v for name, v in copy.cells.items() for place in parsed.positions[name]},
        )
        for copy in choose(sheet)
    ]
    if not copies:
        return path
    additions = Additions(
        sheet.header_line, sheet.lines[-1].number, copies, parsed.notation.decimal
    )
    try:
        after = parsed.document.extended(additions)
        check_file_size(len(after))
        lines_after = parse_sheet(path, after, tab, encoding).sheet.lines
        if len(lines_after) != len(sheet.lines) + len(copies):
            raise UnsafeEdit("new lines would change which lines are read as runs")
    except UnsafeEdit as error:
        raise InputError(f"{path}: no row was added, since {error}. Add them by hand.") from None
    except Unreadable as error:
        raise InputError(f"{path}: no row was added, since with them {error}") from None
    return _save(path, before, after, backup)


def _save(path: Path, before: bytes, after: bytes, backup: Path) -> Path | None:
    _check_writable(path)
    backup.parent.mkdir(parents=True, exist_ok=True)
    _write_atomically(backup, before, like=path)
    return path if _replace_if_unchanged(path, before, after) else None


def _locate(edits: Edits, parsed: ParsedSheet, inputs: Collection[str]) -> Changes:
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
        inputs=frozenset(at for name in inputs for at in parsed.positions.get(name, ())),
    )


def _already_shows(text: str, value: Value | None, notation: Notation) -> bool:
    if value is None:
        return not text
    if text == cell_text(value, notation.decimal):
        return True
    return bool(text) and canonical(read_cell(text, notation).value) == canonical(value)


def _write_beside(path: Path, parsed: ParsedSheet, changes: Changes) -> Path:
    """Writes the edited table to NAME.results.csv, for a workbook that must not be changed."""
    grid = parsed.document.grid
    width = parsed.width + len(changes.added)
    table, outdated = [], parsed.document.outdated(changes)
    for number in [changes.header, *changes.lines]:
        texts = enumerate(grid[number])
        held = {at: t for at, t in texts if (number, at) not in outdated or at in changes.inputs}
        cells = held | changes.cells.get(number, {})
        table.append([cells.get(place) for place in range(width)])
    beside = results_beside(path)
    text = io.BytesIO()
    _, mark = _write_delimited(text, table, ",")
    data = mark + text.getvalue()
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


def write_table(path: Path, header: Sequence[str], rows: Table) -> int:
    """Writes a .csv, .tsv or .xlsx file, and returns the number of rows, which it takes one by one.

    None and NaN are empty cells, and no text is a formula.
    """
    suffix = path.suffix.lower()
    if suffix not in {*_SEPARATORS, ".xlsx"}:
        raise InputError(f"{path}: a table is written as .csv, .tsv or .xlsx. Use one of these.")
    # The file is opened last, so that a failure to get the rows leaves an older export as it was.
    with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
        if suffix == ".xlsx":
            count, mark = _write_workbook(spool, header, _within_a_workbook(rows, path)), b""
        else:
            count, mark = _write_delimited(spool, chain([header], rows), _SEPARATORS[suffix])
        spool.seek(0)
        try:
            with path.open("wb") as file:
                file.write(mark)
                shutil.copyfileobj(spool, file)
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}.") from None
    return count


def _write_delimited(file: IO[bytes], table: Table, separator: str) -> tuple[int, bytes]:
    """Returns the number of rows below the header, and the bytes that belong before the text."""

    def spell(value: Value | None) -> str:
        if value is None or value != value:  # Only NaN differs from itself.
            return ""
        if type(value) is int or type(value) is float:  # Most cells are numbers, with no quotes.
            return repr(value)
        return quote_if_needed(cell_text(value), separator)

    count, is_ascii = -1, True
    for batch in _batches(table):
        text = "".join([separator.join(map(spell, row)) + "\n" for row in batch])
        file.write(text.encode(errors="replace"))
        count, is_ascii = count + len(batch), is_ascii and text.isascii()
    # Excel needs the byte-order mark to see UTF-8. Other tools are happier without it.
    return count, b"" if is_ascii else codecs.BOM_UTF8


def _within_a_workbook(rows: Table, path: Path) -> Table:
    """The rows as a workbook stores them. They are counted first, since writing them is slow."""
    from orchestrator.sheet.xlsx.patching import storable

    with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
        sizes, count = [], 0
        for batch in _batches(rows):
            if (count := count + len(batch)) > _WORKBOOK_ROWS:
                raise InputError(
                    f"{path}: a workbook holds {_WORKBOOK_ROWS:,} lines below its header, and "
                    "there are more. Export to a .csv file, or choose fewer rows."
                )
            cells = [[None if v is None or v != v else storable(v) for v in r] for r in batch]
            sizes.append(spool.write(marshal.dumps(cells)))
        spool.seek(0)
        for size in sizes:
            yield from marshal.loads(spool.read(size))


def _write_workbook(file: IO[bytes], header: Sequence[str], rows: Table) -> int:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    from orchestrator.sheet.xlsx.patching import storable

    def text_cell(text: str) -> object:
        cell = WriteOnlyCell(tab, text)
        cell.data_type = "s"  # openpyxl takes a leading = for a formula.
        return cell

    rows = iter(rows)
    first = list(islice(rows, 1))  # Too many rows are refused here, before a workbook is begun.
    workbook = Workbook(write_only=True)
    tab = workbook.create_sheet("runs")
    tab.freeze_panes = "A2"
    for column, name in enumerate(header):
        tab.column_dimensions[letters(column)].width = max(10, len(str(name)) + 2)
    count = -1
    for row in chain([map(storable, header)], first, rows):
        tab.append([text_cell(value) if isinstance(value, str) else value for value in row])
        count += 1
    workbook.save(file)
    return count


def _batches(table: Table) -> Iterator[list[Sequence[Value | None]]]:
    rows = iter(table)
    while batch := list(islice(rows, 4096)):
        yield batch
