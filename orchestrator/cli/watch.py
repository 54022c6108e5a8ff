"""`sweep watch`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.api.sweep import Sweep
from orchestrator.cli.options import open_sweep, sheet_option
from orchestrator.cli.output import say
from orchestrator.records.state import Status

if TYPE_CHECKING:
    from orchestrator.api.overview import Overview


@click.command()
@sheet_option
def command(sheet: Path | None) -> None:
    """A live status, which also does the keeper's work.

    It ends when the sweep has, with exit code 1 if a row is not done. Ctrl-C stops only the view.

    \b
    Examples:
      sweep watch
      sweep watch --sheet other.csv
    """
    sys.exit(exit_code(follow(open_sweep(sheet), None)))


def follow(sweep: Sweep, rows: list[int] | None, quiet: bool = False) -> "Overview":
    from orchestrator.cli.live import Live

    live = Live(quiet)
    try:
        overview = sweep.wait(rows, each=live)
    except KeyboardInterrupt:
        say("", "The jobs go on. `sweep cancel all` stops them.")
        sys.exit(130)
    live.finish()
    return overview


def exit_code(overview: "Overview") -> int:
    submitted = (row for row in overview.rows if row.status is not Status.NEW and not row.removed)
    return int(any(row.status is not Status.DONE or row.stale for row in submitted))
