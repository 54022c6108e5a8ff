"""Which of a workbook's formulas read the cells that are changed, directly or through others.

A formula whose references cannot be told, as with INDIRECT, is taken to read every cell.
"""

import re
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from openpyxl.formula.tokenizer import Token, Tokenizer, TokenizerError

from orchestrator.sheet.cells import MAX_FIELDS, MAX_LINES
from orchestrator.sheet.xlsx.package import Area, Element, cells_of, column_of, rows_of

_CORNER = re.compile(r"(?:(\$?)([A-Z]{1,3}))?(?:(\$?)(\d{1,7}))?", re.IGNORECASE)
_TABLE_PART = re.compile(r"\[((?:'.|[^\[\]'])*)\]")
_READS_ANYTHING = {"INDIRECT(", "OFFSET("}
_READS_NO_VALUE = {"ROW(", "ROWS(", "COLUMN(", "COLUMNS("}

Place = tuple[str, int, int]  # A tab's title in lower case, a line and a column.


class _Unknown(Exception):
    """What a formula reads cannot be told."""


class _Edge(NamedTuple):
    number: int
    moves: bool  # It has no `$`, so it moves with a formula that is filled down or across.

    def moved(self, by: int) -> int:
        return self.number + by if self.moves else self.number


class _Reference(NamedTuple):
    tab: str
    lines: tuple[_Edge, _Edge]
    columns: tuple[_Edge, _Edge]

    def area(self, down: int, right: int) -> Area:
        top, bottom = sorted(edge.moved(down) for edge in self.lines)
        left, last = sorted(edge.moved(right) for edge in self.columns)
        return Area(top, left, bottom, last)


class _Formula(NamedTuple):
    tab: str
    fills: Area  # More than its own cell, if it is an array formula.
    reads: list[tuple[str, Area]] | None  # None if that cannot be told.


class Formulas:
    """`tabs` has those with formulas, and `tables` the tables of each, both by lower-case title."""

    def __init__(
        self, book: Element, tabs: Mapping[str, Element], tables: Mapping[str, Sequence[Element]]
    ) -> None:
        self._tabs = tabs
        self._titles = [tab.get("name", "").lower() for tab in book.iterfind("{*}sheets/{*}sheet")]
        self._names: dict[str, list[str]] = {}  # One name may be defined anew in each tab.
        for name in book.iter("{*}definedName"):
            self._names.setdefault(name.get("name", "").lower(), []).append(name.text or "")
        self._tables = {
            table.get("displayName", "").lower(): (title, table)
            for title, each in tables.items()
            for table in each
        }

    def outdated(self, changed: Iterable[Place]) -> dict[Place, Element]:
        """The cells whose computed values no longer hold."""
        moved, waiting = _Cells(changed), list(self._all())
        cells = {
            (title, line, column): cell
            for title, tab in self._tabs.items()
            for line, row in rows_of(tab)
            for column, cell in cells_of(row)
        }
        found: dict[Place, Element] = {}
        while True:
            left = []
            for formula in waiting:
                if formula.reads is None or any(moved.any_in(*each) for each in formula.reads):
                    for place in _places(formula, cells):
                        found[place] = cells[place]
                        moved.add(place)
                else:
                    left.append(formula)
            if len(left) == len(waiting):
                return found
            # Reversing the order lets one round follow a chain of formulas that read the row below.
            waiting = left[::-1]

    def _all(self) -> Iterator[_Formula]:
        for title, tab in self._tabs.items():
            # A formula that was filled down is stored only in its first cell.
            shared: dict[str, tuple[int, int, list[_Reference] | None]] = {}
            for line, row in rows_of(tab):
                for column, cell in cells_of(row):
                    if (formula := cell.find("{*}f")) is None:
                        continue
                    key, own = formula.get("si", ""), Area(line, column, line, column)
                    if formula.text or not key:
                        shared[key] = line, column, self._read_by(formula.text, title)
                    top, left, references = shared.get(key, (0, 0, None))
                    reads = None
                    if references is not None:
                        reads = [(r.tab, r.area(line - top, column - left)) for r in references]
                    is_array = formula.get("t") in ("array", "dataTable") and formula.get("ref")
                    yield _Formula(title, Area.of(formula) if is_array else own, reads)

    def _read_by(self, text: str | None, tab: str) -> list[_Reference] | None:
        try:
            return list(self._references(text, tab, ())) if text else None
        except (_Unknown, TokenizerError, IndexError):
            return None

    def _references(self, text: str, tab: str, within: tuple[str, ...]) -> Iterator[_Reference]:
        """`within` are the defined names by way of which this text is read."""
        before = ""
        for token in Tokenizer(f"={text}").items:
            value = token.value
            if token.type == Token.FUNC and token.subtype == Token.OPEN:
                if value.upper() in _READS_ANYTHING or ":" in value:  # As in `A1:INDEX(`.
                    raise _Unknown
                yield from self._named(value[:-1].lower(), tab, within)  # A LAMBDA has a name.
            elif token.subtype == Token.RANGE and before not in _READS_NO_VALUE:
                yield from self._resolved(value, tab, within)
            before = value.upper()

    def _resolved(self, text: str, own: str, within: tuple[str, ...]) -> Iterator[_Reference]:
        table, bracket, parts = text.partition("[")
        if bracket and table.lower() in self._tables:
            yield self._in_table(table.lower(), bracket + parts)
            return
        place, _, target = text.rpartition("!")
        place = place.removeprefix("'").removesuffix("'").replace("''", "'").lower()
        if re.match(r"\[\d+\]", place) or target.startswith("#"):  # Another workbook, or #REF!.
            return
        tabs = self._tabs_between(place) if place else [own]
        if target.lower() in self._names:
            yield from self._named(target.lower(), own, within)
        elif target.lower() in self._tables:
            yield self._in_table(target.lower(), "")
        elif not target.startswith("_xlpm."):  # That is a variable of LET or LAMBDA.
            # A name's relative reference counts from wherever it is used.
            yield from (_rectangle(tab, target, is_anywhere=bool(within)) for tab in tabs)

    def _named(self, name: str, tab: str, within: tuple[str, ...]) -> Iterator[_Reference]:
        for text in self._names.get(name, ()) if name not in within else ():
            yield from self._references(text, tab, (*within, name))

    def _tabs_between(self, place: str) -> list[str]:
        """`jan:mar` stands for those two tabs and all between them."""
        ends = place.split(":")
        if not set(ends) <= set(self._titles):
            raise _Unknown
        places = list(map(self._titles.index, ends))
        return self._titles[min(places) : max(places) + 1]

    def _in_table(self, name: str, parts: str) -> _Reference:
        """`Runs[[#This Row],[loss]]` and the like. Which rows it names is not told apart."""
        title, table = self._tables[name]
        area = Area.of(table)
        headers = [each.get("name", "").lower() for each in table.iter("{*}tableColumn")]
        named = (each.lower() for each in _TABLE_PART.findall(parts) if not each.startswith("#"))
        wanted = [re.sub(r"'(.)", r"\1", each) for each in named if each]
        if not set(wanted) <= set(headers):
            raise _Unknown
        columns = [area.left + headers.index(each) for each in wanted] or [area.left, area.right]
        return _Reference(title, _fixed(area.top, area.bottom), _fixed(min(columns), max(columns)))


