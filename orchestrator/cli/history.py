"""`sweep history`: a summary, then the events in order."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import json_option, open_sweep, rows_argument, sheet_option
from orchestrator.cli.output import (
    Column,
    clip,
    conclude,
    date_and_time,
    hours,
    on_terminal,
    print_json,
    print_lines,
    table,
    width_of,
)
from orchestrator.model.units import brief_ranges, count

if TYPE_CHECKING:
    from orchestrator.commands.history import History
    from orchestrator.model.event import Event

_COLOURS = {"done": "green", "failed": "red", "blocked": "red", "preempted": "yellow"}


@click.command()
@rows_argument
@click.option("--since", metavar="WHEN", help="12h, 2d, 18:00, yesterday or '2026-03-01 18:00'.")
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the newest N events.")
@click.option("--all", "whole", is_flag=True, help="List every event, not only one screen.")
@sheet_option
@json_option
def command(
    rows: str | None,
    since: str | None,
    last: int | None,
    whole: bool,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Show what happened, in order, and who asked for it.

    \b
    Examples:
      sweep history --since 12h
      sweep history 39
      sweep history | grep preempted
    """
    found = open_sweep(sheet).history(rows, since=since, last=last)
    if as_json:
        return print_json(found.as_json())
    width, height = shutil.get_terminal_size() if on_terminal() else (None, None)
    if whole or rows or last:
        width = height = None
    print_lines([_heading(found), *_listing(found.events, width, height)])
    return conclude(found.warnings)


def _heading(found: History) -> str:
    summary, name = found.summary, click.style(found.sweep, bold=True)
    start = found.events[0].time if found.events and found.since is None else found.since
    since = "" if start is None else f", since {date_and_time(start)}"
    if not found.events:
        return f"{name}{since}: nothing happened."
    facts = f"{summary.done:,} finished, {summary.failed:,} failed, {summary.preempted:,} preempted"
    lost = f"; {hours(summary.gpu_hours_lost)} GPU-hours lost" if summary.gpu_hours_lost else ""
    return f"{name}{since}: {facts}{lost}"


def _listing(events: Sequence[Event], width: int | None, height: int | None) -> list[str]:
    """Rows to which the same thing happened at the same moment share a line."""
    alike = groupby(events, lambda each: (each.time, each.stage, each.event, each.by, each.detail))
    groups = [list(group) for _, group in alike]
    if not groups:
        return []
    shown = groups[-max(3, height - 5) :] if height else groups
    firsts = [group[0] for group in shown]
    columns = [
        Column("time", [date_and_time(each.time) for each in firsts]),
        Column("rows", list(map(_rows, shown))),
        Column("event", [click.style(e.event, fg=_COLOURS.get(e.event)) for e in firsts]),
        Column("by", [each.by or "" for each in firsts]),
    ]
    columns = [column for column in columns if any(column.cells)]
    room = max(20, width - width_of(columns)) if width else 1000
    lines = table([*columns, Column("", [clip(each.detail, room) for each in firsts])])
    if hidden := len(events) - sum(map(len, shown)):
        lines.insert(
            1, click.style(f"{count(hidden, 'earlier event')} (--all lists them)", dim=True)
        )
    return ["", *lines]


def _rows(group: Sequence[Event]) -> str:
    first = group[0]
    if first.idx is None:
        return "all"
    rows = brief_ranges((each.idx or 0 for each in group), 3) if group[1:] else str(first.idx)
    return f"{rows} {first.stage}" if first.stage else rows
