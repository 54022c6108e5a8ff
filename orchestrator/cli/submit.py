"""`sweep submit`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from orchestrator.api.sweep import Sweep
from orchestrator.cli.options import SHEET, json_option, rows_option, where_option
from orchestrator.cli.output import conclude, print_json, print_lines, say
from orchestrator.cli.watch import exit_code, follow

if TYPE_CHECKING:
    from orchestrator.api.submission import Submission


@click.command()
@click.argument("sheet", type=SHEET)
@rows_option
@where_option
@click.option("--stale", is_flag=True, help="Also start edited rows, each in a new run folder.")
@click.option("--keep", is_flag=True, help="Edited rows keep their runs, as after a rename.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing.")
@click.option("--wait", is_flag=True, help="Stay until the rows have ended.")
@click.option("--backend", type=click.Choice(["auto", "slurm", "local"]), help="Where to run.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option("--new", is_flag=True, help="For a copy of a filled sheet: run every row again.")
@click.option("--continues", type=SHEET, metavar="OLD", help="For a renamed sheet: its old name.")
@json_option
def command(sheet: Path, dry_run: bool, wait: bool, yes: bool, as_json: bool, **how: Any) -> None:
    """Check the rows, and start those that are not started.

    It is safe to run again, and returns at once: a keeper sees the rows through.

    \b
    Examples:
      sweep submit scaling.csv --dry-run
      sweep submit scaling.csv --rows 0-5 --wait
      sweep submit scaling.csv --where "num_gpu <= 8 and compute < 1e20"
    """
    sweep = Sweep(sheet)
    asks = not (yes or how["continues"]) and sys.stdin.isatty() and sys.stderr.isatty()
    shown: list[str] = []

    def ask(preview: "Submission") -> None:
        if preview.backend == "slurm" and preview.started:
            say(*_screen(preview))
            conclude(preview.warnings)
            shown.extend(preview.warnings)
            click.confirm("Submit?", default=True, abort=True, err=True)

    report = sweep.submit(dry_run=dry_run, confirm=ask if asks else None, **how)
    waits = wait and not dry_run and not report.errors
    if not as_json:
        print_lines(_screen(report))
    elif not waits:
        print_json(report)
    conclude([each for each in report.warnings if each not in shown], report.errors)
    if waits:
        overview = follow(sweep, report.selected, quiet=as_json)
        if as_json:
            print_json(asdict(report) | {"rows": overview.rows})
        sys.exit(exit_code(overview))


def _screen(report: "Submission") -> list[str]:
    from orchestrator.cli.screens.submission import submission_screen

    return submission_screen(report)
