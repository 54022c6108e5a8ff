"""The regexes in `[logs] patterns`, with which users describe a log format of their own."""

import re
from collections.abc import Iterator, Sequence

from orchestrator.model.errors import InputError
from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.reports import Figures, numbers

_EXAMPLE = r"'step (?P<step>\d+): loss (?P<train_loss>\S+)'"

# One piece of a regex: an escape, a character class, a repeat count or a single character.
_TOKEN = r"\\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|\d+|.)|\[\^?+\]?+(?:\\.|[^\]\\])*\]|\{[0-9]*,?[0-9]*\}|."
_VERBOSE_FILLER = r"[ \t\n\r\v\f]|#(?:\\.|[^\n\\])*"
_COMMENT_OR_VERBOSE_GROUP = r"\(\?(?:#|[a-zA-Z-]*x[a-zA-Z-]*:)"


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


def read_patterns(patterns: Sequence[str], text: str) -> Figures:
    """What all the patterns find in one line."""
    figures: Figures = {}
    for pattern in patterns:
        if match := regex(pattern).search(text):
            figures |= numbers(match.groupdict())
    return figures


def triggers_of(pattern: str) -> list[str]:
    """Words of which every match holds at least one, so that other lines can be skipped.

    Each alternative gives its longest word outside any group. Where no word is certain, the
    trigger is empty, and every line is read.
    """
    if regex(pattern).flags & re.IGNORECASE or regex(_COMMENT_OR_VERBOSE_GROUP).search(pattern):
        return [""]
    depth, literals = 0, ""
    for token in _tokens(pattern):
        depth += (token == "(") - (token == ")")
        if token[0] in "?*+{":  # The character before a repeat is not a fixed part of a word.
            literals = re.sub(r"\w?$", " ", literals, count=1)
        else:
            literals += token if depth == 0 and len(token) == 1 else " "
    return [max(re.split(r"\W", branch), key=len) for branch in literals.split("|")]


def _tokens(pattern: str) -> Iterator[str]:
    filler = f"{_VERBOSE_FILLER}|" if regex(pattern).flags & re.VERBOSE else ""
    return filter(None, regex(f"(?s){filler}({_TOKEN})").findall(pattern))
