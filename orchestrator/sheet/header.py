"""Which line is the header, and what its columns are called."""

import re
import unicodedata
from itertools import islice

from orchestrator.sheet.grid import HEADER_WITHIN, Grid, cell_at
from orchestrator.sheet.numerals import is_numeral
from orchestrator.sheet.values import is_stand_in

CHOOSE_HEADER = "To choose another line, add an empty column named idx at its far right."


def column_name(header: str) -> str:
    """What a template calls this column: `Learning Rate` is `learning_rate`."""
    folded = unicodedata.normalize("NFKC", header).lower()
    kept = "".join(letter if f"_{letter}".isidentifier() else " " for letter in folded)
    name = re.sub(r"[ _]+", "_", kept).strip("_")
    return name if name.isidentifier() else f"_{name}"


def find_header(grid: Grid) -> int | None:
    """The number of the header's line: the first line of names that is not part of a title."""
    top = _top(grid)
    for number in top:
        if _is_pinned(top, number):
            return number
    widest = max((len(_filled(texts)) for texts in top.values()), default=0)
    header = None
    for number, line in top.items():
        texts = _filled(line)
        values = sum(map(_is_value, texts))
        if header is None:
            if 2 * values < len(texts):
                header = number
            elif len(texts) == widest:
                return None
        elif not values and _is_title(top, header, number):
            header = number
        elif values and 2 * len(texts) > widest and not texts[0].endswith(":"):
            break
    return header


def find_rival(grid: Grid, header: int) -> int | None:
    """The line that would be the header if `header` were a title, where that is as likely."""
    top = _top(grid)
    if _is_pinned(top, header):
        return None
    for number in (number for number in top if number > header):
        if any(map(_is_value, top[number])):
            break
        if _number_columns_named(top, number):
            return number
    return None


def _is_pinned(top: Grid, number: int) -> bool:
    """Whether a line heads the `idx` column or a list of commands, whatever stands above it.

    Write-back adds `idx`, so later edits cannot move the header. A row may hold the word too.
    """
    names = [text.lower() for text in top[number]]
    if _filled(names) == ["command"]:
        _, below = _column_around(top, number, names.index("command"))
        return any(" " in text or "/" in text for text in below) or number == min(top)
    if "idx" not in names:
        return False
    above, below = _column_around(top, number, names.index("idx"))
    values = sum(map(_is_value, names))
    if not above or {"status", "attempts"} <= {name.removeprefix("sweep_") for name in names}:
        return 2 * values < len(_filled(names))
    return not values and bool(below) and all(map(is_numeral, below))


def _is_title(top: Grid, number: int, later: int) -> bool:
    """Whether a line is a title, or headings over groups of columns, given a later line."""
    texts, names = _filled(top[number]), _filled(top[later])
    set_apart = texts[0].endswith(":") or texts[0].startswith("#") or number + 1 not in top
    if set_apart and (len(texts) < len(names) or (len(texts) == 1 and " " in texts[0])):
        return True
    if 2 * len(texts) <= len(names):
        return True
    # A title about as wide as the table must read as prose, above plain names of numbers.
    prose = any(" " in text for text in texts) and all(map(str.isidentifier, names))
    return prose and _number_columns_named(top, later) >= max(2, len(names) / 2)


def _number_columns_named(top: Grid, number: int) -> int:
    """How many columns have a word on this line, and nothing but numbers under it."""
    words = [at for at, text in enumerate(top[number]) if text[:1].isalpha()]
    columns = (
        _column_around(top, number, at)[1] for at in words if not is_stand_in(top[number][at])
    )
    return sum(bool(below) and all(map(is_numeral, below)) for below in columns)


def _column_around(top: Grid, number: int, column: int) -> tuple[list[str], list[str]]:
    """A column's filled cells above a line, and below it."""
    above = [cell_at(texts, column) for other, texts in top.items() if other < number]
    below = [cell_at(texts, column) for other, texts in top.items() if other > number]
    return _filled(above), _filled(below)


def _top(grid: Grid) -> Grid:
    return dict(islice(grid.items(), HEADER_WITHIN))


def _filled(texts: list[str]) -> list[str]:
    return list(filter(None, texts))


def _is_value(text: str) -> bool:
    return is_numeral(text) or (text.startswith("--") and " " in text)
