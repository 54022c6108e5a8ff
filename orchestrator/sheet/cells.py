"""The types of a parsed sheet, its size limits, and what CSV files and workbooks share."""

from collections.abc import Collection, Iterable
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from orchestrator.model.errors import SweepError

MAX_ROWS = 100_000
MAX_COLUMNS = 1_000
MAX_CELLS = 5_000_000
# Empty lines and cells cost time too. A spreadsheet can save 1,048,576 lines of 16,384 cells.
MAX_LINES = 1_100_000
MAX_FIELDS = 16_384
MAX_EMPTY_ELEMENTS = 2_000_000  # A workbook's rows and cells that hold no value.
MAX_FILE_MB = 64
MAX_UNPACKED_MB = 200
HEADER_WITHIN = 50  # The header must be within this many filled lines of the top.

Value = int | float | str

# Line number to that line's stripped texts, up to its last filled cell. No blank lines.
Grid = dict[int, list[str]]

# Line number, then column name, to the new value. None empties the cell.
Edits = dict[int, dict[str, Value | None]]


class Spelling(Enum):
    """What a script gets of a number whose text may mean more than its value."""

    KEPT = auto()  # It gets 1.10 as typed, which is right for a version and for a number.
    LABEL = auto()  # It gets 1.10, and tables show that too, since the column also has 1.1.
    KEPT_IN_NAMES = auto()  # It gets 2.0 in a name such as v2.0, and 2 anywhere else.
    UNSURE = auto()  # It is refused, since 128,256 may be a number or a list.


class Cell(Struct, frozen=True, gc=False):  # There can be millions, and none is in a cycle.
    """A filled cell. A script gets `str(value)`, unless it has a `spelling`."""

    text: str  # As typed, without the space around it.
    value: Value
    problem: str | None = None  # Why a script must not read it, and how to fix that.
    spelling: Spelling | None = None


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
    breaks_off: bool = False  # Its last line is short and has no line end, as in mid-upload.
    header_line: int = 1
    rival_header: int | None = None  # A later line that may be the real header.
    skipped: list[SkippedLine] = []
    tab: str | None = None  # Of a workbook.
    other_tabs: list[str] = []
    code_page: str | None = None  # The encoding of a text file that is not Unicode.


class Delayed(SweepError):
    """The sheet cannot be written now. It is unharmed, and a later pass can try again."""


class Unreadable(Exception):
    """What is wrong with a file and how to fix it. The caller adds the file's name."""


class UnsafeEdit(Exception):
    """The changes would harm the rest of the workbook, so they go to a file beside it."""


class Changes(Struct, frozen=True):
    """Edits by line and column number, without those that would change nothing."""

    header: int  # The header's line number.
    lines: list[int]  # The line numbers of all the runs.
    added: dict[int, str]  # The headers of new columns.
    cells: dict[int, dict[int, Value | None]]  # By line, then column; with the new headers.
    decimal: str  # The sheet's decimal mark.
    inputs: frozenset[int] = frozenset()  # The columns that scripts read.


class Copy(Struct, frozen=True):
    """A new line: an existing one, with some cells replaced. None empties a cell."""

    line: int
    cells: dict[str, Value | None]


class Additions(Struct, frozen=True):
    """New lines, each as the line to copy and its replaced cells by column number."""

    header: int  # The header's line number.
    last: int  # The line number of the last run.
    copies: list[tuple[int, dict[int, Value | None]]]
    decimal: str


class Document(Protocol):
    """A parsed file that remembers enough to be written again."""

    grid: Grid
    footers: Grid  # Lines whose formulas sum up their columns. They are not in `grid`.
    separator: str  # Empty for a workbook.
    code_page: str | None  # The encoding of a text file that is not Unicode.
    breaks_off: bool  # It ends in the middle of a line.
    tabs: tuple[str, ...]  # A workbook's visible tabs, with the one that was read first.

    def width(self, header: int) -> int:
        """How many cells the file gives its header, empty ones included."""

    def edited(self, changes: Changes) -> bytes:
        """The whole file with these changes made. May raise UnsafeEdit."""

    def outdated(self, changes: Changes) -> Collection[tuple[int, int]]:
        """The line and column of each formula whose value would not hold after these changes."""

    def extended(self, additions: Additions) -> bytes:
        """The whole file with these lines below its runs. May raise UnsafeEdit."""


def build_grid(rows: Iterable[tuple[int, list[str]]]) -> Grid:
    """Collects the filled rows, and stops at the first one past a limit."""
    grid: Grid = {}
    widest = 0
    for number, texts in rows:
        if number > MAX_LINES:
            raise Unreadable(
                f"it has more than {MAX_LINES:,} lines, counting blank ones. Delete those."
            )
        if not any(texts):
            continue
        while not texts[-1]:
            texts.pop()
        grid[number] = texts
        widest = max(widest, len(texts))
        check_size(len(grid) - HEADER_WITHIN, widest)
    return grid


def most_columns(rows: int) -> int:
    return min(MAX_COLUMNS, MAX_CELLS // max(1, rows))


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise Unreadable(f"it has more than {MAX_COLUMNS:,} columns. Delete those not needed.")
    if rows > MAX_ROWS:
        raise Unreadable(f"it has more than {MAX_ROWS:,} rows. Split it into several sheets.")
    if rows * columns > MAX_CELLS:
        raise Unreadable(f"it has more than {MAX_CELLS:,} cells. Split it into several sheets.")


def check_file_size(size: int) -> None:
    if size > MAX_FILE_MB << 20:
        raise Unreadable(f"it is larger than {MAX_FILE_MB} MB. Split it into several sheets.")


def cell_at(texts: list[str], column: int) -> str:
    return texts[column] if column < len(texts) else ""


def letters(column: int) -> str:
    """A spreadsheet's name for a column counted from 0: A, B, … Z, AA."""
    before, last = divmod(column, 26)
    return (letters(before - 1) if before else "") + chr(ord("A") + last)
