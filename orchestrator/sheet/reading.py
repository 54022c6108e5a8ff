"""From a file to a Sheet."""

from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from orchestrator.records.errors import InputError
from orchestrator.sheet.delimited import Delimited
from orchestrator.sheet.grid import MAX_FILE_MB, Document, Grid, Unreadable, check_size
from orchestrator.sheet.header import column_name, find_header, find_rival
from orchestrator.sheet.lines import doubt_overflows, read_lines
from orchestrator.sheet.numerals import Notation, find_notation
from orchestrator.sheet.records import Column, Sheet, Skip, SkippedLine
from orchestrator.sheet.skipping import find_skips

_ZIP = b"PK\x03\x04"
_OLD_OR_ENCRYPTED_WORKBOOK = b"\xd0\xcf\x11\xe0"


class Reading(Struct, frozen=True):
    """A sheet, and where in its file everything is."""

    sheet: Sheet
    document: Document
    header: int
    width: int  # New columns go after this many.
    positions: dict[str, list[int]]  # Several where headers give the same name.
    notation: Notation


def read_sheet(path: Path) -> Sheet:
    """Reads a CSV, TSV or XLSX file. A fault in one cell is that cell's `problem`, not an error."""
    try:
        return interpret(path, read_bytes(path)).sheet
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the name and the folder.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except Unreadable as error:
        raise InputError(f"{path}: {error}") from None


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_MB << 20:
        raise Unreadable(f"it is larger than {MAX_FILE_MB} MB. Split it into several sheets.")
    return path.read_bytes()


@lru_cache(maxsize=1)  # A command reads the sheet, and then again to write back.
def interpret(path: Path, data: bytes) -> Reading:
    document = _open(path, data)
    header = _require_header(document.grid)
    headers = document.grid[header]
    below = {number: texts for number, texts in document.grid.items() if number > header}
    notation = find_notation(set().union(*below.values()), document.separator)
    skips = find_skips(below, headers, notation)
    body = {number: texts for number, texts in below.items() if number not in skips}
    check_size(len(body), len(headers))
    if skips:  # Only the runs settle the decimal mark.
        notation = find_notation(set().union(*body.values()), document.separator)
    positions = _positions(headers)
    columns = [Column(name, headers[places[0]]) for name, places in positions.items()]
    lines = read_lines(body, headers, positions, notation)
    width = document.width(header)
    doubt_overflows(lines, body, width, columns[-1].name)
    width = max(width, *map(len, document.grid.values()))
    rival, skipped = find_rival(document.grid, header), _skipped_lines(document, header, skips)
    sheet = Sheet(path, columns, lines, document.breaks_off, header, rival, skipped)
    return Reading(sheet, document, header, width, positions, notation)


def _skipped_lines(document: Document, header: int, skips: dict[int, Skip]) -> list[SkippedLine]:
    reasons = skips | dict.fromkeys(document.footers, Skip.FORMULA)
    lines = document.grid | document.footers
    reasons |= {number: Skip.TITLE for number in lines if number < header}
    return [
        SkippedLine(number, ", ".join(filter(None, lines[number])), reason)
        for number, reason in sorted(reasons.items())
    ]


def _require_header(grid: Grid) -> int:
    if not grid:
        raise Unreadable("it is empty. Give it a line of column names, then a line for each run.")
    header = find_header(grid)
    if header is None:
        raise Unreadable(
            f"line {min(grid)} holds values, not column names. Add a header above the first row."
            " If that line is a title, delete it, or add an empty column named idx to the header."
        )
    return header


def _open(path: Path, data: bytes) -> Document:
    suffix = path.suffix.lower()
    if data.startswith(_OLD_OR_ENCRYPTED_WORKBOOK):
        raise Unreadable("it is an old .xls workbook, or has a password. Save it as plain .xlsx.")
    if data.startswith(_ZIP) or suffix in {".xlsx", ".xlsm"}:
        from orchestrator.sheet.xlsx import Workbook

        return Workbook(data)
    return Delimited(data, "\t" if suffix == ".tsv" else ",")


def _positions(headers: list[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for place, header in enumerate(headers):
        if header:
            positions.setdefault(column_name(header), []).append(place)
    return positions
