"""`sweep retry`."""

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
@click.option("--fresh", is_flag=True, help="Start any ended row again, in a new run folder.")
@click.option("--resume", is_flag=True, help="Keep the checkpoint, whatever has changed.")
@click.option("--as-submitted", is_flag=True, help="Use the frozen script, whatever has changed.")
@click.option("--dry-run", is_flag=True, help="List the rows that would run, and change nothing.")
@options.sheet_option
@options.json_option
def command(sheet: Path | None, as_json: bool, **which: Any) -> None:
    """Resume failed and cancelled rows, and lift a pause for failures.

    Their scripts are made anew, from the sheet and the config as they are now.

    \b
    Examples:
      sweep retry 39
      sweep retry --status failed
      sweep retry 0-5 --fresh
      sweep retry --stage eval --status failed
    """
    report = options.open_sweep(sheet, guess=False).retry(**which)
    report_change(report, "would retry" if report.dry_run else "retrying", as_json)
