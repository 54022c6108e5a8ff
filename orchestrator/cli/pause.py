"""`sweep pause`."""

from pathlib import Path
from typing import Any

import click

from orchestrator.cli import options
from orchestrator.cli.output import report_change


@click.command()
@options.rows_argument
@options.where_option
@options.status_option
@click.option("--now", is_flag=True, help="Also have running rows save and stop.")
@options.sheet_option
@options.json_option
def command(sheet: Path | None, as_json: bool, **which: Any) -> None:
    """Take the sweep, or some rows, out of the queue until `resume`.

    \b
    Examples:
      sweep pause
      sweep pause --now
      sweep pause --where "num_gpu > 8"
    """
    report_change(options.open_sweep(sheet, guess=False).pause(**which), "paused", as_json)
