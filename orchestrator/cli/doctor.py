"""`sweep doctor`."""

import shutil
import signal
import sys
from pathlib import Path

import click

from orchestrator.cli.options import json_option, sheet_option
from orchestrator.cli.output import print_json, print_lines, say
from orchestrator.records.errors import SweepError


@click.command()
@click.option(
    "--wait",
    type=click.IntRange(min=0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long the trial job may take to start.",
)
@sheet_option
@json_option
def command(wait: int, sheet: Path | None, as_json: bool) -> None:
    """Try a tiny job, and say whether sweeps will work here.

    It needs no sheet and no config. It exits with 1 if a check fails.

    \b
    Examples:
      sweep doctor
      sweep doctor --sheet scaling.csv --wait 600
    """
    from orchestrator.api.doctor.examination import examine
    from orchestrator.cli.screens.doctor import doctor_screen
    from orchestrator.store.recent import sheets_near

    for number in (signal.SIGTERM, signal.SIGHUP):  # As on Ctrl-C, the trial job is taken back.
        signal.signal(number, signal.default_int_handler)
    sheet = sheet or next((each for each in sheets_near(Path.cwd()) if each.exists()), None)
    found = examine(sheet, wait=wait, tell=lambda news: say(click.style(news, dim=True)))
    if as_json:
        print_json(found.as_json())
    else:
        print_lines(doctor_screen(found, shutil.get_terminal_size().columns))
    if found.failed:
        sys.exit(SweepError.exit_code)
