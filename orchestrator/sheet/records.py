"""A sheet as the rest of the program sees it, whatever file it came from."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from orchestrator.records.errors import SweepError

Value = int | float | str

# Line number, then column name, to the new value. None empties the cell.
Edits = dict[int, dict[str, Value | None]]


class Cell(Struct, frozen=True, gc=False):  # Never in a cycle, and there can be millions.
    """A filled cell. A script gets `str(value)`."""

    text: str  # As typed, less the space around it.
    value: Value
    problem: str | None = None  # Why a script must not read it, and the cure.


class Column(Struct, frozen=True):
    name: str  # What a template calls it.
    header: str


class Line(Struct, frozen=True):
    number: int  # From 1, as a spreadsheet shows it.
    cells: dict[str, Cell]  # The filled ones, by column name.


class Skip(StrEnum):
    """Why a filled line is not a run."""

    TITLE = "title"  # It stands above the header.
    COMMENT = "comment"
    HEADER = "repeated_header"
    RULE = "rule"
    UNITS = "units"
    SUMMARY = "summary"
    FORMULA = "summary_formula"


class SkippedLine(Struct, frozen=True):
    line: int
    text: str  # Its filled cells.
    reason: Skip


class Sheet(Struct, frozen=True):
    path: Path
    columns: list[Column]
    lines: list[Line]
    breaks_off: bool = False  # Its last line is short and unended: typed so, or still arriving.
    header_line: int = 1
    rival_header: int | None = None  # A row that may be the real header, under a wide title.
    skipped: list[SkippedLine] = []


class Delayed(SweepError):
    """The sheet cannot be written now. It is unharmed, and a later pass can try again."""
