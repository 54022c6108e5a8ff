"""`sweep watch`."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import open_sweep, sheet_option
from orchestrator.cli.output import on_terminal, print_lines, say
from orchestrator.cli.status import status_screen
from orchestrator.commands.sweep import Sweep
from orchestrator.model.state import Status

if TYPE_CHECKING:
    from orchestrator.commands.status import Overview

_UP_AND_CLEAR = "\x1b[{}F\x1b[J"  # Moves the cursor up so many lines, and clears all below it.


@click.command()
@sheet_option
def command(sheet: Path | None) -> None:
    """A live status, which also does the keeper's work.

    It ends when the sweep has, with exit code 1 if a row or a stage is not done.
    A row that was pruned does not count.
    Ctrl-C stops only the view.

    \b
    Examples:
      sweep watch
      sweep watch --sheet other.csv
    """
    sys.exit(exit_code(follow(open_sweep(sheet), None)))


def follow(sweep: Sweep, rows: list[int] | None, quiet: bool = False) -> Overview:
    """Show a live status until these rows have ended. `quiet` keeps it off stdout."""
    live = LiveStatus(quiet)
    try:
        overview = sweep.wait(rows, each=live)
    except KeyboardInterrupt:
        say("", "The jobs go on. `sweep cancel all` stops them.")
        sys.exit(130)
    live.finish()
    return overview


def exit_code(overview: Overview) -> int:
    submitted = (row for row in overview.rows if row.status is not Status.NEW and not row.removed)
    kept = (row for row in submitted if row.beaten_by is None or row.stale)
    runs = (each for row in kept for each in (row, *row.stages.values()))
    wanted = (each for each in runs if each.status is not Status.NEW and not each.removed)
    return int(any(each.status is not Status.DONE or each.stale for each in wanted))


class LiveStatus:
    """Redraws in place on a terminal. Elsewhere it says each change of the counts on stderr."""

    def __init__(self, quiet: bool = False) -> None:
        self._redraws = on_terminal() and not quiet
        self._shown: list[str] = []

    def __call__(self, overview: Overview) -> None:
        width, height = shutil.get_terminal_size()
        lines = status_screen(overview, width, height - 1, bars=self._redraws)
        if self._redraws:
            if self._shown:
                print(_UP_AND_CLEAR.format(len(self._shown)), end="")
            print_lines(lines)
        elif lines[1:2] != self._shown[1:2]:
            say(f"{overview.sweep}: {lines[1]}")
        self._shown = lines

    def finish(self) -> None:
        if not self._redraws:
            say("", *self._shown)
