"""`sweep plot`."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import open_sweep, several_rows_argument, sheet_option, where_option
from orchestrator.cli.output import (
    Column,
    coloured,
    conclude,
    key_columns,
    number,
    on_terminal,
    print_lines,
    table,
    width_of,
)

if TYPE_CHECKING:
    from orchestrator.commands.plot import Plot

_LOWEST, _HIGHEST = 10, 30  # The limits of the drawing's height, in lines.


@click.command()
@several_rows_argument
@click.option("--metric", metavar="NAME", help="Any that was logged. By default, the loss.")
@click.option(
    "--from",
    "first_step",
    type=click.IntRange(min=0),
    default=0,
    metavar="STEP",
    help="Start here.",
)
@click.option("--log", is_flag=True, help="Give the metric a logarithmic axis.")
@where_option
@sheet_option
def command(
    rows: tuple[str, ...],
    metric: str | None,
    first_step: int,
    log: bool,
    where: str | None,
    sheet: Path | None,
) -> None:
    """Draw rows' curves in the terminal.

    \b
    Examples:
      sweep plot 16,20
      sweep plot 16,20 --metric grad_norm --log
      sweep plot --where "width == 256" --metric val_loss --from 1000
    """
    chosen = ",".join(rows) or None
    found = open_sweep(sheet).plot(chosen, metric=metric, where=where, first_step=first_step)
    width, height = shutil.get_terminal_size()
    colour = on_terminal() and not os.environ.get("NO_COLOR")
    legend = _legend(found, width, colour)
    room = min(_HIGHEST, max(_LOWEST, height - len(legend) - 7))
    heading = f"{click.style(found.overview.sweep, bold=True)}: {found.metric} by step"
    print_lines([heading, found.draw(width, room, colour=colour, log=log), "", *legend])
    conclude(found.warnings)


def _legend(found: Plot, width: int, colour: bool) -> list[str]:
    by_idx = {entry.idx: entry for entry in found.overview.entries}
    entries, curves = [by_idx[idx] for idx in found.curves], found.curves.values()
    first = [
        Column("", found.marks(colour=colour)),
        Column("idx", [str(entry.idx) for entry in entries], right=True),
    ]
    figures = [
        Column("step", [f"{curve.steps[-1]:,}" for curve in curves], right=True),
        Column("last", [number(curve.values[-1]) for curve in curves], right=True),
        Column("lowest", [number(min(curve.values)) for curve in curves], right=True),
        Column("highest", [number(max(curve.values)) for curve in curves], right=True),
        Column("status", [coloured(entry.report.status) for entry in entries]),
    ]
    keys = key_columns(found.overview.plan, entries, width - width_of([*first, *figures]))
    return table([*first, *keys.values(), *figures])
