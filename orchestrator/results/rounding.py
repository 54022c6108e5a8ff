"""The numbers of a table for people to read, as in `.md` and `.tex`."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from orchestrator.results.columns import MEAN, STD

_DIGITS, _MOST_DIGITS = 4, 6  # A measured figure gets more than 4 if rows differ only in those.
_DEVIATION_DIGITS, _FEWEST_DIGITS = 2, 3
_TYPED_DIGITS = 10  # A number with more digits was computed, and may be rounded.
_PLAIN_FROM, _PLAIN_TO = 1e-3, 1e7  # Beyond these, a number gets an exponent.


class Rounded(NamedTuple):
    value: str
    deviation: str | None = None


def rounded_columns(
    records: Sequence[Mapping[str, object]], measured: Container[str]
) -> dict[str, list[object]]:
    """The columns, with numbers as `Rounded`. `NAME_mean` and `NAME_std` become one `NAME`."""
    given = {name: [each[name] for each in records] for name in (records[0] if records else ())}
    stems = (name.removesuffix(MEAN) for name in given if name.endswith(MEAN) and name in measured)
    paired = {stem for stem in stems if stem + STD in given and stem not in given}
    columns: dict[str, list[object]] = {}
    for name, cells in given.items():
        if name.endswith(MEAN) and (stem := name.removesuffix(MEAN)) in paired:
            columns[stem] = _figures(cells, given[stem + STD])
        elif name not in measured:
            columns[name] = _settings(cells)
        elif not (name.endswith(STD) and name.removesuffix(STD) in paired):
            columns[name] = _figures(cells, [None] * len(cells))
    return columns


def _settings(cells: Sequence[object]) -> list[object]:
    """Whole and short numbers stay exact. Others get six digits, or enough to tell them apart."""
    numbers = {number for cell in cells if (number := _number(cell)) is not None}
    enough = (
        n for n in range(_MOST_DIGITS, 17) if len({f"{x:.{n}g}" for x in numbers}) == len(numbers)
    )
    digits = next(enough, 17)

    def spelt(number: float) -> str:
        short = _general(number, _TYPED_DIGITS)
        if digits > _TYPED_DIGITS or not math.isclose(float(short), number, rel_tol=1e-14):
            short = _general(number, digits)
        is_kept = number % 1 == 0 and (abs(number) < _PLAIN_TO or float(short) != number)
        return str(int(number)) if is_kept and abs(number) < 1e15 else short

    return [c if (number := _number(c)) is None else Rounded(spelt(number)) for c in cells]


def _figures(cells: Sequence[object], deviations: Sequence[object]) -> list[object]:
    """A column has one number of decimals, except for a figure that is far from its others."""
    numbers = [number for cell in cells if (number := _number(cell))]
    spreads = [number for each in deviations if (number := _number(each))]
    decimals = _decimals_of(numbers, spreads)
    is_whole = all(number % 1 == 0 for number in (*numbers, *spreads))

    def spelt(number: float, deviation: float | None) -> Rounded:
        if number and not _PLAIN_FROM <= abs(number) < _PLAIN_TO:
            spread = None if deviation is None else _general(deviation, _DEVIATION_DIGITS)
            return Rounded(_general(number, _DIGITS), spread)
        own = 0 if is_whole else max(decimals, _decimals(number, _DEVIATION_DIGITS))
        return Rounded(f"{number:.{own}f}", None if deviation is None else f"{deviation:.{own}f}")

    return [
        cell if (number := _number(cell)) is None else spelt(number, _number(deviation))
        for cell, deviation in zip(cells, deviations, strict=True)
    ]


def _decimals_of(numbers: Sequence[float], deviations: Sequence[float]) -> int:
    """Enough for two digits of the usual deviation, or else for four of the usual figure."""
    plain = [abs(number) for number in numbers if _PLAIN_FROM <= abs(number) < _PLAIN_TO]
    if not plain:
        return 0
    usual = median(plain)
    if deviations:
        wanted = max(
            _decimals(median(deviations), _DEVIATION_DIGITS), _decimals(usual, _FEWEST_DIGITS)
        )
    else:
        wanted = max(
            _decimals(usual, _DIGITS), _decimals(max(plain) - min(plain), _DEVIATION_DIGITS)
        )
    return min(wanted, _decimals(usual, _MOST_DIGITS))


def _decimals(number: float, digits: int) -> int:
    """The decimals that show so many significant digits of it."""
    return max(0, digits - 1 - math.floor(math.log10(abs(number)))) if number else 0


def _general(number: float, digits: int) -> str:
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{number:.{digits}g}")


def _number(cell: object) -> float | None:
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        return None
    return cell if abs(cell) < 1e300 else None
