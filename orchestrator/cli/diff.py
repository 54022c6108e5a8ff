"""`sweep diff`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import (
    index_argument,
    json_option,
    open_sweep,
    sheet_option,
    stage_option,
)
from orchestrator.cli.output import (
    Column,
    clip,
    conclude,
    number,
    print_json,
    print_lines,
    section,
    table,
)
from orchestrator.model.units import count

if TYPE_CHECKING:
    from orchestrator.commands.diff import Diff

_MOST_LINES = 40  # Longer changes of the code are only listed, unless --all is given.
_COLOURS = {"-": "red", "+": "green", "@": "cyan"}


@click.command()
@index_argument
@click.argument("other", type=click.IntRange(min=0), required=False)
@click.option("--all", "whole", is_flag=True, help="Print the code's changes, however long.")
@stage_option
@sheet_option
@json_option
def command(
    idx: int, other: int | None, whole: bool, stage: str | None, sheet: Path | None, as_json: bool
) -> None:
    """Show how two rows differ, or one from what it last ran.

    \b
    Examples:
      sweep diff 16 20
      sweep diff 16
    """
    found = open_sweep(sheet).diff(idx, other, stage=stage)
    if as_json:
        return print_json(found.as_json())
    print_lines(_screen(found, whole))
    return conclude(found.warnings)


def _screen(found: Diff, whole: bool) -> list[str]:
    from orchestrator.results.origins import brief_versions

    first, *others = found.rows
    headers = [f"row {idx}" for idx in found.rows] if others else ["last ran", "now"]
    what = f"rows {first} and {others[0]}" if others else f"row {first} and what it last ran"
    parts = {
        "values": _pairs(found.values, headers),
        "results": _pairs(found.results, headers),
        "script": _changes([line for line in found.script if line[0] != "@"]),
    }
    if found.code:
        versions = " → ".join(brief_versions(each or "") for each in found.code)
        parts["code"] = [versions, *_files(found.files, whole)]
    differing = ", ".join(name for name, lines in parts.items() if lines)
    verdict = f"differ in {differing}" if differing else "do not differ"
    heading = f"{click.style(found.sweep, bold=True)}: {what} {verdict}."
    return [heading, *(line for k, lines in parts.items() for line in section(k.title(), lines))]


def _pairs(pairs: Mapping[str, Sequence[object]], headers: list[str]) -> list[str]:
    cells = [_as_texts(pair) for pair in pairs.values()]
    sides = (Column(header, [each[n] for each in cells]) for n, header in enumerate(headers))
    return table([Column("", list(pairs)), *sides]) if pairs else []


def _as_texts(pair: Sequence[object]) -> list[str]:
    """Numbers are rounded, unless they would then look the same."""
    spell = str if len(set(map(number, pair))) == 1 else number
    return ["(empty)" if value is None else clip(spell(value), 1000) for value in pair]


def _files(files: Mapping[str, Sequence[str]], whole: bool) -> list[str]:
    """Each file's changes, or if those are long only how many lines they have."""
    if whole or sum(map(len, files.values())) <= _MOST_LINES:
        named = ([click.style(name, bold=True), *_changes(lines)] for name, lines in files.items())
        return [line for lines in named for line in lines]
    changed = {name: sum(line[0] in "+-" for line in lines) for name, lines in files.items()}
    listed = [f"{name}: {count(lines, 'line')}" for name, lines in changed.items()]
    rest = f"and {count(len(listed) - _MOST_LINES, 'more file')} " if listed[_MOST_LINES:] else ""
    return [*listed[:_MOST_LINES], click.style(f"{rest}(--all prints the changes)", dim=True)]


def _changes(lines: Sequence[str]) -> list[str]:
    return [
        click.style(clip(line.expandtabs(4), 10_000), fg=_COLOURS.get(line[0])) for line in lines
    ]
