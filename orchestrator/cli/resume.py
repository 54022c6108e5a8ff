"""`sweep resume`."""

from pathlib import Path
from typing import Any

import click

from orchestrator.cli import options
from orchestrator.cli.output import report_change


@click.command()
@options.rows_argument
@options.where_option
@options.status_option
@options.sheet_option
@options.json_option
def command(sheet: Path | None, as_json: bool, **which: Any) -> None:
    """Bring back what a pause holds. Cancelled rows stay cancelled.

    \b
    Examples:
      sweep resume
      sweep resume 0-5
    """
    report_change(options.open_sweep(sheet, guess=False).resume(**which), "resumed", as_json)
