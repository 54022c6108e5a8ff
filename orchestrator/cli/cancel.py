"""`sweep cancel`."""

import sys
from pathlib import Path
from typing import Any

import click

from orchestrator.cli import options
from orchestrator.cli.output import hours, report_change, say
from orchestrator.commands.sweep import Sweep
from orchestrator.model.state import Status
from orchestrator.model.units import brief_ranges


@click.command()
@options.rows_argument
@options.where_option
@options.status_option
@options.stage_option
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@options.sheet_option
@options.json_option
def command(sheet: Path | None, as_json: bool, yes: bool, **which: Any) -> None:
    """Stop rows. They stay cancelled until they are retried.

    \b
    Examples:
      sweep cancel 39
      sweep cancel --where "hidden_size > 1024" --status queued
      sweep cancel all
    """
    sweep = options.open_sweep(sheet, guess=False)
    names_rows = any(which[key] for key in ("rows", "where", "status"))
    if names_rows and not (yes or as_json) and sys.stdin.isatty() and sys.stderr.isatty():
        _confirm(sweep, which)
    report_change(sweep.cancel(**which), "cancelled", as_json)


def _confirm(sweep: Sweep, which: dict[str, Any]) -> None:
    from orchestrator.commands.cancel import unsaved_hours
    from orchestrator.results.selection import Selection

    chosen = Selection(**which).apply(sweep.status().entries)
    runs = (run for entry in chosen for each in entry.with_stages for run in each.runs)
    running = [run for run in runs if run.status is Status.RUNNING]
    if len(rows := sorted({run.idx for run in running})) < 2:
        return
    losses = [unsaved_hours(sweep.paths, run) if run.attempts else None for run in running]
    known = [each for each in losses if each is not None]
    say(f"This stops {len(rows)} running rows ({brief_ranges(rows)}).")
    if sum(known):
        part = f", in the {len(known)} where that is known" if len(known) < len(running) else ""
        say(f"They may lose {hours(sum(known))} GPU-hours since their last checkpoints{part}.")
    say("`sweep pause --now` would give them time to save.")
    click.confirm("Cancel them?", abort=True, err=True)
