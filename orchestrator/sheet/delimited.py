"""CSV and TSV files, parsed so that each untouched field is written back exactly as it was.

The csv module does not fit: it forgets which fields were quoted, and drops the quotes from
`"$PYTHON" train.py`. Nor does csv.Sniffer, which picks the most regular character, and so is misled
by decimal commas, a title or a column of shell commands.
"""

import codecs
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from orchestrator.sheet.cells import (
    HEADER_WITHIN,
    MAX_FIELDS,
    Additions,
    Changes,
    Grid,
    Unreadable,
    UnsafeEdit,
    Value,
    build_grid,
    check_size,
    letters,
)
from orchestrator.sheet.layout import find_header
from orchestrator.sheet.values import is_numeral

_ONE_COLUMN = "\n"  # The separator of a one-column sheet: it never occurs within a line.

_BYTE_ORDERS = {codecs.BOM_UTF16_LE: "utf_16_le", codecs.BOM_UTF16_BE: "utf_16_be"}

_PREAMBLE = re.compile(r'\ufeff*(?:"?sep=([^\w"\r\n])"?[,;\t]*(?:\r\n|\n|\r))?', re.IGNORECASE)
_QUOTED = re.compile(r' *"((?:[^"]++|"")*+)" *')
_NEEDS_QUOTES = re.compile(r'[\t;,|"\r\n]')

_CANDIDATES = "\t;,|"  # Separators. A tie goes to the first, the least likely inside a cell.
_SAMPLE = 32_000  # Characters from which the separator is found.
_QUOTED_FIELD = re.compile(r'(?<![^\t;,|\r\n]) *+"((?:[^"]++|"")*+)"(?= *(?:[\t;,|\r\n]|\Z))')
_MASK = str.maketrans(dict.fromkeys(f"{_CANDIDATES}\r\n", "_"))


class Delimited:
    """A text file of separated values."""

    tabs: tuple[str, ...] = ()

    def __init__(self, data: bytes, usual_separator: str, encoding: str | None) -> None:
        self._data, self._codec = data, _BYTE_ORDERS.get(data[:2], "utf_8")
        self.code_page: str | None = None
        try:
            text = data.decode(self._codec)
        except UnicodeDecodeError:
            text, self._codec = _decode_code_page(data, encoding)
            self.code_page = self._codec
        if "\0" in text:
            raise Unreadable("it is not text, or was only partly saved. Save it as CSV UTF-8.")
        _, declared, self._text = _PREAMBLE.split(text, maxsplit=1)
        self._preamble = text[: len(text) - len(self._text)]
        self._split_at = declared or _find_separator(self._text) or _ONE_COLUMN
        self.separator = usual_separator if self._split_at == _ONE_COLUMN else self._split_at
        self.grid = build_grid(_rows(self._text, self._split_at))
        self.footers: Grid = {}
        last = self._text[self._text.rfind("\n") + 1 :].rpartition("\r")[2]
        widest = max(map(len, self.grid.values()), default=0)
        self.breaks_off = bool(last) and last.count(self._split_at) + 1 < widest

    def width(self, header: int) -> int:
        line, _ = next(islice(_records(self._text, self._split_at), header - 1, None))
        return len(_fields(line, self._split_at))

    def edited(self, changes: Changes) -> bytes:
        full = self.width(changes.header)
        widened = set(changes.lines) if changes.added else set()
        becomes_a_table = bool(changes.added) and self._split_at == _ONE_COLUMN
        written = [self._preamble]
        for number, (line, end) in enumerate(_records(self._text, self._split_at), 1):
            gains_separators = becomes_a_table and number >= changes.header
            if gains_separators or number in widened or number in changes.cells:
                fields = _fields(line, self._split_at)
                if gains_separators and self.separator in line and not _QUOTED.fullmatch(line):
                    fields = [_quote(line)]
                if number in widened and len(fields) >= full:  # A rectangular file stays so.
                    _pad(fields, max(changes.added) + 1)
                written += [self._line(fields, changes.cells.get(number, {}), changes.decimal), end]
            else:
                written += [line, end]
        return self._encode("".join(written))

    def outdated(self, changes: Changes) -> set[tuple[int, int]]:
        return set()

    def extended(self, additions: Additions) -> bytes:
        records = list(_records(self._text, self._split_at))
        lines, line_end = list(map("".join, records)), records[additions.header - 1][1]
        new = [
            self._line(_fields(records[number - 1][0], self._split_at), cells, additions.decimal)
            for number, cells in additions.copies
        ]
        lines[additions.last - 1] = line_end.join([records[additions.last - 1][0], *new, ""])
        return self._encode(self._preamble + "".join(lines))

    def _encode(self, text: str) -> bytes:
        # Some East Asian code pages have two spellings of one character, and Python writes one.
        if (self._preamble + self._text).encode(self._codec, errors="replace") != self._data:
            raise UnsafeEdit(f"some of its characters cannot be written back in {self._codec}")
        return text.encode(self._codec, errors="replace")

    def _line(self, fields: list[str], cells: dict[int, Value | None], decimal: str) -> str:
        for column, value in cells.items():
            _pad(fields, column + 1)
            fields[column] = quote_if_needed(cell_text(value, decimal), self.separator)
        return self.separator.join(fields)


