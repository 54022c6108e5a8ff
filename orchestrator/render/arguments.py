"""The config's `[args]` as a script's command line: flags, or Hydra's overrides."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jinja2 import Undefined

from orchestrator.config.conditions import may_mean_false
from orchestrator.config.expressions import plain
from orchestrator.config.spelling import StatedSwitch, checked, is_label, map_leaves
from orchestrator.frameworks.args import Args, as_switch
from orchestrator.model.errors import RowError
from orchestrator.render.quoting import CONTINUED, Raw, refused, word
from orchestrator.sheet.values import Boolean, Text, is_numeral

if TYPE_CHECKING:
    from orchestrator.render.switches import TrainerOptions

Trainer = Callable[[], "TrainerOptions"]
"""Finds the trainer's options. That is slow, so it is called only for what may be a switch."""

_BARE_FOR_HYDRA = re.compile(r"[\w./:@+-]+|\[.*\]|\{.*\}", re.ASCII)


def flags(args: Args, switches: bool | None = True, trainer: Trainer | None = None) -> Raw:
    """`--name value` for each entry, one a line.

    With `switches`, true is a bare flag and false is left out. Without, they are values. If it is
    None, they are spelt as the trainer's parser takes them.
    """
    if isinstance(args, str):
        return Raw(word(shlex.split(args)))
    lines = []
    for name, value in args.items():
        flag = name if name.startswith("-") else f"--{name}"
        if (words := _switch_words(flag, value, switches, trainer)) is not None:
            lines.append(word(words))
        elif value is not None:
            text = word(_as_json(value) if type(value) is dict else value)
            empty = "" if isinstance(value, list) else "''"
            lines.append(f"{word(flag)} {text or empty}".rstrip())
    return Raw(CONTINUED.join(filter(None, lines)))


def _switch_words(
    flag: str, value: Any, switches: bool | None, trainer: Trainer | None
) -> tuple[str, ...] | None:
    """The words that turn the flag on or off. None if the value is an ordinary argument."""
    if isinstance(value, StatedSwitch):
        if value:
            return (flag,)
        return (value.off,) if value.off else ()
    is_zero = isinstance(value, int | float) and not isinstance(value, bool) and value == 0
    may_be_off = switches is None and (is_zero or may_mean_false(value))
    if may_be_off and trainer and trainer().takes_any_text_for_true(flag):
        fault = f"{flag} is {value}, which the trainer's `type=bool` takes for true. Write FALSE."
        return (flag, "") if is_zero else (refused(fault),)
    is_on = as_switch(value)
    if switches is False or (is_on is None and not isinstance(value, Boolean)):
        return None
    known = trainer().switch(flag, word(value)) if switches is None and trainer else None
    if is_on is None:  # A cell that says yes or no may also be one of an option's choices.
        return (known.on if value else known.off) if known else None
    if is_on:
        return known.on if known and known.on is not None else (flag,)
    # A cell's FALSE must turn the option off. The config's own false may just mean "no flag".
    is_cell = isinstance(value, Boolean)
    if known and known.off is not None and (is_cell or known.on_by_default):
        return known.off
    if switches or not is_cell:
        return ()
    fault = (
        f"{flag} is {value}, and sweep cannot see how the trainer turns it off. In [args], add to "
        f"its column `| switch` if leaving {flag} out does, `| switch('--no-{flag.lstrip('-')}')` "
        f"if such a flag does, or `| text` to pass {flag} {value}."
    )
    return (refused(fault),)


def overrides(args: Args, defaults: Mapping[str, Any] = {}) -> Raw:
    """`name=value` for each entry. Hydra's own flags, such as `--config-name`, go first."""
    if isinstance(args, str):
        return Raw(f"{flags(args)} {overrides(defaults)}")
    options = {name: value for name, value in args.items() if name.startswith("-")}
    settings = dict(_dotted({**defaults, **args}))
    words = (_override(name, value) for name, value in settings.items() if name not in options)
    return Raw(CONTINUED.join(filter(None, [flags(options), *map(word, words)])))


def _as_json(table: dict[str, Any]) -> str:
    """FALSE is written as false, since the text "FALSE" would be true to a trainer."""

    def leaf(value: Any) -> Any:
        return checked(value) if (is_on := as_switch(value)) is None else is_on

    return json.dumps(map_leaves(leaf, table), default=str)


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `optim.lr = 0.1` as a table within a table."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _override(name: str, value: Any) -> str | Undefined:
    if isinstance(value, Undefined):
        return value
    return name if name.startswith("~") and value is True else f"{name}={_for_hydra(value)}"


def _for_hydra(value: Any) -> str:
    """Hydra parses a value again after the shell has, and takes `a,b` for a sweep of its own."""
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_for_hydra(item)}" for key, item in value.items()) + "}"
    text = str(value).lower() if isinstance(value, bool) else str(plain(checked(value)))
    if isinstance(value, float) and is_label(text):
        raise RowError(
            f"Hydra would read {text} as {float(value)}. For that number, write it so in the cell. "
            "For a name, add `| text` to its column in [args]."
        )
    is_text = isinstance(value, Text) or (isinstance(value, str) and is_label(text))
    if _BARE_FOR_HYDRA.fullmatch(text) and not (is_text and is_numeral(text)):
        return text
    # A backslash is special only where a quote follows it.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', r"\"") + '"'
