"""Numbers and lists as people in this field write them."""

import math
from collections.abc import Iterable
from itertools import groupby

_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}


def count(number: float) -> str:
    """Parameters or tokens to three figures: 74.7M, 1.31B."""
    number = float(f"{number:.3g}")
    if number >= 1e15:
        return scientific(number)
    suffix = next((suffix for suffix, unit in _SUFFIXES.items() if number >= unit), "")
    return f"{number / _SUFFIXES.get(suffix, 1):g}{suffix}"


def scientific(number: float, digits: int = 2) -> str:
    """FLOPs as they are typed on a command line: 3e18, 5.8e23."""
    mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def figures(number: float, digits: int = 4) -> str:
    """A fitted value: 0.3473, 2143, 1.049e5."""
    if not number:
        return "0"
    rounded = float(f"{number:.{digits}g}")
    if not 1e-4 <= rounded < 1e4:
        return scientific(number, digits)
    return f"{rounded:.{max(0, digits - 1 - math.floor(math.log10(rounded)))}f}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def ranges(numbers: Iterable[int]) -> str:
    """1, 4, 10-12"""
    ordered = enumerate(sorted(set(numbers)))
    stretches = ([n for _, n in group] for _, group in groupby(ordered, lambda p: p[1] - p[0]))
    return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in stretches)
