"""The "Needs you" part of `sweep status`: the most urgent first, and each cause once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from orchestrator.cli.output import clip, wrap
from orchestrator.model.attempt import Fault
from orchestrator.model.errors import spell_command
from orchestrator.model.holds import ParentStopped, Paused, RowPaused
from orchestrator.model.state import ENDED, Pause, Status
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
    stale = {row.idx for row in rows if row.stale}
    lines = [line for warning in overview.warnings for line in wrap(warning, width, "  ")]
    lines += _pauses(overview, width)
    lines += _failures([row for row in rows if row.status is Status.FAILED], width, everything)
    for name, stages in stages_by_name(rows).items():
        lines += _failures(
            [s for s in stages if s.status is Status.FAILED], width, everything, name
        )
        if idxs := [s.idx for s in stages if s.stale and s.idx not in stale]:
            lines.append(
                clip(f"  {name_rows(idxs, 3)}: {name} is stale (sweep submit --stale)", width)
            )
    lines += _blocked(overview, width)
    lost = {row.idx for row in rows if row.status is Status.FAILED or row.diverging}
    if idxs := [row.idx for row in rows if row.beaten_by in lost]:
        said = "pruned for a row that has since failed or diverged (sweep retry)"
        lines += wrap(f"{name_rows(idxs, 3)}: {said}", width, "  ")
    for applies, meaning in _FLAGS:
        if idxs := [row.idx for row in rows if applies(row)]:
            lines.append(clip(f"  {name_rows(idxs, 3)}: {meaning}", width))
    return [click.style("Needs you", bold=True), *lines] if lines else []


def _pauses(overview: Overview, width: int) -> Iterator[str]:
    def by(pause: Pause) -> str:
        return f"by {pause.by}, {time.strftime('%b %d %H:%M', time.localtime(pause.since))}"

    if (pause := overview.pause) and pause.by:
        yield clip(f"  Paused {by(pause)}. To go on: sweep resume", width)
    elif pause:
        yield "  Paused, since rows keep failing alike. Mend the cause, then: sweep retry"
    paused: dict[Pause, list[int]] = {}
    for row in overview.rows:
        if pause := next((each.pause for each in (row, *row.stages.values()) if each.pause), None):
            paused.setdefault(pause, []).append(row.idx)
    for pause, idxs in paused.items():
        yield clip(f"  {name_rows(idxs, 3)}: paused {by(pause)} (sweep resume)", width)


def stages_by_name(rows: Sequence[RowStatus]) -> dict[str, list[RowStatus]]:
    found: dict[str, list[RowStatus]] = {}
    for row in rows:
        for name, stage in row.stages.items() if row.beaten_by is None else ():
            found.setdefault(name, []).append(stage)
    return found


def _blocked(overview: Overview, width: int) -> Iterator[str]:
    by_cause: dict[str, list[int]] = {}
    needs_submit = False
    for entry in (each for row in overview.entries for each in row.with_stages):
        row, hold = entry.report, entry.run and entry.run.hold
        follows = isinstance(hold, ParentStopped)
        # A stage that follows a failure is no news, and nor is a row that the pause holds.
        if (
            row.blocked
            and not (entry.stage and follows)
            and not isinstance(hold, Paused | RowPaused)
        ):
            start = f"start {entry.stage}" if entry.stage else "start"
            by_cause.setdefault(f"cannot {start}: {row.note}", []).append(row.idx)
            needs_submit |= not follows
    for why, idxs in by_cause.items():
        yield from wrap(f"{name_rows(idxs, 4)} {why}", width, "  ")
    if needs_submit:
        yield clip(
            f"    Mend the cause, then: {spell_command('submit', overview.sheet.name)}", width
        )


def _failures(
    failed: Sequence[RowStatus], width: int, everything: bool, stage: str = ""
) -> Iterator[str]:
    in_stage, flag = (f" in {stage}", f" --stage {stage}") if stage else ("", "")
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
        heading = clip(f"  {rows} failed{in_stage}: {first.reason}", width - 20 - len(flag))
        yield click.style(heading, fg="red") + click.style(
            f"  sweep show {first.idx}{flag}", dim=True
        )
        if first.error:
            yield clip(f"    {first.error}", width)
    if others := [row.idx for group in groups[len(shown) :] for row in group]:
        listing = "--all" if stage else "--status failed"
        yield clip(
            f"  {name_rows(others, 3)} failed{in_stage} otherwise: sweep status {listing}", width
        )
