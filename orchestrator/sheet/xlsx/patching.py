"""Changes to a tab's cells, and to the ranges that must grow with them."""

import math
import re

from msgspec.structs import replace

from orchestrator.sheet.cells import Changes, UnsafeEdit, Value, letters
from orchestrator.sheet.xlsx.package import (
    Area,
    Element,
    add_child,
    cells_of,
    merged_areas,
    rows_of,
)

# The elements that the file format puts before calcPr. Excel rejects any other order.
_BEFORE_CALCULATION = ["sheets", "functionGroups", "externalReferences", "definedNames"]
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LONGEST_TEXT = 32_767


def check_harmless(tab: Element, changes: Changes) -> None:
    """Raises UnsafeEdit if the changes would undo something that the user built."""
    if any(lock.get("sheet") in {"1", "true"} for lock in tab.iterchildren("{*}sheetProtection")):
        raise UnsafeEdit("the tab is protected")
    arrays = [Area.of(formula) for formula in tab.iter("{*}f") if formula.get("t") == "array"]
    for area in merged_areas(tab) + arrays:
        for line in range(area.top, min(area.bottom, max(changes.cells)) + 1):
            if any(area.holds(line, column) for column in changes.cells.get(line, ())):
                raise UnsafeEdit(f"{area} is merged, or filled by one formula")


def patch_cells(tab: Element, changes: Changes) -> None:
    for number, row in rows_of(tab):
        if number in changes.cells:
            _patch_row(row, number, changes.cells[number])
        if number == changes.header:
            _style_new_headers(row, changes)
    for extent in tab.iterchildren("{*}dimension"):
        area = Area.of(extent)
        extent.set("ref", str(replace(area, right=max([area.right, *changes.added]))))


def widen_filter(owner: Element, changes: Changes) -> None:
    """Extends a filter over the new columns, so that sorting by it moves them too."""
    for auto_filter in owner.iterchildren("{*}autoFilter"):
        _widen(auto_filter, changes)


def widen_table(table: Element, changes: Changes) -> None:
    columns = table.find("{*}tableColumns")
    if columns is None or not _widen(table, changes):
        return
    widen_filter(table, changes)
    first = max(int(column.get("id", "0")) for column in columns) + 1
    for number, name in enumerate(changes.added.values(), first):
        add_child(columns, "tableColumn", id=str(number), name=name)
    columns.set("count", str(len(columns)))


def recalculate_on_opening(book: Element) -> None:
    """Has Excel recalculate, since formulas that read result columns have lost their values."""
    calculation = book.find("{*}calcPr")
    if calculation is None:
        *_, previous = book.iterchildren(*(f"{{*}}{name}" for name in _BEFORE_CALCULATION))
        calculation = add_child(book, "calcPr")
        previous.addnext(calculation)
    calculation.set("fullCalcOnLoad", "1")


def drop_computed_value(cell: Element) -> None:
    """A formula stays, and is read as one that has no value until a spreadsheet computes it."""
    values = [*cell.iterchildren("{*}v", "{*}is")]
    # One that gave an empty text stays an empty cell, or a spare line of formulas would be a run.
    if any(value.text or len(value) for value in values):
        cell.attrib.pop("t", "")
    cell.attrib.pop("vm", "")  # It points at more about the value, such as an error's kind.
    for value in values:
        cell.remove(value)


def _patch_row(row: Element, number: int, values: dict[int, Value | None]) -> None:
    cells = dict(cells_of(row))
    for column, value in values.items():
        if column not in cells:
            cells[column] = add_child(row, "c")
        elif cells[column].find("{*}f") is not None:
            raise UnsafeEdit(f"{letters(column)}{number} holds a formula")
        _set_value(cells[column], value)
    for column in sorted(cells, reverse=True):
        cells[column].set("r", f"{letters(column)}{number}")
        row.insert(0, cells[column])
    row.attrib.pop("spans", "")  # An optional hint of which columns are filled.


def _set_value(cell: Element, value: Value | None) -> None:
    """Replaces a cell's content and keeps its format. Text is stored as text, never a formula."""
    del cell[:]
    cell.attrib.pop("t", "")
    if value is None:
        return
    value = storable(value)
    if isinstance(value, str):
        cell.set("t", "inlineStr")
        add_child(add_child(cell, "is"), "t").text = value
    else:
        add_child(cell, "v").text = str(value)


def storable(value: Value) -> Value:
    """The nearest value that a workbook can hold."""
    if isinstance(value, str):
        return _NOT_XML.sub("", value).strip()[:_LONGEST_TEXT]
    if isinstance(value, bool) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return int(value) if isinstance(value, int) else float(value)


def _style_new_headers(row: Element, changes: Changes) -> None:
    style = None
    for column, cell in cells_of(row):
        if column not in changes.added:
            style = cell.get("s")
        elif style:
            cell.set("s", style)


def _widen(element: Element, changes: Changes) -> bool:
    """Grows a range that starts at the header and ends just before the new columns."""
    area = Area.of(element)
    adjoins = area.top == changes.header and area.right + 1 == min(changes.added, default=None)
    if adjoins:
        element.set("ref", str(replace(area, right=max(changes.added))))
    return adjoins
