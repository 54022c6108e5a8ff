"""Sheets as people keep them: read into values, and written back with everything else intact."""

from orchestrator.sheet.export import write_table
from orchestrator.sheet.header import column_name
from orchestrator.sheet.reading import read_sheet
from orchestrator.sheet.records import Cell, Column, Delayed, Edits, Line, Sheet, Value
from orchestrator.sheet.values import canonical, parse_value
from orchestrator.sheet.writing import write_back

__all__ = [
    "Cell",
    "Column",
    "Delayed",
    "Edits",
    "Line",
    "Sheet",
    "Value",
    "canonical",
    "column_name",
    "parse_value",
    "read_sheet",
    "write_back",
    "write_table",
]
