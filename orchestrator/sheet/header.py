"""Which line is the header, and what its columns are called."""

import re
import unicodedata
from itertools import islice

from orchestrator.sheet.grid import HEADER_WITHIN, Grid
from orchestrator.sheet.numerals import is_numeral


def column_name(header: str) -> str:
    """What a template calls this column: `Learning Rate` is `learning_rate`."""
    folded = unicodedata.normalize("NFKC", header).lower()
    kept = "".join(letter if f"_{letter}".isidentifier() else " " for letter in folded)
    name = re.sub(r"[ _]+", "_", kept).strip("_")
    return name if name.isidentifier() else f"_{name}"


def find_header(grid: Grid) -> int | None:
    """The number of the header's line: the first line of names that is not part of a title."""
    top = {n: list(filter(None, texts)) for n, texts in islice(grid.items(), HEADER_WITHIN)}
    widest = max(map(len, top.values()), default=0)
    header = None
    for number, texts in top.items():
        if _is_surely_header(texts):
            return number
        numbers = sum(map(_is_value, texts))
        if header is None:
            if 2 * numbers < len(texts):
                header = number
            elif len(texts) == widest:
                return None
        elif not numbers and _is_title(top[header], texts, apart=header + 1 not in top):
            header = number
        elif numbers and 2 * len(texts) > widest and not texts[0].endswith(":"):
            break
    return header


def _is_surely_header(texts: list[str]) -> bool:
    """Our own column pins the header, so that later edits above or below cannot move it."""
    names = [text.lower() for text in texts]
    return "idx" in names or "sweep_idx" in names or names == ["command"]


def _is_value(text: str) -> bool:
    return is_numeral(text) or (text.startswith("--") and " " in text)


def _is_title(texts: list[str], later: list[str], *, apart: bool) -> bool:
    """Whether a line is a title, or headings over groups of columns, given a later line."""
    if texts[0].endswith(":") or texts[0].startswith("#") or apart:
        return len(texts) < len(later) or (len(texts) == 1 and " " in texts[0])
    return 2 * len(texts) <= len(later)
