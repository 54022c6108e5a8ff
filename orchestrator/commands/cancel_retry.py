"""`cancel` and `retry`."""

import difflib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.interface import backend_of
from orchestrator.commands.accept import Acceptor
from orchestrator.commands.ownership import MOVED, change_sweep, ours_to_change
from orchestrator.commands.secrets import SecretWarnings
from orchestrator.commands.status import tolerant_plan
from orchestrator.model.errors import InputError
from orchestrator.model.script import BranchPoint
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import name_rows
from orchestrator.passes.observe import Observation, observe
from orchestrator.passes.run_pass import Change, Role
from orchestrator.policy.edits import (
    Retrial,
    cancelled,
    given_another_try,
    retrial,
    retrial_after_pause,
)
from orchestrator.results.entries import entries
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.rows.fingerprint import differences, spell_differences
from orchestrator.rows.plan import Plan
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state


class Changed(Struct):
    """What a cancel or a retry did."""

    sweep: str
    rows: list[int] = []
    skipped: dict[str, list[int]] = {}  # By why.
    unpaused: bool = False
    stage: str | None = None  # Only this stage of the rows was touched.
    warnings: list[str] = []
    errors: list[str] = []  # What the backend failed to do.

    def skip(self, idx: int, why: str) -> None:
        self.skipped.setdefault(why, []).append(idx)


def cancel(paths: Paths, sheet: Path, selection: Selection) -> Changed:
    if selection.is_empty:
        raise InputError("Say which rows: `sweep cancel 39`, `sweep cancel all`.")
    report = Changed(paths.name, stage=selection.stage)

    def change(seen: Observation) -> Change:
        report.rows, report.skipped = [], {}
        plan = plan_for(selection, sheet, seen.state)
        runs: dict[str, Run | None] = dict(seen.state.runs)
        for entry in selection.apply(entries(paths, seen.state, plan)):
            if ended := {k: v for e in entry.with_stages for k, v in cancelled(e.runs).items()}:
                runs |= ended
                report.rows.append(entry.idx)
            else:
                report.skip(entry.idx, str(entry.report.status))
        return Change(replace(seen.state, runs={k: run for k, run in runs.items() if run}), plan)

    try:
        made = change_sweep(paths, sheet, change, Role.CANCEL)
    except OSError as error:
        return _cancel_without_the_disk(paths, sheet, change, report, error)
    report.errors, report.warnings = made.errors, made.warnings
    return report


def unsaved_hours(paths: Paths, run: Run) -> float | None:
    """The GPU-hours since a running run's last checkpoint, if that has a layout that we know."""
    from orchestrator.store.checkpoints import Checkpoints

    last, saves = run.attempts[-1], load_script(paths, run.script).saves
    step, folder = last.progress.step, (saves and saves.folder) or run.folder
    saved = Checkpoints(paths, BranchPoint(run.idx, None, folder, ""), step, False).whole_steps()
    if not (saved and step and last.step_seconds):
        return None
    return max(0, step - saved[-1]) * last.step_seconds * last.gpus / 3600


def _cancel_without_the_disk(
    paths: Paths,
    sheet: Path,
    change: Callable[[Observation], Change],
    report: Changed,
    error: OSError,
) -> Changed:
    """The jobs may be what fills the disk, so they are stopped even if that cannot be recorded."""
    stored = load_state(paths)
    assert stored
    seen = observe(paths, ours_to_change(paths, stored, sheet, cancelling=True))
    state, backend = change(seen).state, backend_of(paths, stored)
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


def retry_as_submitted(paths: Paths, sheet: Path, selection: Selection) -> Changed:
    """Resume with the frozen scripts and requests. The sheet and the config may even be broken."""
    if selection.is_empty:
        raise InputError("Say which rows: `sweep retry 39 --as-submitted`.")
    report = Changed(paths.name, stage=selection.stage)

    def change(seen: Observation) -> Change:
        plan = plan_for(selection, sheet, seen.state)
        again: list[Run] = []
        for entry in selection.apply(entries(paths, seen.state, plan)):
            runs = (each.run for each in entry.with_stages if each.run and each.run.fault != MOVED)
            stopped = [run for run in runs if run.status in (Status.FAILED, Status.CANCELLED)]
            again += map(given_another_try, stopped)
            if stopped:
                report.rows.append(entry.idx)
            else:
                report.skip(entry.idx, str(entry.report.status))
        return Change(_after_a_retry(seen.state.with_runs(again), report), plan)

    made = change_sweep(paths, sheet, change)
    report.errors, report.warnings = made.errors, report.warnings + made.warnings
    return report


def plan_for(selection: Selection, sheet: Path, state: State) -> Plan | None:
    plan, complaint = tolerant_plan(sheet, state)
    if complaint and selection.where:
        raise InputError(complaint)
    return plan


def _has_failed_alike(state: State) -> bool:
    return state.pause is not None and not state.pause.by


