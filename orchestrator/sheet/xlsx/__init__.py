"""Excel workbooks: finds the tab that holds the runs, reads it and edits it.

The XML is patched in place, because saving through openpyxl would lose charts and computed values.
"""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from datetime import datetime, timedelta
from zipfile import BadZipFile

from lxml.etree import XMLSyntaxError

from orchestrator.model.units import clock_time
from orchestrator.sheet.cells import (
    HEADER_WITHIN,
    MAX_COLUMNS,
    MAX_EMPTY_ELEMENTS,
    Additions,
    Changes,
    Grid,
    Unreadable,
    UnsafeEdit,
    build_grid,
    check_size,
    letters,
)
from orchestrator.sheet.layout import SUMMARY_LABELS, find_header
from orchestrator.sheet.values import is_numeral
from orchestrator.sheet.xlsx import patching
from orchestrator.sheet.xlsx.package import Element, Package, cells_of, merged_areas, parse, rows_of

_TAB_NAMES = {"runs", "sweep"}
_SUMMARY = re.compile(
    r"(?:_xlfn\.)?(?:SUM|SUBTOTAL|AVERAGE|MEDIAN|MIN|MAX|COUNTA?|STDEV[.SP]*)"
    r"\((?:\d+,)?\$?([A-Z]+)\$?\d+:\$?\1\$?\d+\)"
)
_FORMULA_TAG = re.compile(rb"[<:]f[ />]")
_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, RuntimeError)
_RELATION_ID = "}id"
_NEVER_CALCULATED = "124519"  # The calcId that openpyxl and XlsxWriter write.

_BUILT_IN_CALENDAR = {*range(14, 23), *range(27, 37), *range(45, 48), *range(50, 59)}
_FORMAT_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]', re.IGNORECASE)
_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2})_")
_LONGEST_DURATION = 1_000  # Days. A larger number in a calendar format is a date.


