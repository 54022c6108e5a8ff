"""`sweep doctor`."""

from __future__ import annotations

import shutil
import signal
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import is_remote, json_option, open_sweep, sheet_option
from orchestrator.cli.output import print_json, print_lines, say
from orchestrator.model.errors import SweepError
from orchestrator.model.units import count

if TYPE_CHECKING:
    from orchestrator.commands.doctor import Examination

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "unknown": "magenta"}
_INDENT = " " * 24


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
    from orchestrator.commands.doctor import examine
    from orchestrator.store.recent import sheets_near

    for number in (signal.SIGTERM, signal.SIGHUP):  # As on Ctrl-C, the trial job is cancelled.
        signal.signal(number, signal.default_int_handler)
    sheet = sheet or next((each for each in sheets_near(Path.cwd()) if each.exists()), None)
    here = (
        each for kind in ("csv", "tsv", "xlsx") for each in sorted(Path.cwd().glob(f"*.{kind}"))
    )
    sheet = sheet or next(filter(is_remote, here), None)  # It may never have been submitted.
    sheet = sheet and open_sweep(sheet).sheet
    found = examine(sheet, wait=wait, tell=lambda news: say(click.style(news, dim=True)))
    if as_json:
        print_json(found.as_json())
    else:
        print_lines(_screen(found, shutil.get_terminal_size().columns))
    if found.failed:
        sys.exit(SweepError.exit_code)


def _screen(found: Examination, width: int) -> list[str]:
    place = f"{found.site} ({found.backend})" if found.site else found.backend
    lines = [click.style(f"{found.sweep} on {place}" if found.sweep else place, bold=True)]
    room = max(30, width - len(_INDENT))
    for finding in found.findings:
        texts = [finding.detail, *(finding.cure or "").splitlines()]
        first, *rest = [line for text in texts for line in _wrapped(text, room)]
        verdict = click.style(f"{finding.verdict:7}", fg=_COLOURS[finding.verdict])
        lines += [f"  {verdict} {finding.check:13} {first}", *(_INDENT + line for line in rest)]
    return [*lines, _conclusion(found)]


def _wrapped(text: str, room: int) -> list[str]:
    if text.startswith(" "):  # A line of config, which must stay whole to be pasted.
        return [text]
    return textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)


def _conclusion(found: Examination) -> str:
    if found.failed:
        return f"{count(len(found.failed), 'check')} failed."
    if any(finding.verdict == "unknown" for finding in found.findings):
        return "Nothing failed, but not everything could be tried."
    return "Sweeps will work here."
