"""New files made from a table of values."""

import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from orchestrator.model.errors import InputError
from orchestrator.sheet.cells import Value, letters
from orchestrator.sheet.delimited import field, spell

Table = Sequence[Sequence[Value | None]]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Value | None]]) -> None:
    """Writes a .csv, .tsv or .xlsx file. None and NaN are empty cells; no text is a formula."""
    suffix = path.suffix.lower()
    if suffix not in {*_SEPARATORS, ".xlsx"}:
        raise InputError(f"{path}: a table is written as .csv, .tsv or .xlsx. Use one of these.")
    table = [[None if _is_nan(value) else value for value in row] for row in rows]
    try:
        path.write_bytes(table_bytes(suffix, [header, *table]))
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None


def table_bytes(suffix: str, table: Table) -> bytes:
    if suffix == ".xlsx":
        return _workbook_bytes(table)
    separator = _SEPARATORS[suffix]
    lines = (separator.join(field(spell(value), separator) for value in row) for row in table)
    text = "".join(f"{line}\n" for line in lines)
    # Excel needs the byte-order mark to see UTF-8. Other tools are happier without it.
    return text.encode("ascii" if text.isascii() else "utf_8_sig", errors="replace")


def _workbook_bytes(table: Table) -> bytes:
    from openpyxl import Workbook

    from orchestrator.sheet.xlsx.cells import storable

    workbook = Workbook()
    tab = workbook.worksheets[0]
    tab.title, tab.freeze_panes = "runs", "A2"
    for number, row in enumerate(table, 1):
        for column, value in enumerate(row, 1):
            cell = tab.cell(number, column, None if value is None else storable(value))
            if isinstance(cell.value, str):
                cell.data_type = "s"  # openpyxl takes a leading = for a formula.
    for column, name in enumerate(table[0]):
        tab.column_dimensions[letters(column)].width = max(10, len(str(name)) + 2)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _is_nan(value: Value | None) -> bool:
    return isinstance(value, float) and math.isnan(value)
