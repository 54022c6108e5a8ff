"""Lengths of time, counts and sets of indexes, as people write them."""

import math
import re
from collections.abc import Collection, Iterable

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_CLOCK = r"(?:(\d+)-)?(\d+(?::\d+){0,2})"


def parse_duration(text: str) -> float | None:
    """The seconds in `90s`, `1h30m` or one of Slurm's forms, where a bare number is minutes."""
    text = text.strip().lower()
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))
    if re.fullmatch(r"\d+\.\d+", text):
        return float(text) * 60
    clock = re.fullmatch(_CLOCK, text)
    if not clock:
        return None
    days, fields = clock[1], [int(field) for field in clock[2].split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(fields, units, strict=False))


def clock_time(seconds: float) -> str:
    """`HH:MM:SS`, as sbatch takes it."""
    minutes, second = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}"


def brief_time(seconds: float) -> str:
    """`45s`, `12m`, `3h05m` or `2d04h`."""
    minutes = int(seconds // 60)
    if minutes < 1:
        return f"{max(seconds, 0):.0f}s"
    if minutes < 60:
        return f"{minutes}m"
    if minutes < 48 * 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes // 1440}d{minutes // 60 % 24:02}h"


def spans(indexes: Iterable[int]) -> list[str]:
    """`["1", "4", "10-12"]`."""
    found: list[list[int]] = []
    for index in sorted(set(indexes)):
        if found and found[-1][1] == index - 1:
            found[-1][1] = index
        else:
            found.append([index, index])
    return [str(low) if low == high else f"{low}-{high}" for low, high in found]


def brief_ranges(indexes: Iterable[int], most: int = 8) -> str:
    """The ranges for a message, cut after `most`."""
    found = spans(indexes)
    return ", ".join(found if len(found) <= most else [*found[:most], "…"])


def name_rows(indexes: Collection[int], most: int = 8) -> str:
    """`row 4` or `rows 1, 4-6`."""
    return f"{'row' if len(indexes) == 1 else 'rows'} {brief_ranges(indexes, most)}"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
