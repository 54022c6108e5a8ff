"""`sweep cancel`."""

from pathlib import Path
from typing import Any

import click

from orchestrator.cli import options
from orchestrator.cli.output import report_change


@click.command()
@options.rows_argument
@options.where_option
@options.status_option
@options.stage_option
@options.sheet_option
@options.json_option
def command(sheet: Path | None, as_json: bool, **which: Any) -> None:
    """Stop rows. They stay cancelled until they are retried.

    \b
    Examples:
      sweep cancel 39
      sweep cancel --where "hidden_size > 1024" --status queued
      sweep cancel all
    """
    report_change(options.open_sweep(sheet, guess=False).cancel(**which), "cancelled", as_json)