def _rectangle(tab: str, text: str, *, is_anywhere: bool) -> _Reference:
    """The cells that `B2`, `$B$2:C9`, `B:B` or `2:2` refers to."""
    corners = text.split(":")
    first, last = _CORNER.fullmatch(corners[0]), _CORNER.fullmatch(corners[-1])
    if len(corners) > 2 or not (first and last and all(corners)):
        raise _Unknown

    def edges(dollar: int, whole: tuple[_Edge, _Edge]) -> tuple[_Edge, _Edge]:
        texts = [(each[dollar + 1], not each[dollar]) for each in (first, last)]
        if not all(text for text, _ in texts) or (is_anywhere and any(m for _, m in texts)):
            return whole
        one, other = (_Edge(int(t) if t.isdigit() else column_of(t), m) for t, m in texts)
        return one, other

    return _Reference(tab, edges(3, _fixed(1, MAX_LINES)), edges(1, _fixed(0, MAX_FIELDS)))


def _fixed(first: int, last: int) -> tuple[_Edge, _Edge]:
    return _Edge(first, moves=False), _Edge(last, moves=False)


def _places(formula: _Formula, cells: Mapping[Place, Element]) -> list[Place]:
    tab, area = formula.tab, formula.fills
    lines, columns = range(area.top, area.bottom + 1), range(area.left, area.right + 1)
    if len(lines) * len(columns) > len(cells):
        return [place for place in cells if place[0] == tab and area.holds(*place[1:])]
    return [(tab, line, at) for line in lines for at in columns if (tab, line, at) in cells]


class _Cells:
    """A set of cells that can be asked quickly about an area."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._lines: dict[str, dict[int, list[int]]] = {}  # By tab and column, in rising order.
        for place in places:
            self.add(place)

    def add(self, place: Place) -> None:
        tab, line, column = place
        insort(self._lines.setdefault(tab, {}).setdefault(column, []), line)

    def any_in(self, tab: str, area: Area) -> bool:
        by_column, across = self._lines.get(tab, {}), range(area.left, area.right + 1)
        for column in across if len(across) < len(by_column) else by_column:
            if column in across and (lines := by_column.get(column)):
                place = bisect_left(lines, area.top)
                if place < len(lines) and lines[place] <= area.bottom:
                    return True
        return False
