"""The config's `[args]` as a script's command line: flags, or Hydra's overrides."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import Undefined

from orchestrator.config.expressions import plain
from orchestrator.frameworks.args import Args, as_switch
from orchestrator.render.quoting import CONTINUED, Raw, word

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
