"""New rows below a tab's last, each a copy of an existing row with its formats and formulas."""

import re
from copy import deepcopy

from msgspec.structs import replace
from openpyxl.formula.translate import Translator

from orchestrator.sheet.cells import Additions, Changes, UnsafeEdit, Value, letters
from orchestrator.sheet.xlsx import patching
from orchestrator.sheet.xlsx.package import Area, Element, cells_of, merged_areas, rows_of


def append_rows(tab: Element, tables: list[Element], additions: Additions, first: int) -> None:
    """The rows go below any totals, since moving a row would break the formulas that name it."""
    rows = dict(rows_of(tab))
    new = dict(enumerate(additions.copies, first))
    changes = Changes(additions.header, [], {}, {n: cells for n, (_, cells) in new.items()}, ".")
    patching.check_harmless(tab, changes)
    for number, (source, cells) in new.items():
        row = _copied(tab, rows, source, number, cells)
        rows[max(above for above in rows if above < number)].addnext(row)
        if (blank := rows.get(number)) is not None:
            next(blank.iterancestors()).remove(blank)
        rows[number] = row
    patching.patch_cells(tab, changes)
    filters = [found for owner in (tab, *tables) for found in owner.iterchildren("{*}autoFilter")]
    for element in (*tab.iterchildren("{*}dimension"), *tables, *filters):
        area = Area.of(element)
        has_totals = element.get("totalsRowCount", "0") != "0"
        if area.top <= additions.header and area.bottom >= first - 1 and not has_totals:
            element.set("ref", str(replace(area, bottom=max(area.bottom, *new))))


def _copied(
    tab: Element, rows: dict[int, Element], source: int, number: int, new: dict[int, Value | None]
) -> Element:
    row = deepcopy(rows[source])
    row.set("r", str(number))
    row.attrib.pop("hidden", "")
    cells = dict(cells_of(row))
    for area in merged_areas(tab):  # A cell that is merged down is stored in its top row only.
        if area.top < source <= area.bottom and area.top in rows:
            cells |= {c: deepcopy(cell) for c, cell in cells_of(rows[area.top]) if c == area.left}
    row[:] = [cells[column] for column in sorted(cells)]
    formulas = {}
    for column, cell in cells.items():
        cell.set("r", address := f"{letters(column)}{number}")
        if column in new:
            del cell[:]
        elif (formula := cell.find("{*}f")) is not None:
            text, origin = _formula(tab, formula, f"{letters(column)}{source}")
            formula.attrib.clear()
            moved = Translator(text, origin).translate_formula(address)
            formula.text = formulas[column] = moved.removeprefix("=")
    for column in _outdated(formulas, set(new), number):
        cells[column][:] = cells[column].findall("{*}f")
        cells[column].attrib.pop("t", "")
    return row


def _formula(tab: Element, formula: Element, address: str) -> tuple[str, str]:
    """A formula, and the cell that it was written for. A filled-down one is stored only once."""
    if formula.get("t") == "array":
        raise UnsafeEdit(f"{address} holds an array formula")
    if formula.text:
        return f"={formula.text}", address
    for other in tab.iter("{*}f"):
        if other.text and other.get("si") == formula.get("si"):
            return f"={other.text}", next(other.iterancestors()).get("r", address)
    raise UnsafeEdit(f"{address} holds an empty formula")


def _outdated(formulas: dict[int, str], changed: set[int], number: int) -> set[int]:
    """The formulas that may read a changed cell, or another row, so that their values are old."""
    outdated: set[int] = set()
    while True:
        names = "|".join(map(letters, changed | outdated))
        reads = re.compile(rf"[:\[]|ROW\(|\b(?:{names}){number}\b|[A-Z](?!{number}\b)\d+\b(?!\()")
        found = {column for column, text in formulas.items() if reads.search(text)}
        if found == outdated:
            return outdated
        outdated = found