class Workbook:
    """An .xlsx or .xlsm file."""

    separator = ""
    breaks_off = False
    code_page: str | None = None

    def __init__(self, data: bytes, title: str | None) -> None:
        with _reporting_damage():
            self._package = Package(data)
            (self._book_name,) = self._package.related("", "officeDocument").values()
            self._book = self._package.parse(self._book_name)
            self._cells = CellReader(self._package, self._book_name, self._book)
            self._empty_elements = 0  # In the tabs read so far.
            self._tab_name, self._tab, self.grid, self.footers = self._find_tab(title)
            parts = self._tabs()
            self.tabs = tuple(sorted(parts, key=lambda each: parts[each] != self._tab_name))

    def width(self, header: int) -> int:
        return max(map(len, self.grid.values()))

    def edited(self, changes: Changes) -> bytes:
        with _reporting_damage():
            parts, tab, tables = self._parts_to_edit()
            patching.check_harmless(tab, changes)
            patching.patch_cells(tab, changes)
            patching.widen_filter(tab, changes)
            for table in tables:
                patching.widen_table(table, changes)
            runs = set(changes.lines)
            for (name, line, column), cell in self._outdated(changes, parts).items():
                if name == self._tab_name and column in changes.inputs and line in runs:
                    raise UnsafeEdit(f"the setting in {letters(column)}{line} reads a result")
                patching.drop_computed_value(cell)
            return self._package.with_parts(parts)

    def outdated(self, changes: Changes) -> Collection[tuple[int, int]]:
        with _reporting_damage():
            found = self._outdated(changes, {self._tab_name: self._tab})
        return {(line, column) for name, line, column in found if name == self._tab_name}

    def _outdated(
        self, changes: Changes, parts: dict[str, Element]
    ) -> dict[tuple[str, int, int], Element]:
        """By part, line and column, the formulas that read a change. Their tabs join `parts`."""
        package, names = self._package, {t.lower(): n for t, n in self._tabs(hidden=True).items()}
        computing = [title for title, n in names.items() if _FORMULA_TAG.search(package.read(n))]
        if not computing:
            return {}
        from orchestrator.sheet.xlsx.formulas import Formulas

        def part(name: str) -> Element:
            return parts[name] if name in parts else package.parse(name)

        tabs = {title: part(names[title]) for title in computing}
        tables = {t: [*map(part, package.related(n, "table").values())] for t, n in names.items()}
        own = next(title for title, name in names.items() if name == self._tab_name)
        changed = ((own, line, column) for line, cells in changes.cells.items() for column in cells)
        found = Formulas(self._book, tabs, tables).outdated(changed)
        parts |= {names[title]: tabs[title] for title, _, _ in found}
        return {(names[title], line, column): cell for (title, line, column), cell in found.items()}

    def extended(self, additions: Additions) -> bytes:
        from orchestrator.sheet.xlsx.appending import append_rows

        with _reporting_damage():
            parts, tab, tables = self._parts_to_edit()
            append_rows(tab, tables, additions, first=max(self.grid | self.footers) + 1)
            return self._package.with_parts(parts)

    def _parts_to_edit(self) -> tuple[dict[str, Element], Element, list[Element]]:
        """Copies of the parts by name, and among them the tab and its tables."""
        if any(name.startswith("_xmlsignatures/") for name in self._package.names):
            raise UnsafeEdit("the workbook is signed")
        tab, book = deepcopy(self._tab), deepcopy(self._book)
        patching.recalculate_on_opening(book)
        names = self._package.related(self._tab_name, "table").values()
        tables = {name: self._package.parse(name) for name in names}
        return {self._tab_name: tab, self._book_name: book} | tables, tab, list(tables.values())

    def _find_tab(self, chosen: str | None) -> tuple[str, Element, Grid, Grid]:
        """The chosen tab, else `runs` or `sweep`, else the first with runs, a table, or anything.

        Never the active tab: that changes whenever somebody looks at another and saves.
        """
        tabs = self._tabs()
        wanted = {chosen.strip().lower()} if chosen else _TAB_NAMES
        named = [name for title, name in tabs.items() if title.strip().lower() in wanted]
        if chosen and not named:
            titles = ", ".join(f'"{title}"' for title in tabs)
            raise Unreadable(f'it shows no tab "{chosen}". Set `tab` to one of {titles}.')
        others = []
        for name in named[:1] or tabs.values():
            tab, grid, footers = self._read_tab(name)
            if _is_table(grid) and _has_runs(grid):
                return name, tab, grid, footers
            others.append((name, tab, grid, footers))
        return max(others, key=lambda other: (_is_table(other[2]), bool(other[2])))

    def _tabs(self, *, hidden: bool = False) -> dict[str, str]:
        parts = self._package.related(self._book_name, "worksheet")
        return {
            tab.get("name", ""): parts[str(value)]
            for tab in self._book.iterfind("{*}sheets/{*}sheet")
            for key, value in tab.items()
            if str(key).endswith(_RELATION_ID)
            and value in parts
            and (hidden or tab.get("state", "visible") == "visible")
        }

    def _read_tab(self, name: str) -> tuple[Element, Grid, Grid]:
        """A tab, its grid and its footers."""
        xml = self._package.read(name)
        self._check_size(xml)
        tab = parse(xml)
        self._drop_uncomputed_zeros(tab)
        grid = build_grid((number, self._texts(row)) for number, row in rows_of(tab))
        summing = _summing_rows(tab)
        footers = {
            number: grid.pop(number)
            for number, row in (rows_of(tab) if summing else ())
            if row in summing and number in grid and not self._holds_settings(row)
        }
        _fill_merged_down(tab, grid)
        return tab, grid, footers

    def _check_size(self, xml: bytes) -> None:
        """Refuses an outsize tab by counting tags, as parsing it would take gigabytes."""
        check_size(xml.count(b"</v></c></row>") + xml.count(b"</is></c></row>") - HEADER_WITHIN, 1)
        elements = xml.count(b"<") - xml.count(b"</")
        values = xml.count(b"v></") + xml.count(b"t></")
        self._empty_elements += max(0, elements - 3 * values)  # A filled cell has up to three.
        if self._empty_elements > MAX_EMPTY_ELEMENTS:
            raise Unreadable(
                f"it stores more than {MAX_EMPTY_ELEMENTS:,} empty rows and cells."
                " Copy the table of runs to a workbook of its own."
            )

    def _holds_settings(self, row: Element) -> bool:
        """Whether more than a label was typed beside a row's formulas, as on a run's row."""
        cells = (cell for _, cell in cells_of(row) if cell.find("{*}f") is None)
        typed = list(filter(None, map(self._cells.text, cells)))
        return any(map(is_numeral, typed)) or (len(typed) > 1 and typed[0] not in SUMMARY_LABELS)

    def _texts(self, row: Element) -> list[str]:
        texts: list[str] = []
        for column, cell in cells_of(row):
            if text := self._cells.text(cell):
                texts += [""] * (min(column, MAX_COLUMNS) - len(texts))
                texts.append(text)
        return texts

    def _drop_uncomputed_zeros(self, tab: Element) -> None:
        """XlsxWriter, which pandas uses, stores 0 as the value of every formula."""
        if any(c.get("calcId") == _NEVER_CALCULATED for c in self._book.iter("{*}calcPr")):
            values = [v for formula in tab.iter("{*}f") for v in formula.itersiblings("{*}v")]
            if all(value.text == "0" for value in values):
                for value in values:
                    value.text = None


