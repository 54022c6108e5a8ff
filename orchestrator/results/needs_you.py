"""What "Needs you" lists in `status` and the report: the most urgent first, and each cause once."""

import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from orchestrator.model.attempt import Fault
from orchestrator.model.errors import spell_command
from orchestrator.model.holds import ParentStopped, Paused, RowPaused, SecretsMissing
from orchestrator.model.state import ENDED, Pause, Status
from orchestrator.model.units import name_rows
from orchestrator.results.view import Entry, RowStatus

MOST_CAUSES = 3

# A test for a row, and what the screen says of the rows that pass it.
_FLAGS: list[tuple[Callable[[RowStatus], bool], str]] = [
    (lambda r: r.diverging, "diverged, and still running"),
    (
        lambda r: r.restarted and r.status is not Status.DONE,
        "restarted from step 0, not from a checkpoint",
    ),
    (
        lambda r: bool(r.lost_steps) and not (r.restarted and r.status is not Status.DONE),
        "lost steps, though told to save. Have the trainer save on SIGTERM",
    ),
    (lambda r: r.stale, "stale, edited since submission (sweep submit --stale, or --keep)"),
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


class Notice(Struct, frozen=True):
    text: str
    detail: str | None = None
    command: str | None = None  # It shows more of a failure.
    wraps: bool = False  # On a narrow screen it takes several lines, where others are cut.


def needs_you(
    entries: Sequence[Entry],
    warnings: Sequence[str],
    pause: Pause | None,
    sheet: str,
    *,
    everything: bool,
) -> Iterator[Notice]:
    """Without `everything`, only the commonest causes of failure are spelt out."""
    rows = [entry.report for entry in entries]
    stale = {row.idx for row in rows if row.stale}
    yield from (Notice(warning, wraps=True) for warning in warnings)
    yield from _pauses(pause, rows)
    yield from _failures(rows, everything)
    for name, stages in stages_by_name(rows).items():
        yield from _failures(stages, everything, name)
        if idxs := [s.idx for s in stages if s.stale and s.idx not in stale]:
            yield Notice(f"{name_rows(idxs, 3)}: {name} is stale (sweep submit --stale, or --keep)")
    yield from _blocked(entries, sheet)
    lost = {row.idx for row in rows if row.status is Status.FAILED or row.diverging}
    if idxs := [row.idx for row in rows if row.beaten_by in lost]:
        said = "pruned for a row that has since failed or diverged (sweep retry)"
        yield Notice(f"{name_rows(idxs, 3)}: {said}", wraps=True)
    for applies, meaning in _FLAGS:
        if idxs := [row.idx for row in rows if applies(row)]:
            yield Notice(f"{name_rows(idxs, 3)}: {meaning}")


def stages_by_name(rows: Sequence[RowStatus]) -> dict[str, list[RowStatus]]:
    found: dict[str, list[RowStatus]] = {}
    for row in rows:
        if row.beaten_by is not None:  # The stages of a pruned row never run.
            continue
        for name, stage in row.stages.items():
            found.setdefault(name, []).append(stage)
    return found


def _pauses(of_the_sweep: Pause | None, rows: Sequence[RowStatus]) -> Iterator[Notice]:
    def by(pause: Pause) -> str:
        return f"by {pause.by}, {time.strftime('%b %d %H:%M', time.localtime(pause.since))}"

    if of_the_sweep and of_the_sweep.by:
        yield Notice(f"Paused {by(of_the_sweep)}. To go on: sweep resume")
    elif of_the_sweep:
        said = "Paused, since rows keep failing alike. Mend the cause, then: sweep retry"
        yield Notice(said, wraps=True)
    paused: dict[Pause, list[int]] = {}
    for row in rows:
        if pause := next((each.pause for each in (row, *row.stages.values()) if each.pause), None):
            paused.setdefault(pause, []).append(row.idx)
    for pause, idxs in paused.items():
        yield Notice(f"{name_rows(idxs, 3)}: paused {by(pause)} (sweep resume)")


def _blocked(entries: Sequence[Entry], sheet: str) -> Iterator[Notice]:
    by_cause: dict[str, list[int]] = {}
    cure = None
    for entry in (each for row in entries for each in row.with_stages):
        row, hold = entry.report, entry.run and entry.run.hold
        follows = isinstance(hold, ParentStopped)
        # The failure before a stage and the pause that holds a row each have a notice already.
        is_news = not ((entry.stage and follows) or isinstance(hold, Paused | RowPaused))
        if row.blocked and is_news:
            start = f"start {entry.stage}" if entry.stage else "start"
            why = f"cannot {start}: {row.note}"
            if isinstance(hold, SecretsMissing):
                why += f". {cure_for_secrets(hold)}"
            elif not follows:
                cure = f"Mend the cause, then: {spell_command('submit', sheet)}"
            by_cause.setdefault(why, []).append(row.idx)
    for place, (why, idxs) in enumerate(by_cause.items(), 1):
        is_last = place == len(by_cause)
        yield Notice(f"{name_rows(idxs, 4)} {why}", cure if is_last else None, wraps=True)


def cure_for_secrets(hold: SecretsMissing) -> str:
    return (
        "Export the old value and run `sweep watch`, or take this shell's: "
        f"`sweep rotate {hold.detail}`."
    )


def _failures(rows: Sequence[RowStatus], everything: bool, stage: str = "") -> Iterator[Notice]:
    in_stage, flag = (f" in {stage}", f" --stage {stage}") if stage else ("", "")
    by_cause: dict[tuple[str, str], list[RowStatus]] = {}
    causes: dict[str | None, str] = {}
    for row in (row for row in rows if row.status is Status.FAILED):
        assert row.reason
        if row.error not in causes:
            causes[row.error] = Fault(row.reason, row.error or "").gist()
        by_cause.setdefault((row.reason, causes[row.error]), []).append(row)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    shown = groups if everything else groups[:MOST_CAUSES]
    for first, *others in shown:
        named = name_rows([row.idx for row in (first, *others)], 4)
        text = f"{named} failed{in_stage}: {first.reason}"
        yield Notice(text, first.error, f"sweep show {first.idx}{flag}")
    if idxs := [row.idx for group in groups[len(shown) :] for row in group]:
        listing = "--all" if stage else "--status failed"
        yield Notice(f"{name_rows(idxs, 3)} failed{in_stage} otherwise: sweep status {listing}")
