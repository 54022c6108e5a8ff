"""`sweep status`: the counts, what needs the user, then as many rows as fit."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli import options
from orchestrator.cli.output import (
    GAP,
    Column,
    bar,
    clip,
    coloured,
    hours,
    key_columns,
    loss,
    on_terminal,
    print_json,
    print_lines,
    table,
    width_of,
    wrap,
)
from orchestrator.model.state import Status
from orchestrator.model.units import brief_time, count
from orchestrator.policy.attempts import CONTINUES

if TYPE_CHECKING:
    from orchestrator.commands.status import Overview
    from orchestrator.policy.finish import Finish
    from orchestrator.results.needs_you import Notice
    from orchestrator.results.view import Entry, RowStatus

_TALLY_ORDER = ("done", "running", "queued", "waiting", "failed", "cancelled", "unknown", "new")
_ROW_ORDER = ("running", "unknown", "queued", "waiting", "failed", "done", "cancelled", "new")
_DEEPEST = 6  # Deeper branches are indented no further.
_NOTE_WIDTH = 26  # A longer note gets only the room that the key columns leave over.


@click.command()
@options.rows_option
@options.where_option
@options.status_option
@click.option("--all", "every_row", is_flag=True, help="List every row, not only one screen.")
@options.sheet_option
@options.json_option
def command(
    rows: str | None,
    where: str | None,
    status: str | None,
    every_row: bool,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Show where the rows stand, on one screen.

    It only reads, so a colleague without write access can run it.

    \b
    Examples:
      sweep status
      sweep status --where "hidden_size == 256"
      sweep status --status failed --json
    """
    overview = options.open_sweep(sheet).status(rows, where=where, status=status)
    if as_json:
        return print_json(overview.as_json())
    width, height = shutil.get_terminal_size()
    whole = every_row or rows or where or status
    return print_lines(status_screen(overview, width, None if whole else height - 1, on_terminal()))


def status_screen(overview: Overview, width: int, height: int | None, bars: bool) -> list[str]:
    """With no `height`, every row is listed."""
    lines = [*_heading(overview, width), ""]
    if notices := overview.notices(everything=height is None):
        needs = (line for notice in notices for line in _notice(notice, width))
        lines += [click.style("Needs you", bold=True), *needs, ""]
    entries = overview.entries
    if height is None or len(entries) < height - len(lines):
        return lines + _rows(overview, _as_tree(entries), width, bars)
    ranked = sorted(entries, key=lambda entry: _ROW_ORDER.index(_current(entry.report)[1].status))
    room = max(3, height - len(lines) - 2)
    rest = _tally([entry.report for entry in ranked[room:]], plain=True)
    more = [click.style(clip(f"and {rest} (--all lists them)", width), dim=True)] if rest else []
    return lines + _rows(overview, _as_tree(ranked[:room]), width, bars) + more


def _notice(notice: Notice, width: int) -> list[str]:
    if notice.command:
        heading = click.style(clip(f"  {notice.text}", width - len(notice.command) - 2), fg="red")
        lines = [heading + click.style(f"  {notice.command}", dim=True)]
    elif notice.wraps:
        lines = wrap(notice.text, width, "  ")
    else:
        lines = [clip(f"  {notice.text}", width)]
    if notice.detail:
        lines.append(clip(f"    {notice.detail}", width))
    return lines


