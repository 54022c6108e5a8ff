"""From a file to a Sheet."""

from itertools import zip_longest
from pathlib import Path

from msgspec import Struct

from orchestrator.records.errors import InputError
from orchestrator.sheet.delimited import Delimited
from orchestrator.sheet.grid import MAX_FILE_MB, Document, Unreadable, check_size, letters
from orchestrator.sheet.header import column_name, find_header
from orchestrator.sheet.numerals import Notation, find_notation
from orchestrator.sheet.records import Cell, Column, Line, Sheet
from orchestrator.sheet.values import read_column

_ZIP = b"PK\x03\x04"
_OLD_OR_ENCRYPTED_WORKBOOK = b"\xd0\xcf\x11\xe0"


class Reading(Struct, frozen=True):
    """A sheet, and where in its file everything is."""

    sheet: Sheet
    document: Document
    header: int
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


def interpret(path: Path, data: bytes) -> Reading:
    document = _open(path, data)
    grid = document.grid
    if not grid:
        raise Unreadable("it is empty. Give it a line of column names, then a line for each run.")
    header = find_header(grid)
    if header is None:
        raise Unreadable(
            f"line {min(grid)} holds values, not column names. Add a header above the first row."
        )
    headers = grid[header]
    body = {n: texts for n, texts in grid.items() if n > header and _is_row(texts, headers)}
    check_size(len(body), len(headers))
    positions = _positions(headers)
    # A workbook stores numbers with a point, whatever it shows.
    notation = Notation()
    if document.separator:
        notation = find_notation(set().union(*body.values()), document.separator)
    columns = [Column(name, headers[places[0]]) for name, places in positions.items()]
    lines = _lines(body, headers, positions, notation)
    return Reading(Sheet(path, columns, lines), document, header, positions, notation)


def _open(path: Path, data: bytes) -> Document:
    suffix = path.suffix.lower()
    if data.startswith(_OLD_OR_ENCRYPTED_WORKBOOK):
        raise Unreadable("it is an old .xls workbook, or has a password. Save it as plain .xlsx.")
    if data.startswith(_ZIP) or suffix in {".xlsx", ".xlsm"}:
        from orchestrator.sheet.xlsx import Workbook

        return Workbook(data)
    return Delimited(data, "\t" if suffix == ".tsv" else ",")


def _is_row(texts: list[str], headers: list[str]) -> bool:
    """Comments, and headers repeated where tables were pasted together, are not runs."""
    return texts != headers and not (len(texts) == 1 and texts[0].startswith("# "))


def _positions(headers: list[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for place, header in enumerate(headers):
        if header:
            positions.setdefault(column_name(header), []).append(place)
    return positions


def _lines(
    body: dict[int, list[str]],
    headers: list[str],
    positions: dict[str, list[int]],
    notation: Notation,
) -> list[Line]:
    by_column = [texts[1:] for texts in zip_longest(headers, *body.values(), fillvalue="")]
    lines = [Line(number, {}) for number in body]
    for name, places in positions.items():
        for place in reversed(places):  # Of two with one name, the first filled one is kept.
            cells = read_column(by_column[place], notation)
            if len(places) > 1:
                clash = _clash(name, {other: headers[other] for other in places})
                cells = {text: Cell(text, cell.value, clash) for text, cell in cells.items()}
            for line, text in zip(lines, by_column[place], strict=True):
                if text:
                    line.cells[name] = cells[text]
    return [line for line in lines if line.cells]


def _clash(name: str, headers: dict[int, str]) -> str:
    both = " and ".join(f'{letters(place)} ("{header}")' for place, header in headers.items())
    return f"Columns {both} have the same name, {name}. Rename one of them."