class CellReader:
    """Reads cells, with the shared strings and date formats that they refer to."""

    def __init__(self, package: Package, book_name: str, book: Element) -> None:
        self._strings = [
            _rich_text(string)
            for name in package.related(book_name, "sharedStrings").values()
            for string in package.parse(name).iterchildren("{*}si")
        ]
        self._calendar_styles = {
            style
            for name in package.related(book_name, "styles").values()
            for style in _calendar_styles(package.parse(name))
        }
        from_1904 = any(p.get("date1904") in {"1", "true"} for p in book.iter("{*}workbookPr"))
        self._epoch = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 30)

    def text(self, cell: Element) -> str:
        kind = cell.get("t", "n")
        formula, stored = None, ""
        for child in cell:
            match str(child.tag).rpartition("}")[2]:
                case "v":
                    stored = child.text or ""
                case "f":
                    formula = child.text or "…"  # A filled-down formula is stored only once.
                case "is":
                    stored = _rich_text(child)
        if not stored:
            return f"={formula}" if formula and kind != "str" else ""
        if kind == "n":
            return self._number(stored, cell.get("s", "0"), computed=formula is not None)
        if kind == "s":
            return self._strings[int(stored)]
        if kind == "b":
            return "FALSE" if stored in {"0", "false"} else "TRUE"
        return stored.strip()

    def _number(self, stored: str, style: str, *, computed: bool) -> str:
        if style in self._calendar_styles and 0 <= (days := float(stored)) < 1e6:
            seconds = round(days * 86_400)
            if days < _LONGEST_DURATION:
                return clock_time(seconds)
            return str(self._epoch + timedelta(seconds=seconds)).removesuffix(" 00:00:00")
        if stored.isdigit():
            return stored
        # Excel stores 0.0003 as 2.9999999999999997E-4, and shows 15 digits of what it computes.
        return f"{float(stored):.15g}" if computed else repr(float(stored)).removesuffix(".0")


def _rich_text(string: Element) -> str:
    runs = [*string.iterchildren("{*}t"), *string.iterfind("{*}r/{*}t")]
    text = "".join(run.text or "" for run in runs)
    return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text).replace("\r\n", "\n").strip()


def _calendar_styles(styles: Element) -> list[str]:
    """The styles that show a number as a date or a time."""
    calendar = {str(number): True for number in _BUILT_IN_CALENDAR}
    for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
        code = _FORMAT_LITERALS.sub("", custom.get("formatCode", "")).lower()
        calendar[custom.get("numFmtId", "")] = any(letter in code for letter in "ymdhs")
    formats = (style.get("numFmtId", "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return [str(index) for index, number in enumerate(formats) if calendar.get(number)]


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """Catches what reading a cut-off or foreign zip raises, from its directory to a cell."""
    try:
        yield
    except (*_ZIP_ERRORS, XMLSyntaxError, LookupError, ValueError):
        raise Unreadable("it is not a complete Excel workbook. Save it again as .xlsx.") from None


def _summing_rows(tab: Element) -> set[Element | None]:
    """The rows in which a cell sums up its own column."""
    cells = (
        (formula.getparent(), _SUMMARY.fullmatch(formula.text or ""))
        for formula in tab.iter("{*}f")
    )
    return {
        cell.getparent()
        for cell, summary in cells
        if cell is not None and summary and cell.get("r", "").rstrip("0123456789") == summary[1]
    }


def _has_runs(grid: Grid) -> bool:
    """Whether a table has numbers or commands, unlike a table of notes."""
    texts = (text for line in grid.values() for text in line)
    return any(is_numeral(text) or text.lower() == "command" for text in texts)


def _is_table(grid: Grid) -> bool:
    """Tells a table of runs from a cover page of notes."""
    header = find_header(grid)
    if header is None or header == max(grid):
        return False
    names = [text.lower() for text in grid[header] if text]
    return len(names) > 1 or names == ["command"]


def _fill_merged_down(tab: Element, grid: Grid) -> None:
    """A cell merged down over several runs, such as one model's seeds, belongs to each."""
    header = find_header(grid) or 0
    for area in merged_areas(tab):
        shown = grid.get(area.top, [])[area.left : area.left + 1]
        if area.top > header and area.left == area.right and any(shown):
            for line in filter(grid.__contains__, range(area.top + 1, area.bottom + 1)):
                grid[line] += [""] * (area.left + 1 - len(grid[line]))
                grid[line][area.left] = shown[0]
