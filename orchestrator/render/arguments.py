"""The config's `[args]` as a script's command line: flags, or Hydra's overrides."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jinja2 import Undefined

from orchestrator.config.expressions import plain
from orchestrator.model.errors import RowError
from orchestrator.render.quoting import CONTINUED, Raw, word

if TYPE_CHECKING:
    from orchestrator.render.script import TemplateApi

Args = Mapping[str, Any] | str
"""The `[args]` table, or an `args` cell that holds a command line."""

_BARE_FOR_HYDRA = re.compile(r"[\w./:@+-]+|\[.*\]|\{.*\}", re.ASCII)


def flags(args: Args, switches: bool = True) -> Raw:
    """`--name value` for each entry, one a line.

    True is a bare flag and false is left out, unless `switches` is false: then they are values.
    """
    if isinstance(args, str):
        return Raw(word(shlex.split(args)))
    lines = []
    for name, value in args.items():
        flag, switch = word(name if name.startswith("-") else f"--{name}"), as_switch(value)
        if switch is not None and switches:
            lines += [flag] * switch
        elif value is not None:
            text = word(json.dumps(value, default=str) if isinstance(value, dict) else value)
            lines.append(f"{flag} {text or _empty(value)}".rstrip())
    return Raw(CONTINUED.join(lines))


def overrides(args: Args, defaults: Mapping[str, Any] = {}) -> Raw:
    """`name=value` for each entry. Hydra's own flags, such as `--config-name`, go first."""
    if isinstance(args, str):
        return Raw(f"{flags(args)} {overrides(defaults)}")
    options = {name: value for name, value in args.items() if name.startswith("-")}
    settings = dict(_dotted({**defaults, **args}))
    words = (_override(name, value) for name, value in settings.items() if name not in options)
    return Raw(CONTINUED.join(filter(None, [flags(options), *map(word, words)])))


class Table(dict[str, Any]):
    """Flags by their names without the dashes, so that a template can look one up."""

    def schedule_flags(
        self, sweep: TemplateApi, trainer: str, run_dir: str, ranks: int
    ) -> dict[str, Any]:
        """The flags that `[branch]` adds to these, for the trainer `huggingface` or `reference`."""
        from orchestrator.render import trainer_schedules

        if trainer == "reference":
            return trainer_schedules.reference(self, sweep, run_dir)
        return trainer_schedules.huggingface(self, sweep, run_dir, ranks)


def as_table(args: Args) -> Table:
    if not isinstance(args, str):
        return Table({name.lstrip("-"): value for name, value in args.items()})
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
    return Table(
        {name: each[0] if len(each) == 1 else each or True for name, each in found.items()}
    )


def as_switch(value: Any) -> bool | None:
    """Whether a value turns a flag on or off; None if it is the flag's argument."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return value if isinstance(value, bool) else None


def _empty(value: Any) -> str:
    return "" if isinstance(value, list) else "''"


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
    text = str(value).lower() if isinstance(value, bool) else str(plain(value))
    if _BARE_FOR_HYDRA.fullmatch(text):
        return text
    # A backslash is special only where a quote follows it.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', r"\"") + '"'
