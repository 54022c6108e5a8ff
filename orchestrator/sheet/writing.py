"""Write-back: merge into the sheet as it is now, and change only the cells that differ."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.sheet.delimited import spell
from orchestrator.sheet.export import table_bytes
from orchestrator.sheet.grid import Changes, Fragile, Unreadable
from orchestrator.sheet.numerals import Notation
from orchestrator.sheet.reading import Reading, interpret, read_bytes
from orchestrator.sheet.records import Delayed, Edits, Sheet, Value
from orchestrator.sheet.replacing import check_writable, replace_if_unchanged, write_atomically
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
