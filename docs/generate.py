"""Brings the parts of docs/reference/ that come from the code up to date. `make docs` runs it.

A page marks such a part in one of two ways:

- `<!-- generated: KIND NAME -->`, up to `<!-- end -->`. KIND is a key of `WRITERS`. The last column
  of a table of keys, fields or methods is written in the page by hand, and is kept.
- `1,000<!-- sheet.cells.MAX_COLUMNS -->`, for a number that is a constant of the package.
"""

import inspect
import json
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec import inspect as types

from orchestrator import Sweep
from orchestrator.cli import SECTIONS, main
from orchestrator.config.file import Config
from orchestrator.model.settings import RetryPolicy
from orchestrator.model.units import brief_time

PAGES = sorted(Path(__file__).with_name("reference").glob("*.md"))
UNDESCRIBED = "NOT YET DESCRIBED"
COMMON = 3  # A flag that so many commands have is described once, above them all.

_BLOCK = re.compile(r"(<!-- generated: (\w+) ?(\S*) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
_CONSTANT = re.compile(r"[\d,]+(<!-- ([\w.]+) -->)")
_TYPE_NAMES = {
    types.StrType: "text",
    types.IntType: "integer",
    types.FloatType: "number",
    types.BoolType: "boolean",
    types.ListType: "list",
    types.VarTupleType: "list",
    types.TupleType: "list",
    types.NoneType: "null",
    types.EnumType: "text",
}

Meanings = Mapping[str, str]
"""The hand-written last cell of each line of a table, by the name in its first cell."""


def regenerated(text: str) -> str:
    def block(found: re.Match[str]) -> str:
        opening, kind, name, old, closing = found.groups()
        meanings = dict(re.findall(r"(?m)^\| `\[?(\w+).* \| (.*) \|$", old))
        return f"{opening}\n{WRITERS[kind](name, meanings)}\n{closing}"

    text = _CONSTANT.sub(lambda found: f"{_resolve(found[2]):,}{found[1]}", text)
    return _BLOCK.sub(block, text)


def config_keys(table: str, meanings: Meanings) -> str:
    """The keys of one table of the config, or without a name those at its top."""
    fields = _fields(Config)
    if table:
        kind = next(field.type for field in fields if field.name == table)
        kind = kind.value_type if isinstance(kind, types.DictType) else kind
        assert isinstance(kind, types.StructType)
        fields = kind.fields
    lines = []
    for field in fields:
        takes = _type_name(field.type, "table").removesuffix(" or null")
        key = f"[{field.name}]" if takes == "table" and not table else field.name
        default = _retry_default(field.name) if table == "retry" else field.default
        is_shown = isinstance(default, str | int | float) and default != ""
        shown = f"`{json.dumps(default)}`" if is_shown else ""
        lines.append([f"`{key}`", takes, shown, meanings.get(field.name, UNDESCRIBED)])
    return _table(["Key", "Takes", "Default", "Meaning"], lines)


def json_fields(record: str, meanings: Meanings) -> str:
    lines = (
        [f"`{field.name}`", _type_name(field.type, "object"), meanings.get(field.name, UNDESCRIBED)]
        for field in _fields(_resolve(record))
    )
    return _table(["Key", "Type", "Holds"], lines)


def methods(_: str, meanings: Meanings) -> str:
    lines = []
    for name in (name for name in vars(Sweep) if not name.startswith("_")):
        member, call = getattr(Sweep, name), name
        if callable(member):
            parameters = [
                each.replace(annotation=each.empty)
                for each in inspect.signature(member).parameters.values()
                if each.name != "self"
            ]
            # A default that is a function would be printed with its address in memory.
            call += re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(parameters)))
        lines.append([f"`{call}`", meanings.get(name, UNDESCRIBED)])
    return _table(["Member", "Gives"], lines)


def commands(_: str, __: Meanings) -> str:
    root = click.Context(main, info_name="sweep")
    contexts = {
        name: click.Context(command, root, name)
        for name in main.list_commands(root)
        if (command := main.get_command(root, name))
    }
    flags = {name: _flags(context) for name, context in contexts.items()}
    uses = Counter(flag for own in flags.values() for flag in own)
    common = [flag for flag in uses if uses[flag] >= COMMON]
    parts = ["## Flags that many commands share\n", _flag_table(common)]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        for name in names:
            command = contexts[name].command
            words, _, examples = inspect.cleandoc(command.help or "").partition("\b\nExamples:\n")
            usage = " ".join(["sweep", name, *command.collect_usage_pieces(contexts[name])])
            parts += [f"### sweep {name}\n", f"`{usage}`\n", f"{words.strip()}\n"]
            if examples:
                parts.append(f"```bash\n{inspect.cleandoc(examples)}\n```\n")
            if own := [flag for flag in flags[name] if flag not in common]:
                parts.append(_flag_table(own))
            if shared := [f"`{flag[0].split()[0]}`" for flag in flags[name] if flag in common]:
                parts.append(f"Shared flags: {', '.join(shared)}.\n")
    return "\n".join(parts)


WRITERS: dict[str, Callable[[str, Meanings], str]] = {
    "keys": config_keys,
    "json": json_fields,
    "methods": methods,
    "commands": commands,
}


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"orchestrator.{name}")


def _fields(record: type) -> tuple[types.Field, ...]:
    info = types.type_info(record)
    assert isinstance(info, types.StructType)
    return info.fields


def _retry_default(key: str) -> object:
    """`[retry]` leaves its defaults to the policy, which counts times in seconds."""
    field = next((f for f in msgspec.structs.fields(RetryPolicy) if f.name == key), None)
    if field is None:
        return None
    return brief_time(field.default).replace("h00m", "h") if field.type is float else field.default


def _type_name(kind: types.Type, mapping: str) -> str:
    """`mapping` is the word for a dict or a record: TOML and JSON have different ones."""
    if isinstance(kind, types.Metadata):
        return _type_name(kind.type, mapping)
    if isinstance(kind, types.LiteralType):
        return " or ".join(f"`{json.dumps(value)}`" for value in kind.values)
    if not isinstance(kind, types.UnionType):
        return _TYPE_NAMES.get(type(kind), mapping)
    names = [_type_name(each, mapping) for each in kind.types]
    return " or ".join(name for name in names if name != "integer" or "number" not in names)


def _flags(context: click.Context) -> list[tuple[str, str]]:
    options = (each for each in context.command.params if isinstance(each, click.Option))
    records = (each.get_help_record(context) for each in options)
    return [record for record in records if record]


def _flag_table(flags: Iterable[tuple[str, str]]) -> str:
    lines = ([f"`{flag}`".replace("|", "\\|"), " ".join(words.split())] for flag, words in flags)
    return _table(["Flag", "Meaning"], lines)


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    top, *rest = (f"| {' | '.join(cells)} |\n".replace("|  |", "| |") for cells in (header, *lines))
    return "".join([top, "|---" * len(header), "|\n", *rest])


if __name__ == "__main__":
    for page in PAGES:
        text = regenerated(page.read_text(encoding="utf-8"))
        page.write_text(text, encoding="utf-8")
        if UNDESCRIBED in text:
            print(f"{page}: write a meaning in place of each {UNDESCRIBED}.")
