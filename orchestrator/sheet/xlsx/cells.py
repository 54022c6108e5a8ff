"""One cell's XML: read as the text that a CSV would hold, or set to a value."""

import math
import re
from datetime import datetime, timedelta

from orchestrator.sheet.cells import Value
from orchestrator.sheet.values import format_duration
from orchestrator.sheet.xlsx.package import Element, Package, add_child

_BUILT_IN_CALENDAR = {*range(14, 23), *range(27, 37), *range(45, 48), *range(50, 59)}
_FORMAT_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]', re.IGNORECASE)
_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2})_")
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LONGEST_TEXT = 32_767
_LONGEST_DURATION = 1_000  # Days. A larger number in a calendar format is a date.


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
                return format_duration(seconds)
            return str(self._epoch + timedelta(seconds=seconds)).removesuffix(" 00:00:00")
        if stored.isdigit():
            return stored
        # Excel stores 0.0003 as 2.9999999999999997E-4, and shows 15 digits of what it computes.
        return f"{float(stored):.15g}" if computed else repr(float(stored)).removesuffix(".0")


def set_value(cell: Element, value: Value | None) -> None:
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
