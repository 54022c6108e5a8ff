"""Which lines under the header are not runs. `submit` names each, as any of these may be wrong."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice, zip_longest

from orchestrator.sheet.grid import Grid, cell_at
from orchestrator.sheet.numerals import Notation, is_numeral, read_numeral
from orchestrator.sheet.records import Skip
from orchestrator.sheet.values import is_stand_in

_TOTALS = {"Total", "Totals", "TOTAL"}
_AVERAGES = {"Average", "Averages", "AVERAGE"}
_NEVER_VALUES = {"Grand Total", "Grand total", "Subtotal"}
_NEVER_VALUES |= {f"{label}:" for label in _TOTALS | _AVERAGES | _NEVER_VALUES}
SUMMARY_LABELS = _TOTALS | _AVERAGES | _NEVER_VALUES

_RULE = re.compile(r":?[-–—=_*`]{3,}:?|```\w+")  # A lone dash is a value: "none".
_UNIT = re.compile(r"[(\[]([^\d,]+)[)\]]|[-–—]")
_SAMPLE = 50  # Lines enough to tell whether a column holds numbers.


def find_skips(body: Grid, headers: list[str], notation: Notation) -> dict[int, Skip]:
    """The lines that are not runs, by number."""
    numeric = _number_columns(list(islice(body.values(), _SAMPLE)))
    skips: dict[int, Skip] = {}
    rows: list[list[str]] = []
    summarises: dict[str, bool] = {}  # The first line with a label settles what that label is.
    for number, texts in body.items():
        label = next(filter(None, texts))
        if _is_comment(texts[0], 0 in numeric):
            skips[number] = Skip.COMMENT
        elif _repeats(texts, headers):
            skips[number] = Skip.HEADER
        elif _RULE.fullmatch(label) and all(map(_RULE.fullmatch, filter(None, texts))):
            skips[number] = Skip.RULE
        elif not rows and _is_units(texts, headers, numeric):
            skips[number] = Skip.UNITS
        elif label in SUMMARY_LABELS and _has_only_figures(texts, label):
            if label not in summarises:
                following = next(filter(None, body.get(number + 1, [])), "")
                last = not following or following in SUMMARY_LABELS - {label}
                summarises[label] = _is_summary(texts, rows, headers, notation, last=last)
            if summarises[label]:
                skips[number] = Skip.SUMMARY
        elif label in SUMMARY_LABELS:
            summarises.setdefault(label, False)
        if number not in skips:
            rows.append(texts)
    return skips


def _is_comment(first: str, among_numbers: bool) -> bool:
    """`# ...`, or `#0.3` in a column of numbers. `#4` and `#1e90ff` are values."""
    if not first.startswith("#"):
        return False
    rest = first[1:]
    return rest.startswith(" ") or (among_numbers and is_numeral(rest) and not rest.isdigit())


def _repeats(texts: list[str], headers: list[str]) -> bool:
    """Whether a line is the header again. Write-back adds columns to the first one alone."""
    if texts != headers[: len(texts)]:
        return False
    return len(texts) > 1 or next(filter(None, headers[1:]), "idx") == "idx"


def _is_units(texts: list[str], headers: list[str], numeric: set[int]) -> bool:
    """Whether a line is all brackets and dashes, in a way that a baseline's `-,(none)` is not."""
    units = {column: _UNIT.fullmatch(text) for column, text in enumerate(texts) if text}
    if not all(units.values()):
        return False
    words = [unit[1] for column, unit in units.items() if unit and unit[1] and column in numeric]
    if words:
        return not all(map(is_stand_in, words))
    # Bare dashes are units where they stand above every column of numbers, and above no other.
    theirs = set(range(headers.index("idx") if "idx" in headers else len(headers)))
    return len(units) > 1 and units.keys() == numeric & theirs != theirs


def _has_only_figures(texts: list[str], label: str) -> bool:
    rest = filter(None, texts[texts.index(label) + 1 :])
    return all(is_numeral(text) or text.startswith("=") for text in rest)


def _is_summary(
    texts: list[str], rows: list[list[str]], headers: list[str], notation: Notation, *, last: bool
) -> bool:
    """Whether a label and figures sum up the rows above. `Average` is also a kind of pooling."""
    (place, label), *figures = [(at, text) for at, text in enumerate(texts) if text]
    if label in _NEVER_VALUES or any(text.startswith("=") for _, text in figures):
        return True
    above = [[cell_at(row, at) for row in rows] for at in range(len(texts))]
    if all(text in above[at] for at, text in figures):  # The same settings as other rows have.
        return False
    if (last or label in _TOTALS) and all(
        _adds_up(text, above[at], notation, mean=label in _AVERAGES) for at, text in figures
    ):
        return True
    if not rows or any(cell_at(headers, at) == "idx" for at, _ in figures):
        return False
    lacks_a_setting = any(not text and all(above[at]) for at, text in enumerate(texts))
    return all(map(is_numeral, above[place])) or (label in _TOTALS and lacks_a_setting)


def _adds_up(figure: str, column: list[str], notation: Notation, *, mean: bool) -> bool:
    """Whether a figure is the sum or mean of several numbers, to the digits that it shows."""
    shown, amounts = _amounts([figure], notation), _amounts(column, notation)
    if not shown or len(amounts) < 2:
        return False
    exact = sum(amounts, Decimal()) / (len(amounts) if mean else 1)
    last_digit = Decimal(1).scaleb(int(shown[0].as_tuple().exponent))
    return abs(exact - shown[0]) <= min(last_digit / 2, abs(exact) / 100)


def _amounts(texts: Iterable[str], notation: Notation) -> list[Decimal]:
    undoubted = Notation(notation.decimal)
    return [numeral.amount for text in texts if (numeral := read_numeral(text, undoubted))]


def _number_columns(lines: list[list[str]]) -> set[int]:
    """The columns with a number, and no more words than numbers."""
    return {
        at
        for at, texts in enumerate(zip_longest(*lines, fillvalue=""))
        if sum(map(is_numeral, texts)) >= max(1, sum(text[:1].isalpha() for text in texts))
    }
