"""The "Needs you" part of `sweep status`: the most urgent first, and each cause once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from orchestrator.cli.output import clip, wrap
from orchestrator.model.attempt import Fault
from orchestrator.model.errors import spell_command
from orchestrator.model.state import ENDED, Status
from orchestrator.model.units import name_rows

if TYPE_CHECKING:
    from orchestrator.commands.status import Overview
    from orchestrator.results.view import RowStatus

MOST_CAUSES = 3

# A test for a row, and what the screen says of the rows that pass it.
_FLAGS: list[tuple[Callable[[RowStatus], bool], str]] = [
    (lambda r: r.diverging, "diverged, and still running"),
    (
        lambda r: r.restarted and r.status is not Status.DONE,
        "restarted from step 0, not from a checkpoint",
    ),
    (lambda r: r.stale, "stale, edited since submission (sweep submit --stale)"),
    (lambda r: r.removed and r.status not in ENDED, "removed from the sheet, but not cancelled"),
    (lambda r: r.val_is_old and r.status is Status.DONE, "val_loss is from long before the end"),
    (lambda r: r.ended_early, "done, but ended early, short of total_steps"),
    (
        lambda r: (
            r.status is Status.DONE
            and not r.ended_early
            and (r.step or 0) + 1 < 0.9 * (r.total_steps or 0)
        ),
        "done by its framework's word, well short of total_steps",
    ),
]


def needs_you(overview: Overview, width: int, everything: bool) -> list[str]:
    """Without `everything`, only the commonest causes of failure are spelt out."""
    rows = overview.rows
    lines = [line for warning in overview.warnings for line in wrap(warning, width, "  ")]
    if overview.pause:
        lines += ["  Paused, since rows keep failing alike. Mend the cause, then: sweep retry"]
    lines += _failures([row for row in rows if row.status is Status.FAILED], width, everything)
    lines += _blocked(overview, width)
    for applies, meaning in _FLAGS:
        if idxs := [row.idx for row in rows if applies(row)]:
            lines.append(clip(f"  {name_rows(idxs, 3)}: {meaning}", width))
    return [click.style("Needs you", bold=True), *lines] if lines else []


def _blocked(overview: Overview, width: int) -> Iterator[str]:
    by_cause: dict[str, list[int]] = {}
    for row in overview.rows:
        if row.blocked and not (overview.pause and row.status is Status.WAITING):
            by_cause.setdefault(row.note or "", []).append(row.idx)
    for why, idxs in by_cause.items():
        yield from wrap(f"{name_rows(idxs, 4)} cannot start: {why}", width, "  ")
    if by_cause:
        yield clip(
            f"    Mend the cause, then: {spell_command('submit', overview.sheet.name)}", width
        )


def _failures(failed: Sequence[RowStatus], width: int, everything: bool) -> Iterator[str]:
    by_cause: dict[tuple[str, str], list[RowStatus]] = {}
    causes: dict[str | None, str] = {}
    for row in failed:
        assert row.reason
        if row.error not in causes:
            causes[row.error] = Fault(row.reason, row.error or "").cause()
        by_cause.setdefault((row.reason, causes[row.error]), []).append(row)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    shown = groups if everything else groups[:MOST_CAUSES]
    for group in shown:
        first, rows = group[0], name_rows([row.idx for row in group], 4)
        heading = clip(f"  {rows} failed: {first.reason}", width - 20)
        yield click.style(heading, fg="red") + click.style(f"  sweep show {first.idx}", dim=True)
        if first.error:
            yield clip(f"    {first.error}", width)
    if others := [row.idx for group in groups[len(shown) :] for row in group]:
        yield clip(
            f"  {name_rows(others, 3)} failed otherwise: sweep status --status failed", width
        )
