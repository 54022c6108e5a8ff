"""Which character separates a text file's cells.

csv.Sniffer goes by which character is most regular, so decimal commas, a title, or one column
of shell commands all mislead it. Here each candidate is judged by the table that it gives.
"""

import re
from itertools import islice

from orchestrator.sheet.grid import HEADER_WITHIN, Grid
from orchestrator.sheet.header import find_header
from orchestrator.sheet.numerals import is_numeral

_CANDIDATES = "\t;,|"  # A tie goes to the one less likely to be part of a cell.
_SAMPLE = 32_000  # Characters.
_QUOTED_FIELD = re.compile(r'(?<![^\t;,|\r\n]) *+"((?:[^"]++|"")*+)"(?= *(?:[\t;,|\r\n]|\Z))')
_MASK = str.maketrans(dict.fromkeys(f"{_CANDIDATES}\r\n", "_"))


def find_separator(text: str) -> str | None:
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
    """One word, and under it a table without a number, is a column's name rather than a title."""
    first, texts = next(iter(grid.items()))
    named = first == header - 1 and len(texts) == 1 and texts[0].isidentifier()
    return named and not any(is_numeral(text) for texts in grid.values() for text in texts)
