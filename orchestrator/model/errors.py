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


class RowError(InputError):
    """What is wrong with one row, and its cure. The caller adds which row."""


def explain(error: Exception) -> str:
    """Whatever a template or a config made Python raise, in words for the user."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply, or calls or includes itself without end"
    return getattr(error, "message", None) or str(error) or type(error).__name__


def nearest(name: str, known: Collection[str], noun: str) -> str:
    """A sentence that names the closest of the known names, or lists them."""
    from difflib import get_close_matches

    if close := get_close_matches(name.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The {noun}s are {', '.join(sorted(known)[:40])}." if known else ""


def refusal(sheet_name: str, faults: Mapping[int, Sequence[str]], *ending: str) -> InputError:
    """Faults that differ only in their numbers are said once, with the rows that share them."""
    kinds: dict[str, tuple[str, list[int]]] = {}
    for idx, messages in sorted(faults.items()):
        for message in dict.fromkeys(messages):
            kinds.setdefault(re.sub(r"\b\d[\d.]*", "", message), (message, []))[1].append(idx)
    lines = [f"{sheet_name}: {count(len(faults), 'row')} cannot run ({brief_ranges(faults, 40)})"]
    for message, (first, *others) in list(kinds.values())[:MOST_KINDS]:
        lines.append(f"  row {first}: " + message.replace("\n", "\n  "))
        if others:
            lines.append(f"    Likewise {name_rows(others, 40)}.")
    if len(kinds) > MOST_KINDS:
        lines.append(f"  and {count(len(kinds) - MOST_KINDS, 'other fault')}.")
    return InputError("\n".join([*lines, *ending]))
