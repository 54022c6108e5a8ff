"""`pause` and `resume`."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from orchestrator.commands.cancel import Changed, plan_for
from orchestrator.commands.ownership import changing
from orchestrator.model.state import ENDED, Pause, Run, State, Status
from orchestrator.passes.run_pass import Change, run_pass
from orchestrator.policy.pauses import hold_for, told_to_save, with_pauses
from orchestrator.results.entries import entries
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.store.paths import Paths


def pause(paths: Paths, sheet: Path, selection: Selection, now: bool) -> Changed:
    """With nothing selected the sweep is paused, which also holds rows that are added later."""
    report = Changed(paths.name)

    with changing(paths, sheet) as made:
        state, moment = made.state, time.time()
        plan, mark = plan_for(selection, sheet, state), Pause(None, (), state.owner, moment)
        changed = []
        for entry in selection.apply(entries(paths, state, plan)):
            live = _live_runs(entry)
            for run in live:
                run = run if selection.is_empty else replace(run, pause=mark)
                stops = now and run.status in (Status.RUNNING, Status.UNKNOWN)
                changed.append(told_to_save(run, state, moment) if stops else run)
            if not now and any(run.status is Status.RUNNING for run in live):
                report.skip(entry.idx, "running, until this attempt ends (--now stops it)")
            elif live:
                report.rows.append(entry.idx)
            elif not selection.is_empty:
                report.skip(entry.idx, str(entry.report.status))
        state = replace(state, pause=mark) if selection.is_empty else state
        made.take(Change(with_pauses(state.with_runs(changed)), plan))
    report.errors, report.warnings = made.errors, made.warnings
    if selection.is_empty and not report.rows:
        report.warnings.append("The sweep is paused, so new rows wait for `sweep resume`.")
    return report


def resume(paths: Paths, sheet: Path, selection: Selection) -> Changed:
    report = Changed(paths.name)

    with changing(paths, sheet) as made:
        state = made.state
        plan = plan_for(selection, sheet, state)
        chosen = selection.apply(entries(paths, state, plan))
        for entry in chosen:
            if any(hold_for(run, state) for run in _live_runs(entry)):
                report.rows.append(entry.idx)
            elif not selection.is_empty:
                report.skip(entry.idx, "not paused")
        runs = (replace(run, pause=None) for e in chosen for x in e.with_stages for run in x.runs)
        report.unpaused = state.pause is not None and selection.rows in (None, "all")
        report.unpaused &= selection.where is None and selection.status is None
        made.take(Change(_lifted(state.with_runs(runs), chosen, report.unpaused), plan))
    if any(job.dismissed for job in made.state.jobs):  # A second pass replaces these jobs.
        made = run_pass(paths)
    report.errors, report.warnings = made.errors, made.warnings
    return report


def _lifted(state: State, chosen: Sequence[Entry], wholly: bool) -> State:
    if wholly or state.pause is None:
        return replace(state, pause=None, unpaused_at=time.time())
    resumed = sorted({*state.pause.resumed, *(entry.idx for entry in chosen)})
    return replace(state, pause=replace(state.pause, resumed=tuple(resumed)))


def _live_runs(entry: Entry) -> list[Run]:
    return [run for each in entry.with_stages for run in each.runs if run.status not in ENDED]
