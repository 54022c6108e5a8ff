"""The errors that reach a user as a message and an exit code, never as a traceback."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from orchestrator.model.units import brief_ranges, count, name_rows


class SweepError(Exception):
    """Something outside the user's input failed, such as the backend or the disk."""

    exit_code = 1


class InputError(SweepError):
    """The sheet, config or command line is at fault. The message says where, what and the cure."""

    exit_code = 2

    def __str__(self) -> str:
        return shortened(super().__str__())


class BackendError(SweepError):
    """The backend did not do what was asked. Asking again later may work."""


class Unanswered(BackendError):
    """It may or may not have been done."""


class Full(BackendError):
    """The site's cap on jobs left no room."""


class Refused(BackendError):
    """The request itself is at fault, so asking again will not work."""


def spell_command(*words: object) -> str:
    """A `sweep` command for a message, fit to be pasted into a shell."""
    return shlex.join(["sweep", *map(str, words)])


MOST_KINDS = 30
_LONGEST_WORD, _LONGEST_LINE, _LONGEST_MESSAGE = 240, 600, 5_000  # In characters.
_MOST_LINES = 100
_LONG_WORD = re.compile(rf"\S{{{_LONGEST_WORD},}}")


def shortened(message: str) -> str:
    """A message may quote input of any length. Its start says where, and its end has the cure."""
    lines = message.split("\n")
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 10], "…", *lines[-9:]]
    lines = [_LONG_WORD.sub(lambda word: _elided(word[0], _LONGEST_WORD), each) for each in lines]
    return _elided("\n".join(_elided(line, _LONGEST_LINE) for line in lines), _LONGEST_MESSAGE)


def _elided(text: str, most: int) -> str:
    kept = (most - 1) // 2
    return text if len(text) <= most else f"{text[:kept]}…{text[-kept:]}"


class RowError(InputError):
    """What is wrong with one row, and its cure. The caller adds which row."""


def explain(error: Exception) -> str:
    """Whatever a template or a config made Python raise, in words for the user."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply, or calls or includes itself without end"
    return shortened(getattr(error, "message", None) or str(error) or type(error).__name__)


def nearest(name: str, known: Collection[str], noun: str) -> str:
    """A sentence that names the closest of the known names, or lists them."""
    from difflib import get_close_matches

    if close := get_close_matches(name[:_LONGEST_WORD].lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The {noun}s are {', '.join(sorted(known)[:40])}." if known else ""


def refusal(sheet_name: str, faults: Mapping[int, Sequence[str]], *ending: str) -> InputError:
    """Faults that differ only in their numbers are said once, with the rows that share them."""
    kinds: dict[str, tuple[str, list[int]]] = {}
    for idx, messages in sorted(faults.items()):
        for message in map(shortened, dict.fromkeys(messages)):
            kinds.setdefault(re.sub(r"\b\d[\d.]*", "", message), (message, []))[1].append(idx)
    lines = [f"{sheet_name}: {count(len(faults), 'row')} cannot run ({brief_ranges(faults, 40)})"]
    for shown, (message, (first, *others)) in enumerate(kinds.values()):
        if shown == MOST_KINDS or sum(map(len, lines)) > _LONGEST_MESSAGE // 2:
            lines.append(f"  and {count(len(kinds) - shown, 'other fault')}.")
            break
        lines.append(f"  row {first}: " + message.replace("\n", "\n  "))
        if others:
            lines.append(f"    Likewise {name_rows(others, 40)}.")
    return InputError("\n".join([*lines, *ending]))
