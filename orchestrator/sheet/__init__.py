"""The user's sheet: read into values, and written back with everything else intact."""

from orchestrator.sheet.cells import Cell, Copy, Delayed, Edits, Line, Sheet, Skip, Spelling, Value
from orchestrator.sheet.layout import CHOOSE_HEADER, column_name
from orchestrator.sheet.reading import read_sheet
from orchestrator.sheet.values import canonical, parse_value
from orchestrator.sheet.writing import (
    append_lines,
    replace_sheet,
    results_beside,
    write_back,
    write_table,
)

__all__ = [
    "CHOOSE_HEADER",
    "Cell",
    "Copy",
    "Delayed",
    "Edits",
    "Line",
    "Sheet",
    "Skip",
    "Spelling",
    "Value",
    "append_lines",
    "canonical",
    "column_name",
    "parse_value",
    "read_sheet",
    "replace_sheet",
    "results_beside",
    "write_back",
    "write_table",
]