def cell_text(value: Value | None, decimal: str = ".") -> str:
    """A value as text that no spreadsheet takes for a formula."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value).replace(".", decimal)
    text = value.replace("\0", "").strip()
    return f"'{text}" if text.startswith(tuple("=+-@")) and not is_numeral(text) else text


def quote_if_needed(text: str, separator: str) -> str:
    bare = separator not in text and (not _NEEDS_QUOTES.search(text) or is_numeral(text))
    return text if bare else _quote(text)


def _decode_code_page(data: bytes, encoding: str | None) -> tuple[str, str]:
    """The text of a file that is not Unicode, and its encoding.

    chardetng judges only the bytes in and around letters that are not ASCII, so the results that
    are written back cannot change how a cell is read. Its `tld` lets Windows-1252 win in doubt.
    """
    try:
        if not encoding:
            from chardetng_py import detect

            encoding = detect(data, tld=b"de")
        return data.decode(encoding), encoding
    except (UnicodeError, ImportError):
        raise Unreadable(
            f"it is not {f'in {encoding} or ' if encoding else ''}Unicode. Save it as CSV UTF-8, or"
            ' name its encoding at the top of its config, as in encoding = "cp932".'
        ) from None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    mark = re.escape(separator)
    blank = re.compile(rf'(?:[\s{mark}]++|"\s*+"(?= *+(?:{mark}|\Z)))*+')
    for number, (line, _) in enumerate(_records(text, separator), 1):
        if len(line) >= MAX_FIELDS and len(_fields(line, separator)) > MAX_FIELDS:
            check_size(1, MAX_FIELDS)
        if blank.fullmatch(line):
            yield number, []
            continue
        texts = list(map(str.strip, _fields(line.rstrip(f"{separator} "), separator)))
        if '"' in line:
            for column, written in enumerate(texts):
                if written.startswith('"'):
                    texts[column] = _unquote(written, number, column)
        yield number, texts


def _records(text: str, separator: str) -> Iterator[tuple[str, str]]:
    """Each line as written, and its line end. A field that is quoted as a whole may span lines."""
    one = _field_pattern(separator)
    more = "" if separator == _ONE_COLUMN else rf"(?:{re.escape(separator)}(?:{one}))*+"
    record = re.compile(rf'(?!\Z)([^"\r\n]*+(?!")|(?:{one}){more})(\r\n|\n|\r|\Z)')
    return ((found[1], found[2]) for found in record.finditer(text))


def _fields(line: str, separator: str) -> list[str]:
    """A line's fields as written. Splitting stops once there are more than MAX_FIELDS."""
    if '"' not in line:
        return line.split(separator, MAX_FIELDS)
    found = _after_separator(separator).finditer(separator + line)
    return [each[1] for each in islice(found, MAX_FIELDS + 1)]


@cache
def _after_separator(separator: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(separator)}({_field_pattern(separator)})")


def _field_pattern(separator: str) -> str:
    mark = "" if separator == _ONE_COLUMN else re.escape(separator)
    return rf' *"(?:[^"]++|"")*+" *(?=[{mark}\r\n]|\Z)|[^{mark}\r\n]*+'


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


def _find_separator(text: str) -> str | None:
    """The separator that makes the best table of the first lines; None for a single column."""
    top = _QUOTED_FIELD.sub(lambda quoted: quoted[1].translate(_MASK), text[:_SAMPLE])
    lines = top.splitlines()
    fits = {mark: fit for mark in _CANDIDATES if mark in top and (fit := _fit(lines, mark))}
    return max(fits, key=fits.__getitem__, default=None)


def _fit(lines: list[str], separator: str) -> tuple[int, ...] | None:
    """Higher for a better table. None if the header does not split."""
    rows = enumerate([text.strip() for text in line.split(separator)] for line in lines)
    grid = dict(islice((row for row in rows if any(row[1])), HEADER_WITHIN))
    header = find_header(grid)
    if header is None:
        return (0,)  # A table without a header is still a table, and is refused as one.
    widths = [len(texts) for number, texts in grid.items() if number >= header]
    if widths[0] == 1 or _is_one_column_of_words(grid, header):
        return None
    return sum(width > 1 for width in widths), widths.count(widths[0]), widths[0]


def _is_one_column_of_words(grid: Grid, header: int) -> bool:
    """Whether the first line is one word above lines with no number: a header, not a title."""
    first, texts = next(iter(grid.items()))
    named = first == header - 1 and len(texts) == 1 and texts[0].isidentifier()
    return named and not any(is_numeral(text) for texts in grid.values() for text in texts)
