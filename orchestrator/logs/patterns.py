"""The user's own formats: regexes whose named groups are figures."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from orchestrator.logs.lines import regex
from orchestrator.logs.report import STANDARD, Figures, numbers
from orchestrator.records.errors import InputError

_EXAMPLE = r"'step (?P<step>\d+): loss (?P<train_loss>\S+)'"
_MEANT = {"loss": "train_loss", "eval_loss": "val_loss", "steps": "step", "total": "total_steps"}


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
    for name in sorted(names.keys() - STANDARD):
        meant = _MEANT.get(name) or next(iter(get_close_matches(name, STANDARD, 1, 0.92)), None)
        if meant and meant not in names:
            raise InputError(
                f"{where} has a group '{name}', which would be kept as a mere metric. "
                f"Name it '{meant}'."
            )


def read_patterns(patterns: Sequence[str], text: str) -> Figures:
    """What all the patterns find in one line."""
    figures: Figures = {}
    for pattern in patterns:
        if match := regex(pattern).search(text):
            figures |= numbers(match.groupdict())
    return figures
