"""Reads a CSV, TSV or XLSX file into a Sheet."""

from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.errors import InputError
from orchestrator.sheet.cells import (
    Cell,
    Column,
    Document,
    Grid,
    Line,
    Sheet,
    Skip,
    SkippedLine,
    Unreadable,
    check_file_size,
    check_size,
    letters,
)
from orchestrator.sheet.delimited import Delimited
from orchestrator.sheet.layout import (
    column_name,
    find_header,
    find_headings_and_second_table,
    find_rival_header,
    find_skips,
)
from orchestrator.sheet.values import Notation, find_notation, is_numeral, read_column

_ZIP = b"PK\x03\x04"
_OLD_OR_ENCRYPTED_WORKBOOK = b"\xd0\xcf\x11\xe0"


class ParsedSheet(Struct, frozen=True):
    """A sheet, and where in its file everything is."""

    sheet: Sheet
    document: Document
    width: int  # New columns go after this many.
    positions: dict[str, list[int]]  # Column numbers by name. Two headers can give one name.
    notation: Notation


def read_sheet(
    path: Path, tab: str | None = None, content: bytes | None = None, encoding: str | None = None
) -> Sheet:
    """Reads a CSV, TSV or XLSX file. A fault in one cell is that cell's `problem`, not an error.

    Given a `content`, it reads that as if the file held it. `encoding` applies only to a text file
    that is not Unicode.
    """
    try:
        data = read_bytes(path) if content is None else content
        return parse_sheet(path, data, tab, encoding).sheet
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the name and the folder.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except Unreadable as error:
        raise InputError(f"{path}: {error}") from None


def read_bytes(path: Path) -> bytes:
    check_file_size(path.stat().st_size)
    return path.read_bytes()


@lru_cache(maxsize=1)  # A command reads the sheet, and then again to write back.
def parse_sheet(path: Path, data: bytes, tab: str | None, encoding: str | None) -> ParsedSheet:
    document = _open(path, data, tab, encoding)
    header = _require_header(document.grid)
    headers = document.grid[header]
    below = {number: texts for number, texts in document.grid.items() if number > header}
    notation = find_notation(set().union(*below.values()), document.separator)
    skips = find_skips(below, headers, notation)
    body = {number: texts for number, texts in below.items() if number not in skips}
    check_size(len(body), len(headers))
    if skips:  # Vote on the decimal mark again, without the lines that are not runs.
        notation = find_notation(set().union(*body.values()), document.separator)
    positions = _positions(headers)
    columns = [Column(name, headers[places[0]]) for name, places in positions.items()]
    lines = _read_lines(body, headers, positions, notation)
    width = document.width(header)
    _flag_overflowing_lines(lines, body, width, columns[-1].name)
    _flag_lines(lines, find_headings_and_second_table(body, document.grid, headers))
    width = max(width, *map(len, document.grid.values()))
    rival = find_rival_header(document.grid, header)
    skipped = _skipped_lines(document, header, skips)
    sheet = Sheet(
        path,
        columns,
        lines,
        document.breaks_off,
        header,
        rival,
        skipped,
        code_page=document.code_page,
    )
    if document.tabs:
        sheet = replace(sheet, tab=document.tabs[0], other_tabs=list(document.tabs[1:]))
    return ParsedSheet(sheet, document, width, positions, notation)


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


def _open(path: Path, data: bytes, tab: str | None, encoding: str | None) -> Document:
    suffix = path.suffix.lower()
    if data.startswith(_OLD_OR_ENCRYPTED_WORKBOOK):
        raise Unreadable("it is an old .xls workbook, or has a password. Save it as plain .xlsx.")
    if data.startswith(_ZIP) or suffix in {".xlsx", ".xlsm"}:
        from orchestrator.sheet.xlsx import Workbook

        return Workbook(data, tab)
    return Delimited(data, "\t" if suffix == ".tsv" else ",", encoding)


def _positions(headers: list[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for place, header in enumerate(headers):
        if header:
            positions.setdefault(column_name(header), []).append(place)
    return positions


def _read_lines(
    body: Grid, headers: list[str], positions: dict[str, list[int]], notation: Notation
) -> list[Line]:
    by_column = [set(texts[1:]) for texts in zip_longest(headers, *body.values(), fillvalue="")]
    columns = []
    for name, places in positions.items():
        for place in reversed(places):  # Of two columns with one name, the first filled wins.
            cells = read_column(by_column[place], notation)
            if len(places) > 1:
                clash = _duplicate_name_problem(name, {other: headers[other] for other in places})
                cells = {text: replace(cell, problem=clash) for text, cell in cells.items()}
            columns.append((name, place, cells))
    lines = []
    for number, texts in body.items():
        padded = texts + [""] * (len(headers) - len(texts))
        if filled := {name: cells[text] for name, at, cells in columns if (text := padded[at])}:
            lines.append(Line(number, filled))
    return lines


def _flag_overflowing_lines(lines: list[Line], body: Grid, width: int, last_name: str) -> None:
    """Marks the cells that an unquoted separator may have cut short or pushed aside."""
    regular = next((texts for texts in body.values() if len(texts) <= width), [])
    for line in lines:
        texts = body[line.number]
        if len(texts) <= width:
            continue
        problem = (
            f"This line has {len(texts)} cells and the header {width}. Put quotes around"
            " a cell that holds the separator, or give the extra column a name."
        )
        shifted = is_numeral(texts[-1]) or not _look_alike(texts, regular)
        for name, cell in line.cells.items():
            if shifted or (name == last_name and isinstance(cell.value, str)):
                line.cells[name] = replace(cell, problem=problem)


def _flag_lines(lines: list[Line], problems: dict[int, str]) -> None:
    for line in lines:
        if problem := problems.get(line.number):
            line.cells.update({k: Cell(c.text, c.value, problem) for k, c in line.cells.items()})


def _look_alike(texts: list[str], others: list[str]) -> bool:
    pairs = zip(texts, others, strict=False)
    return all(is_numeral(one) == is_numeral(other) for one, other in pairs if one and other)


def _duplicate_name_problem(name: str, headers: dict[int, str]) -> str:
    both = " and ".join(f'{letters(place)} ("{header}")' for place, header in headers.items())
    return f"Columns {both} have the same name, {name}. Rename one of them."