def _after_a_retry(state: State, report: Changed) -> State:
    """A retry lifts the pause that failures caused, and not a user's."""
    report.unpaused = _has_failed_alike(state)
    if state.pause and state.pause.by:
        report.warnings.append("The sweep is paused, so these rows wait for `sweep resume`.")
    return replace(state, pause=None if report.unpaused else state.pause, unpaused_at=time.time())


class Retry:
    def __init__(
        self, paths: Paths, sheet: Path, selection: Selection, fresh: bool, resume: bool
    ) -> None:
        if fresh and resume:
            raise InputError("--fresh and --resume contradict each other. Give one.")
        self._paths, self._sheet, self._selection = paths, sheet, selection
        self._fresh, self._resume = fresh, resume
        self._report = Changed(paths.name, stage=selection.stage)

    def run(self) -> Changed:
        made, report = change_sweep(self._paths, self._sheet, self._change), self._report
        report.errors = made.errors
        report.warnings += self._secrets.after(made.state, self._acceptor.accepted) + made.warnings
        return report

    def _change(self, seen: Observation) -> Change:
        paths, selection, paused = self._paths, self._selection, _has_failed_alike(seen.state)
        plan = Plan.load(self._sheet, seen.state)
        plan.check(first_submit=False)
        self._secrets = SecretWarnings(paths, plan, seen)
        self._acceptor = Acceptor(paths, seen.state, plan)
        if selection.is_empty and not paused:
            raise InputError("Say which rows: `sweep retry 39`, `sweep retry --status failed`.")
        acceptor, everything = self._acceptor, self._acceptor.entries
        if selection.is_empty:
            selection = replace(selection, status=Status.FAILED)
        chosen = acceptor.parents_first(selection.apply(everything))
        if undecided := [entry for entry in chosen if self._retry(entry) is Retrial.ASK]:
            raise InputError(self._ask(undecided))
        for entry in acceptor.parents_first(everything) if paused else ():
            if entry.row and entry.run and not acceptor.has_taken(entry):
                self._accept(entry, retrial_after_pause(entry.run, stale=entry.report.stale))
        touched = {run.idx for run in acceptor.accepted}
        for stage in (each for e in everything if e.idx in touched for each in e.stages.values()):
            acceptor.follow_through(stage)
        self._report.rows.sort()
        state = _after_a_retry(self._acceptor.result(), self._report)
        self._acceptor.save()
        return Change(state, plan, self._acceptor.accepted)

    def _retry(self, entry: Entry) -> Retrial:
        """A row is retried with its failed and cancelled stages."""
        how, why_not = self._retrial(entry, fresh=self._fresh)
        self._accept(entry, how)
        for stage in entry.stages.values() if how in (Retrial.LEAVE, Retrial.RESUME) else ():
            if self._acceptor.awaits(stage):
                self._accept(stage, self._retrial(stage, fresh=False)[0])
        if how is not Retrial.LEAVE or any(map(self._acceptor.has_taken, entry.with_stages)):
            self._report.rows.append(entry.idx)
        else:
            self._report.skip(entry.idx, why_not)
        return how

    def _retrial(self, entry: Entry, fresh: bool) -> tuple[Retrial, str]:
        """What to do, and why if that is nothing."""
        run = entry.run
        if entry.row is None or entry.report.removed:
            return Retrial.LEAVE, "not in the config" if entry.stage else "not in the sheet"
        live = next((each for each in entry.runs if each.status not in ENDED), None)
        if run is None or live:
            return Retrial.LEAVE, str(live.status if live else Status.NEW)
        how = retrial(
            run,
            stale=entry.report.stale or self._acceptor.awaits(entry) not in (run.awaits, None),
            same_recipe=run.recipe == self._acceptor.digest(entry),
            fresh=fresh,
            resume=self._resume,
        )
        if run.imported:
            return how, "imported (--fresh runs it)"
        return how, f"done (--fresh runs a {'stage' if entry.stage else 'row'} again)"

    def _accept(self, entry: Entry, how: Retrial) -> None:
        if how is Retrial.START_AFRESH:
            self._acceptor.start(entry)
        elif how is Retrial.RESUME and entry.run:
            self._acceptor.renew(entry, entry.run, forgive=True)

    def _ask(self, undecided: Sequence[Entry]) -> str:
        first = undecided[0]
        assert first.run
        rows = name_rows([entry.idx for entry in undecided])
        cells = differences(first.run.inputs, self._acceptor.inputs(first))
        return "\n".join(
            [
                f"More than resources and tuning changed for {rows}, after training began.",
                f"In row {first.idx}:",
                *([f"  {spell_differences(cells)}"] if cells else []),
                *self._script_difference(first, first.run),
                "Pass --resume to go on from the checkpoint, or --fresh for a new run folder.",
            ]
        )

    def _script_difference(self, entry: Entry, run: Run) -> list[str]:
        old, new = load_script(self._paths, run.script), self._acceptor.preview(entry, run).script
        lines = difflib.ndiff(old.text.splitlines(), new.text.splitlines()) if new else ()
        return [f"  {line}" for line in lines if line[0] in "+-"][:20]
