"""Sets of indexes, written as `1,4,10-12`."""

import re
from collections.abc import Collection, Iterable

from orchestrator.records.errors import InputError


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
    return ", ".join(found[:most] + ["…"] * (len(found) > most))


def name_rows(indexes: Collection[int], most: int = 8) -> str:
    """`row 4` or `rows 1, 4-6`."""
    return f"row{'s' * (len(indexes) != 1)} {brief_ranges(indexes, most)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def pick(text: str, known: Collection[int]) -> set[int]:
    """The known indexes that `39`, `0-5`, `1,4,10-12` or `all` names."""
    if text.strip().lower() == "all":
        return set(known)
    picked: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", part)
        if not span:
            raise InputError(f"{text!r} does not name rows. Write 39, 0-5, 1,4,10-12 or all.")
        low, high = int(span[1]), int(span[2] or span[1])
        found = {low} if low == high and low in known else {i for i in known if low <= i <= high}
        if not found:
            has = name_rows(known) if known else "none"
            raise InputError(f"There is no row {part.strip()}. The sweep has {has}.")
        picked |= found
    return picked
