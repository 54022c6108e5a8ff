"""CSV and TSV, kept field by field as they were written.

The csv module cannot serve: it forgets which fields were quoted, and where it reads
`"$PYTHON" train.py` it drops the quotes.
"""

import codecs
import math
import re
from collections.abc import Iterator
from itertools import islice

from orchestrator.sheet.grid import Changes, Unreadable, gather, letters
from orchestrator.sheet.numerals import is_numeral
from orchestrator.sheet.records import Value
from orchestrator.sheet.separators import find_separator

_LONE = "\n"  # Separates nothing within a line: the sheet has one column.

# The first that fits is taken, as the best guess can change with an edit. Latin-1 fits anything,
# and gives the bytes of any other code page back unharmed.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]

_PREAMBLE = re.compile(r'\ufeff*(?:"?sep=([^\w"\r\n])"?[,;\t]*(?:\r\n|\n|\r))?', re.IGNORECASE)
_QUOTED = re.compile(r' *"((?:[^"]++|"")*+)" *')
_NEEDS_QUOTES = re.compile(r'[\t;,|"\r\n]')

Record = tuple[list[str], str]  # A line's fields as written, and its line end.


class Delimited:
    """A text file of separated values."""

    def __init__(self, data: bytes, usual_separator: str) -> None:
        text, self._encoding = _decode(data)
        _, declared, self._text = _PREAMBLE.split(text, maxsplit=1)
        self._preamble = text[: len(text) - len(self._text)]
        self._split_at = declared or find_separator(self._text) or _LONE
        self.separator = usual_separator if self._split_at == _LONE else self._split_at
        self.grid = gather(_rows(self._text, self._split_at))
        last = self._text[self._text.rfind("\n") + 1 :].rpartition("\r")[2]
        widest = max(map(len, self.grid.values()), default=0)
        self.breaks_off = bool(last) and last.count(self._split_at) + 1 < widest

    def width(self, header: int) -> int:
        fields, _ = next(islice(_records(self._text, self._split_at), header - 1, None))
        return len(fields)

    def edited(self, changes: Changes) -> bytes:
        records = list(_records(self._text, self._split_at))
        if changes.added:
            self._widen(records, changes)
        for number, cells in changes.cells.items():
            fields, _ = records[number - 1]
            _pad(fields, max(cells) + 1)
            for column, value in cells.items():
                fields[column] = field(spell(value, changes.decimal), self.separator)
        text = "".join(self.separator.join(fields) + end for fields, end in records)
        return (self._preamble + text).encode(self._encoding, errors="replace")

    def _widen(self, records: list[Record], changes: Changes) -> None:
        """Makes room for new columns, so that a rectangular file stays so."""
        if self._split_at == _LONE:
            for fields, _ in records[changes.header - 1 :]:
                if self.separator in fields[0] and not _QUOTED.fullmatch(fields[0]):
                    fields[0] = _quote(fields[0])
        full = len(records[changes.header - 1][0])
        for number in changes.lines:
            fields, _ = records[number - 1]
            if len(fields) >= full:
                _pad(fields, max(changes.added) + 1)


def spell(value: Value | None, decimal: str = ".") -> str:
    """A value as text that no spreadsheet takes for a formula."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value).replace(".", decimal)
    text = value.replace("\0", "").strip()
    return f"'{text}" if text.startswith(tuple("=+-@")) and not is_numeral(text) else text


def field(text: str, separator: str) -> str:
    bare = separator not in text and (not _NEEDS_QUOTES.search(text) or is_numeral(text))
    return text if bare else _quote(text)


def _decode(data: bytes) -> tuple[str, str]:
    """The text, and the codec that gives the same bytes back."""
    if data.isascii() and b"\0" not in data:
        return data.decode(), "utf_8"  # Spares most sheets the import.
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
    if "\0" in str(match):
        raise Unreadable("it is not text, or was only partly saved. Save it as CSV UTF-8.")
    # Python's utf_16 would write this machine's byte order, so the mark is kept as a character.
    codec = "utf_16_be" if data.startswith(codecs.BOM_UTF16_BE) else match.encoding
    return "\ufeff" * match.bom + str(match), "utf_16_le" if codec == "utf_16" else codec


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    for number, (fields, _) in enumerate(_records(text, separator), 1):
        texts = list(map(str.strip, fields))
        if '"' in "".join(fields):
            for column, written in enumerate(texts):
                if written.startswith('"'):
                    texts[column] = _unquote(written, number, column)
        yield number, texts


def _records(text: str, separator: str) -> Iterator[Record]:
    """Splits at separators and line ends, except inside a field that is quoted as a whole."""
    mark = "" if separator == _LONE else re.escape(separator)
    one = rf' *"(?:[^"]++|"")*+" *(?=[{mark}\r\n]|\Z)|[^{mark}\r\n]*+'
    more = rf"(?:{mark}(?:{one}))*+" if mark else ""
    record = re.compile(rf'(?!\Z)([^"\r\n]*+(?!")|(?:{one}){more})(\r\n|\n|\r|\Z)')
    after_separator = re.compile(rf"{re.escape(separator)}({one})")
    for found in record.finditer(text):
        line, end = found.groups()
        if '"' in line:
            yield after_separator.findall(separator + line), end
        else:
            yield line.split(separator), end


def _unquote(text: str, number: int, column: int) -> str:
    if quoted := _QUOTED.fullmatch(text):
        return quoted[1].replace('""', '"').replace("\r\n", "\n").strip()
    if text.count('"') % 2:
        raise Unreadable(
            f"line {number}, column {letters(column)}: a quote opens and never closes."
            ' Close it, and write a quote inside the cell as "".'
        )
    return text


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _pad(fields: list[str], width: int) -> None:
    fields += [""] * (width - len(fields))
