"""Workbooks, patched inside their zip: saving through openpyxl would drop computed values."""

from orchestrator.sheet.xlsx.workbook import Workbook

__all__ = ["Workbook"]
