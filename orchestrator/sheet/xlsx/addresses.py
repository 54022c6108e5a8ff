"""Where things are in a tab: A1 references, and the rows and cells that they name."""

from collections.abc import Iterator
from functools import cache
from typing import Self

from msgspec import Struct

from orchestrator.sheet.grid import letters
from orchestrator.sheet.xlsx.package import Element

_DIGITS = "0123456789"


class Area(Struct, frozen=True):
    """A rectangle such as A1:C9, ends included. Lines count from 1 and columns from 0."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def of(cls, element: Element) -> Self:
        first, *_, last = element.get("ref", "").split(":") * 2
        return cls(_line_of(first), column_of(first), _line_of(last), column_of(last))

    def holds(self, line: int, column: int) -> bool:
        return self.top <= line <= self.bottom and self.left <= column <= self.right

    def __str__(self) -> str:
        return f"{letters(self.left)}{self.top}:{letters(self.right)}{self.bottom}"


def rows_of(tab: Element) -> Iterator[tuple[int, Element]]:
    number = 0
    for row in tab.iterfind("{*}sheetData/{*}row"):
        number = int(row.get("r") or number + 1)  # An address is optional, and then the next.
        yield number, row


def cells_of(row: Element) -> Iterator[tuple[int, Element]]:
    column = -1
    for cell in row.iterchildren("{*}c"):
        address = cell.get("r")
        column = column_of(address) if address else column + 1
        yield column, cell


def merged_areas(tab: Element) -> list[Area]:
    return [Area.of(merge) for merge in tab.iterfind("{*}mergeCells/{*}mergeCell")]


def column_of(address: str) -> int:
    return _column_number(address.rstrip(_DIGITS)) - 1


def _line_of(address: str) -> int:
    return int("".join(filter(str.isdigit, address)) or 0)


@cache
def _column_number(name: str) -> int:
    if len(name) > 3:
        raise ValueError(f"{name} is not a column")
    return 26 * _column_number(name[:-1]) + int(name[-1], 36) - 9 if name else 0
