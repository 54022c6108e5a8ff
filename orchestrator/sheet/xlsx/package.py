"""A workbook as a zip of XML parts, and the addresses of rows, cells and ranges in them."""

import io
import posixpath
import string
from collections.abc import Iterator
from copy import copy
from functools import cache
from typing import Self
from zipfile import ZipFile

from lxml import etree
from msgspec import Struct

from orchestrator.sheet.cells import MAX_UNPACKED_MB, Unreadable, letters

Element = etree._Element


class Package:
    """The zip file, whose entries the file format calls parts."""

    def __init__(self, data: bytes) -> None:
        self._zip = ZipFile(io.BytesIO(data))
        self.names = self._zip.namelist()
        if sum(part.file_size for part in self._zip.infolist()) > MAX_UNPACKED_MB << 20:
            raise Unreadable(
                f"it unpacks to more than {MAX_UNPACKED_MB} MB."
                " Copy the table of runs to a workbook of its own."
            )

    def read(self, name: str) -> bytes:
        return self._zip.read(name)

    def parse(self, name: str) -> Element:
        return parse(self.read(name))

    def related(self, name: str, kind: str) -> dict[str, str]:
        """The names of the parts of one kind that a part links to, by relationship id."""
        folder, file = posixpath.split(name)
        index = posixpath.join(folder, "_rels", f"{file}.rels")
        links = self.parse(index) if index in self.names else ()
        return {
            link.get("Id", ""): _resolve(folder, link.get("Target", ""))
            for link in links
            if link.get("Type", "").endswith(f"/{kind}")
        }

    def with_parts(self, parts: dict[str, Element]) -> bytes:
        """The zip again, with these parts replaced and every other one as it was."""
        buffer = io.BytesIO()
        with ZipFile(buffer, "w") as rewritten:
            for part in self._zip.infolist():
                root = parts.get(part.filename)
                data = self._zip.read(part) if root is None else _serialise(root)
                rewritten.writestr(copy(part), data)
        return buffer.getvalue()


def parse(xml: bytes) -> Element:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False))


def add_child(parent: Element, tag: str, **attributes: str) -> Element:
    """Appends an element in its parent's namespace, which differs in strict workbooks."""
    return etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, tag), attributes)


def _serialise(root: Element) -> bytes:
    return etree.tostring(root, xml_declaration=True, encoding="UTF-8", standalone=True)


def _resolve(folder: str, target: str) -> str:
    return posixpath.normpath(posixpath.join("/", folder, target)).lstrip("/")


class Area(Struct, frozen=True):
    """A rectangle such as A1:C9, ends included. Lines count from 1 and columns from 0."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def of(cls, element: Element) -> Self:
        corners = element.get("ref", "").split(":")
        first, last = corners[0], corners[-1]
        return cls(_line_of(first), column_of(first), _line_of(last), column_of(last))

    def holds(self, line: int, column: int) -> bool:
        return self.top <= line <= self.bottom and self.left <= column <= self.right

    def __str__(self) -> str:
        return f"{letters(self.left)}{self.top}:{letters(self.right)}{self.bottom}"


def rows_of(tab: Element) -> Iterator[tuple[int, Element]]:
    number = 0
    for row in tab.iterfind("{*}sheetData/{*}row"):
        number = int(row.get("r") or number + 1)  # A row with no number follows the one before.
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
    return _column_number(address.rstrip(string.digits)) - 1


def _line_of(address: str) -> int:
    return int("".join(filter(str.isdigit, address)) or 0)


@cache
def _column_number(name: str) -> int:
    if len(name) > 3:
        raise ValueError(f"{name} is not a column")
    return 26 * _column_number(name[:-1]) + int(name[-1], 36) - 9 if name else 0
