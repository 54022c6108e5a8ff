"""`cancel`, and the report that it shares with `retry`, `pause` and `resume`."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.choice import scheduler_of
from orchestrator.commands.ownership import changing, ours_to_change, submitted_state
from orchestrator.commands.status import tolerant_plan
from orchestrator.model.errors import InputError
from orchestrator.model.state import ENDED, Run, State
from orchestrator.passes.observe import observe
from orchestrator.passes.run_pass import Change, Role
from orchestrator.plan.rows import Plan
from orchestrator.policy.edits import cancelled
from orchestrator.results.entries import entries
from orchestrator.results.selection import Selection
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths


class Changed(Struct):
    """What `cancel`, `retry`, `pause`, `resume` or `rotate` did."""

    sweep: str
    rows: list[int] = []
    skipped: dict[str, list[int]] = {}  # The rows that were left alone, for each reason.
    unpaused: bool = False
    stage: str | None = None  # Only this stage of the rows was touched.
    afresh: list[int] = []  # Those of the retried rows that get a new run folder.
    dry_run: bool = False
    warnings: list[str] = []
    errors: list[str] = []  # What the backend failed to do.

    def skip(self, idx: int, why: str) -> None:
        self.skipped.setdefault(why, []).append(idx)


def cancel(paths: Paths, sheet: Path, selection: Selection) -> Changed:
    if selection.is_empty:
        raise InputError("Say which rows: `sweep cancel 39`, `sweep cancel all`.")
    try:
        with changing(paths, sheet, Role.CANCEL) as made:
            change, report = _cancelled(paths, sheet, made.state, selection)
            made.take(change)
    except OSError as error:
        return _cancel_without_the_disk(paths, sheet, selection, error)
    return replace(report, errors=made.errors, warnings=made.warnings)


def _cancelled(
    paths: Paths, sheet: Path, state: State, selection: Selection
) -> tuple[Change, Changed]:
    report, plan = Changed(paths.name, stage=selection.stage), plan_for(selection, sheet, state)
    runs: dict[str, Run | None] = dict(state.runs)
    for entry in selection.apply(entries(paths, state, plan)):
        if ended := {k: v for e in entry.with_stages for k, v in cancelled(e.runs).items()}:
            runs |= ended
            report.rows.append(entry.idx)
        else:
            report.skip(entry.idx, str(entry.report.status))
    return Change(replace(state, runs={k: run for k, run in runs.items() if run}), plan), report


def unsaved_hours(paths: Paths, run: Run) -> float | None:
    """The GPU-hours since a running run's last checkpoint, if that has a layout that we know."""
    from orchestrator.frameworks.checkpoints import LAYOUTS

    last, saves = run.attempts[-1], load_script(paths, run.script).saves
    step, folder = last.progress.step, (saves and saves.folder) or run.folder
    saved = LAYOUTS.find_whole(paths.located(folder))
    if not (saved and step and last.step_seconds):
        return None
    return max(0, step - max(saved)) * last.step_seconds * last.gpus / 3600


def _cancel_without_the_disk(
    paths: Paths, sheet: Path, selection: Selection, error: OSError
) -> Changed:
    """The jobs may be what fills the disk, so they are stopped even if that cannot be recorded."""
    stored = submitted_state(paths)
    seen = observe(paths, ours_to_change(paths, stored, sheet, cancelling=True))
    change, report = _cancelled(paths, sheet, seen.state, selection)
    state, backend = change.state, scheduler_of(paths, stored)
    job_ids = [job.id for job in state.jobs if job.dismissed and job.id]
    if job_ids:
        backend.cancel(job_ids)
    if seen.snapshot.keepers and all(run.status in ENDED for run in state.runs.values()):
        backend.stop_keepers(list(seen.snapshot.keepers))  # It would submit the rows that wait.
    report.warnings.append(
        f"Their jobs were stopped, but the sweep's folder cannot be written ({error.strerror}). "
        "Once it can, cancel the same rows again, or some may be started anew."
    )
    return report


def plan_for(selection: Selection, sheet: Path, state: State) -> Plan | None:
    """None if the sheet or the config is broken, which matters only to a --where."""
    selection.refuse_empty_where()
    plan, complaint = tolerant_plan(sheet, state)
    if complaint and selection.where:
        raise InputError(complaint)
    return plan
