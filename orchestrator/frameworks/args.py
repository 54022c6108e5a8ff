"""Looking up what a row's `args` say."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from jinja2 import UndefinedError

from orchestrator.model.errors import RowError
from orchestrator.sheet.values import Text

Args = Mapping[str, Any] | str
"""The `[args]` table, or an `args` cell that holds a command line."""


def as_table(args: Args) -> dict[str, Any]:
    """Flags by their names without the dashes, so that one can be looked up."""
    if not isinstance(args, str):
        return {name.lstrip("-"): value for name, value in args.items()}
    found: dict[str, list[str]] = {}
    values = None
    for text in shlex.split(args):
        if text.startswith("--"):
            name, *values = text[2:].split("=", 1)
            found[name] = values
        elif values is None:
            raise RowError(f"args starts with {text!r}. Start it with a --flag.")
        else:
            values.append(text)
    return {name: each[0] if len(each) == 1 else each or True for name, each in found.items()}


def as_switch(value: Any) -> bool | None:
    """Whether a value turns a flag on or off; None if it is the flag's argument."""
    if isinstance(value, Text):
        return None
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return value if isinstance(value, bool) else None


def as_steps(value: Any, end: int | None = None) -> int | None:
    """A number below 1 is a share of a run that ends at `end`. None if it cannot be told."""
    try:
        number = float(value)
        if 0 < number < 1:
            return end and math.ceil(number * end)
        return int(number) if number >= 0 else None
    except (TypeError, ValueError, OverflowError, UndefinedError):
        return None


def as_count(value: Any) -> int | None:
    return as_steps(value) or None