def _heading(overview: Overview, width: int) -> list[str]:
    from orchestrator.results.needs_you import stages_by_name

    place = f" on {overview.site} ({overview.backend})" if overview.backend else ", not submitted"
    facts = f"{count(len(overview.entries), 'row')}{place}"
    if (keeper := overview.keeper) and keeper.last_ran:
        facts += f" · keeper ran {brief_time(time.time() - keeper.last_ran)} ago"
    elif keeper and keeper.alive:
        facts += " · keeper queued"
    name = clip(overview.sweep, width // 2)
    lines = [click.style(name, bold=True) + clip(f": {facts}", width - len(name))]
    tally = _tally(overview.rows, plain=False)
    lines.append(tally if len(click.unstyle(tally)) <= width else tally.replace(" · ", " "))
    for name, stages in stages_by_name(overview.rows).items():
        lines.append(clip(f"{name}: {_tally(stages, plain=True)}", width))
    spend = overview.spend
    if spend.spent or spend.left:
        lost = f" ({hours(spend.lost)} lost to restarts)" if spend.lost else ""
        left = f", about {hours(spend.left)} left" if spend.left else ""
        lines.append(clip(f"GPU-hours: {hours(spend.spent)} spent{lost}{left}", width))
    if spend.billed > 1.25 * spend.spent:
        idle = f"{hours(spend.billed - spend.spent)} of them for GPUs that stood idle"
        lines.append(clip(f"Billed: {hours(spend.billed)} GPU-hours, {idle}", width))
    if pruned := sum(row.beaten_by is not None for row in overview.rows):
        saved = f", which saved about {hours(spend.saved)} GPU-hours" if spend.saved else ""
        lines.append(clip(f"Pruned: {count(pruned, 'row')}{saved}", width))
    if overview.finish:
        lines += wrap(_finish(overview.finish), width)
    if overview.excluded_nodes:
        lines.append(clip(f"Nodes that keep failing: {', '.join(overview.excluded_nodes)}", width))
    return lines


def _finish(finish: Finish) -> str:
    moment = time.strftime("%a %H:%M", time.localtime(time.time() + finish.seconds))
    when = f"{brief_time(finish.seconds)} ({moment})"
    rest = f", without the {finish.left_out:,} that cannot start" if finish.left_out else ""
    return f"Ends in about {when}, with {finish.at_once} running at a time{rest}."


def _tally(rows: Sequence[RowStatus], plain: bool) -> str:
    counts = Counter(None if row.ended_stale else row.status for row in rows)
    parts = {s: f"{counts[s]:,} {s}" for s in map(Status, _TALLY_ORDER) if counts[s]}
    words = [text if plain else coloured(status, text) for status, text in parts.items()]
    if stale := counts[None]:
        words.append(f"{stale:,} stale")
    return (", " if plain else " · ").join(words)


def _as_tree(entries: Sequence[Entry]) -> list[tuple[int, Entry]]:
    """Each branch under its parent, if that is shown, with its depth."""
    shown = {entry.idx for entry in entries}
    under: dict[int | None, list[Entry]] = {}
    for entry in entries:
        parent = entry.report.parent
        under.setdefault(parent.idx if parent and parent.idx in shown else None, []).append(entry)
    tree: list[tuple[int, Entry]] = []
    while under:  # This repeats only if some rows are each other's parents.
        roots = under.pop(None) if None in under else under.popitem()[1]
        stack = [(0, entry) for entry in reversed(roots)]
        while stack:
            tree.append(stack.pop())
            depth, entry = tree[-1]
            stack += [(depth + 1, branch) for branch in reversed(under.pop(entry.idx, []))]
    return tree


def _rows(overview: Overview, tree: list[tuple[int, Entry]], width: int, bars: bool) -> list[str]:
    entries = [entry for _, entry in tree]
    rows = [entry.report for entry in entries]
    if not rows:
        return []
    labels = [f"{' ' * min(d - 1, _DEEPEST)}└ {e.idx}" if d else str(e.idx) for d, e in tree]
    first = Column("idx", labels, right=not any(depth for depth, _ in tree))
    notes = list(map(_note, rows))
    figures = [
        Column("status", [_status(row) for row in rows]),
        Column("progress", [_progress(row, bars) for row in rows], right=True),
        Column("loss", [_loss(row) for row in rows], right=True),
        Column(
            "forecast", [loss(r.forecast.value) if r.forecast else "" for r in rows], right=True
        ),
        Column("stage", list(map(_stage, rows))),
        Column("", [clip(note, _NOTE_WIDTH) for note in notes]),
    ]
    figures = [column for column in figures if any(column.cells)]
    while len(figures) > 1 and width_of([first, *figures]) > width + len(GAP):
        figures.pop()
    keys = key_columns(overview.plan, entries, width + len(GAP) - width_of([first, *figures]))
    columns = [first, *keys.values(), *figures]
    if not columns[-1].header:
        room = width - width_of(columns[:-1])
        columns[-1] = Column("", [clip(note, room) for note in notes])
    return table(columns)


def _status(row: RowStatus) -> str:
    return click.style("stale", fg="yellow") if row.ended_stale else coloured(row.status)


def _current(row: RowStatus) -> tuple[str, RowStatus]:
    """What to show of a row: itself, or once it is done, its unfinished or else its last stage."""
    stages = list(row.stages.items())
    if row.status is not Status.DONE or not stages:
        return "", row
    unfinished = (each for each in stages if each[1].status is not Status.DONE or each[1].stale)
    return min(unfinished, key=lambda each: each[1].status is Status.WAITING, default=stages[-1])


def _stage(row: RowStatus) -> str:
    name, stage = _current(row)
    return f"{name} {_status(stage)}" if name and not row.ended_stale else ""


def _progress(row: RowStatus, bars: bool) -> str:
    if row.step is None or row.ended_stale:
        return ""
    if not row.total_steps:
        return f"step {row.step}"
    # A trainer that counts steps from 0 is done one step short of its total.
    step = row.step + 1 if row.status is Status.DONE else row.step
    fraction = min(1, step / row.total_steps)
    percent = f"{int(100 * fraction):3}%"
    return f"{bar(fraction, 8)} {percent}" if bars else percent


def _loss(row: RowStatus) -> str:
    """The validation loss of a row that is done, and otherwise the training loss."""
    final = row.status is Status.DONE and not row.val_is_old
    choices = (row.val_loss, row.train_loss) if final else (row.train_loss, row.val_loss)
    return "" if row.ended_stale else loss(next((c for c in choices if c is not None), None))


def _note(row: RowStatus) -> str:
    if row.status is Status.RUNNING:
        facts = [f"{brief_time(row.seconds_left)} left"] if row.seconds_left else []
        if row.attempts > 1:
            facts.append(f"attempt {row.attempts}")
        return ", ".join(facts)
    if row.beaten_by is not None and not row.removed:
        return f"pruned, beaten by row {row.beaten_by}"
    reason = row.reason if row.status is Status.FAILED or row.reason in CONTINUES else None
    said = [reason, row.note, "imported" if row.imported else None]
    return "removed" if row.removed else ", ".join(filter(None, said))
