"""One view of a row (view.py), which status, the sheet, exports and fits all use."""
