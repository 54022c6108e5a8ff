"""Finds a sheet's header, names its columns, and picks out the lines that are not runs."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice, zip_longest

from orchestrator.sheet.cells import HEADER_WITHIN, Grid, Skip, cell_at
from orchestrator.sheet.values import Notation, is_numeral, is_placeholder, read_numeral

CHOOSE_HEADER = "To choose another line, add an empty column named idx at its far right."

_TOTALS = {"Total", "Totals", "TOTAL"}
_AVERAGES = {"Average", "Averages", "AVERAGE"}
_ALWAYS_LABELS = {"Grand Total", "Grand total", "Subtotal"}
_ALWAYS_LABELS |= {f"{label}:" for label in _TOTALS | _AVERAGES | _ALWAYS_LABELS}
SUMMARY_LABELS = _TOTALS | _AVERAGES | _ALWAYS_LABELS

_WRITTEN_FIRST = ("idx", "status", "sweep_status")

_RULE = re.compile(r":?[-–—=_*`]{3,}:?|```\w+")  # A lone dash is not a rule, but means none.
_UNIT = re.compile(r"[(\[]([^\d,]+)[)\]]|[-–—]")
_SAMPLE = 50  # How many lines are read to tell whether a column holds numbers.


def column_name(header: str) -> str:
    """What a template calls this column: `Learning Rate` is `learning_rate`."""
    folded = unicodedata.normalize("NFKC", header).lower()
    kept = "".join(letter if f"_{letter}".isidentifier() else " " for letter in folded)
    name = re.sub(r"[ _]+", "_", kept).strip("_")
    return name if name.isidentifier() else f"_{name}"


def find_header(grid: Grid) -> int | None:
    """The number of the header's line: the first line of names that is not part of a title."""
    top = _first_lines(grid)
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


def find_rival_header(grid: Grid, header: int) -> int | None:
    """A later line that could as well be the header, if `header` is really a wide title."""
    top = _first_lines(grid)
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

    Write-back adds `idx`, so later edits cannot move the header. A run's cell can also say
    `idx`, so the rest of the line and column must fit a header.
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
        _column_around(top, number, at)[1] for at in words if not is_placeholder(top[number][at])
    )
    return sum(bool(below) and all(map(is_numeral, below)) for below in columns)


def _column_around(top: Grid, number: int, column: int) -> tuple[list[str], list[str]]:
    """A column's filled cells above a line, and below it."""
    above = [cell_at(texts, column) for other, texts in top.items() if other < number]
    below = [cell_at(texts, column) for other, texts in top.items() if other > number]
    return _filled(above), _filled(below)


def _first_lines(grid: Grid) -> Grid:
    return dict(islice(grid.items(), HEADER_WITHIN))


def _filled(texts: list[str]) -> list[str]:
    return list(filter(None, texts))


def _is_value(text: str) -> bool:
    return is_numeral(text) or (text.startswith("--") and " " in text)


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


def find_headings_and_second_table(body: Grid, grid: Grid, headers: list[str]) -> dict[int, str]:
    """The lines that must not run as rows, by number, each with the message that refuses it."""
    names = [column_name(header) if header else "" for header in headers]
    # Write-back fills its columns on every line that it takes for a row, so those do not count.
    width = next((at for at, name in enumerate(names) if at and name in _WRITTEN_FIRST), len(names))
    theirs = [at for at in range(width) if names[at] != "idx"]
    own_headers = {headers[at] for at in theirs} - {""}
    own_names = set(map(column_name, own_headers))
    numeric = _number_columns(list(islice(body.values(), _SAMPLE)))
    problems: dict[int, str] = {}
    numbers = list(body) if len(own_names) > 1 else []
    for position, number in enumerate(numbers[1:], 1):
        above, below = body.get(number - 1, [])[:width], grid.get(number + 1, [])
        is_set_apart = len(above) - above.count("") <= 1 or number + 1 not in body
        if not is_set_apart and len(own_headers.intersection(body[number])) < 2:
            continue
        words = {at: text for at in theirs if (text := cell_at(body[number], at))}
        if not below or any(_is_value(text) or is_placeholder(text) for text in words.values()):
            continue
        over_numbers = sum(is_numeral(cell_at(below, at)) for at in words)
        shares_a_name = not own_names.isdisjoint(map(column_name, words.values()))
        if len(words) > 1 and (over_numbers > 1 or shares_a_name):
            problem = (
                f"Line {number} is the header of a second table. Move that table to a sheet of its"
                " own, or put its rows under the first header."
            )
            has_title = len(_filled(above)) == 1
            first = position - 1 if has_title else position
            return problems | dict.fromkeys(numbers[first:], problem)
        leads_a_section = number - 1 not in grid or _repeats(below, headers)
        if len(words) == 1 and words.keys() <= numeric and leads_a_section:
            problems[number] = (
                f"Line {number} looks like a heading. Delete it, or start it with `# `. If it is a"
                " run, fill another of its cells."
            )
    return problems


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
    """Whether a line gives units, as `-,(ms)` does. A baseline's `-,(none)` is a run."""
    units = {column: _UNIT.fullmatch(text) for column, text in enumerate(texts) if text}
    if not all(units.values()):
        return False
    words = [unit[1] for column, unit in units.items() if unit and unit[1] and column in numeric]
    if words:
        return not all(map(is_placeholder, words))
    # Bare dashes are units where they stand above every column of numbers, and above no other.
    users_columns = set(range(headers.index("idx") if "idx" in headers else len(headers)))
    return len(units) > 1 and units.keys() == numeric & users_columns != users_columns


def _has_only_figures(texts: list[str], label: str) -> bool:
    rest = filter(None, texts[texts.index(label) + 1 :])
    return all(is_numeral(text) or text.startswith("=") for text in rest)


def _is_summary(
    texts: list[str], rows: list[list[str]], headers: list[str], notation: Notation, *, last: bool
) -> bool:
    """Whether a label and figures sum up the rows above. `Average` is also a kind of pooling."""
    (place, label), *figures = [(at, text) for at, text in enumerate(texts) if text]
    if label in _ALWAYS_LABELS or any(text.startswith("=") for _, text in figures):
        return True
    above = [[cell_at(row, at) for row in rows] for at in range(len(texts))]
    if all(text in above[at] for at, text in figures):  # Its numbers occur above, so it is a run.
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
    unambiguous = Notation(notation.decimal)
    return [numeral.amount for text in texts if (numeral := read_numeral(text, unambiguous))]


def _number_columns(lines: list[list[str]]) -> set[int]:
    """The columns with a number, and no more words than numbers."""
    return {
        at
        for at, texts in enumerate(zip_longest(*lines, fillvalue=""))
        if sum(map(is_numeral, texts)) >= max(1, sum(text[:1].isalpha() for text in texts))
    }
