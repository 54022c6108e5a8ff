"""The user's own formats: regexes whose named groups are figures."""

import re
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]  # The one way to see a pattern's literals.

from orchestrator.logs.lines import regex
from orchestrator.logs.report import Figures, numbers
from orchestrator.records.errors import InputError

_EXAMPLE = r"'step (?P<step>\d+): loss (?P<train_loss>\S+)'"


def check_pattern(pattern: str) -> None:
    """Raises InputError unless the pattern can read something from a log."""
    where = f"[logs] patterns: '{pattern}'"
    try:
        names = regex(pattern).groupindex
    except re.error as error:
        raise InputError(
            f"{where} is not a regex: {error}. Write it in Python's syntax, such as {_EXAMPLE}."
        ) from None
    if not names:
        raise InputError(f"{where} names no group. Name each number to read: {_EXAMPLE}.")


def trigger_of(pattern: str) -> str:
    """The longest word that every match holds, so that lines without it can be skipped."""
    parsed = _parser.parse(pattern)
    if parsed.state.flags & re.IGNORECASE:
        return ""
    literals = "".join(chr(value) if kind is _parser.LITERAL else " " for kind, value in parsed)
    return max(re.split(r"\W", literals), key=len)


def read_patterns(patterns: Sequence[str], text: str) -> Figures:
    """What all the patterns find in one line."""
    figures: Figures = {}
    for pattern in patterns:
        if match := regex(pattern).search(text):
            figures |= numbers(match.groupdict())
    return figures
