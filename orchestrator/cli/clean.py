"""`sweep clean`."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli import options
from orchestrator.cli.output import Column, conclude, print_json, print_lines, short_path, table

if TYPE_CHECKING:
    from orchestrator.commands.clean import Cleaning

_WHAT = {
    "run": "superseded run",
    "checkpoint": "earlier checkpoint",
    "pin": "pin of done branches",
    "snapshot": "unused snapshot",
    "leftover": "left by a clean",
}


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Delete it.")
@options.sheet_option
@options.json_option
def command(sheet: Path | None, as_json: bool, yes: bool) -> None:
    """List the folders and checkpoints that can go. Only --yes deletes.

    Logs, results, and all that an unfinished row needs, stay.

    \b
    Examples:
      sweep clean
      sweep clean --yes
    """
    report = options.open_sweep(sheet, guess=not yes).clean(yes=yes)
    if as_json:
        print_json(report)
    else:
        print_lines(_screen(report))
    conclude(report.warnings, report.errors)


def _screen(report: Cleaning) -> list[str]:
    if not report.items:
        return [f"{report.sweep}: nothing to clean."]
    lines = []
    for (kind, _), group in groupby(report.items, lambda i: (i.kind, Path(i.path).parent)):
        items = list(group)
        for alike in [items] if kind == "checkpoint" else [[item] for item in items]:
            path = short_path(alike[0].path)
            if len(alike) > 1:
                path += f" to {Path(alike[-1].path).name} ({len(alike)})"
            lines.append((_size(sum(item.bytes for item in alike)), _WHAT[kind], path))
    sizes, whats, paths = zip(*lines, strict=True)
    listing = table([Column("frees", sizes, right=True), Column("what", whats), Column("", paths)])
    total = _size(report.bytes)
    if not report.deleted:
        return [*listing, f"{report.sweep}: {total} can go. `sweep clean --yes` deletes it."]
    freed = f"less than {total}" if report.errors else total
    return [*listing, f"{report.sweep}: freed {freed}."]


def _size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} B"
