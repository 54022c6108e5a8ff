"""`submit`: accept what is not started, say what each edit means, and make a pass."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.api.intake import Intake, recipe_digest
from orchestrator.api.ownership import new_state, ours_to_change
from orchestrator.api.scouting import Scout
from orchestrator.api.selection import Selection
from orchestrator.backends.protocol import Refused, Unanswered
from orchestrator.decide.actions import Submit
from orchestrator.decide.decision import respond
from orchestrator.passes.observe import Look, look
from orchestrator.passes.one_pass import Pass, open_pass
from orchestrator.plan.fingerprint import differences
from orchestrator.plan.rows import Plan
from orchestrator.records.errors import InputError
from orchestrator.records.state import ENDED, Run, State, Status
from orchestrator.results.rows import Entry, entries
from orchestrator.results.write_back import columns_of_another_sweep
from orchestrator.sheet import read_sheet
from orchestrator.store.paths import Paths
from orchestrator.store.recent import remember


class Effect(StrEnum):
    """What an edit means for a row."""

    STALE = "stale"  # It needs a new run, which was not asked for.
    NEW_RUN = "new_run"
    APPLIED = "applied"  # The run goes on from its checkpoint, with the new values.
    ON_RETRY = "on_retry"  # As APPLIED, but only once the row is retried.
    NONE = "none"  # It is done, and its results stand.


class Change(Struct, frozen=True):
    idx: int
    cells: dict[str, tuple[str | None, str | None]]  # From what, to what.
    effect: Effect


class Submission(Struct):
    """What a submit did, or would do."""

    sweep: str
    backend: str
    site: str
    dry_run: bool
    started: list[int] = []
    selected: list[int] = []
    added: list[int] = []
    removed: list[int] = []
    changed: list[Change] = []
    outdated: list[int] = []  # Live rows whose script is from an earlier command or template.
    untouched: dict[str, int] = {}  # By status.
    gpus: int = 0
    gpu_hours: float | None = None  # The most that the first attempts can spend.
    arrays: int = 0
    held: dict[str, list[int]] = {}  # Rows that wait, by why.
    warnings: list[str] = []
    errors: list[str] = []  # What the backend failed to do.


class Submitter:
    def __init__(
        self,
        paths: Paths,
        sheet: Path,
        selection: Selection,
        scout: Scout,
        stale: bool,
        new: bool,
    ) -> None:
        self._paths, self._sheet, self._scout = paths, read_sheet(sheet), scout
        if scout.stored:  # Say whose it is, not that its lock cannot be taken.
            ours_to_change(paths, scout.stored, sheet)
        self._site = scout.site()
        self._selection, self._stale, self._new = selection, stale, new

    def preview(self) -> Submission:
        seen = look(self._paths, self._prepare(self._scout.stored))
        state, report, _, _ = self._accept(seen.state, dry_run=True)
        self._foresee(Look(state, seen.snapshot), report)
        return report

    def submit(self) -> Submission:
        with open_pass(self._paths, self._prepare) as current:
            current.state, report, intake, plan = self._accept(current.state, dry_run=False)
            intake.save()
            remember(Path.cwd(), self._sheet.path)
            current.act()
            current.write_back(plan)
            current.finish()
        if current.keeping.keeper.problem or Unanswered in map(type, current.problems):
            current = self._look_again(current)
        state = current.state
        runs = [state.runs[run.key] for run in intake.accepted]
        report.arrays = len({run.job.token for run in runs if run.job})
        report.held = _held(state)
        report.errors = current.errors
        report.warnings = current.warnings
        return report

    def _look_again(self, first: Pass) -> Pass:
        """A job that sbatch did not confirm is most often there after all."""
        with open_pass(self._paths) as again:
            again.act()
            again.write_back(always=False)
            again.finish()
        doubt = any(run.job and not run.job.array for run in again.state.runs.values())
        again.problems += [each for each in first.problems if doubt or isinstance(each, Refused)]
        return again

    def _prepare(self, stored: State | None) -> State:
        path, site = self._sheet.path, self._site
        if stored:
            return ours_to_change(self._paths, stored, path, site)
        inherited = columns_of_another_sweep(self._sheet)
        if inherited and not self._new:
            name = shlex.quote(path.name)
            raise InputError(
                f"{path.name} holds results, but there is no sweep of that name here. "
                "Was it renamed or copied?\n"
                f"  To go on with the old sweep:  sweep submit {name} --continues OLD_SHEET\n"
                f"  To run every row again:       sweep submit {name} --new"
            )
        return replace(new_state(self._paths, path, site), columns=inherited)

    def _accept(self, state: State, dry_run: bool) -> tuple[State, Submission, Intake, Plan]:
        plan = Plan(self._sheet, self._scout.config, state)
        plan.check(first_submit=not state.next_idx)
        everything = entries(self._paths, state, plan)
        in_sheet = [entry for entry in everything if entry.row]
        chosen = self._selection.apply(in_sheet)
        if not chosen:
            raise InputError(f"No row of {self._sheet.path.name} matches the selection.")
        intake = Intake(self._paths, state, plan)
        report = Submission(self._paths.name, state.site.backend, state.site.name, dry_run)
        for entry in chosen:
            self._consider(entry, intake, report)
        accepted = intake.result()
        report.selected = [entry.idx for entry in chosen]
        started = set(report.started)
        report.untouched = dict(
            Counter(str(e.report.status) for e in chosen if e.idx not in started)
        )
        report.removed = [entry.idx for entry in everything if entry.row is None]
        if state.next_idx:
            report.added = [e.idx for e in in_sheet if not e.runs and e.idx not in state.unstarted]
        _cost([run for run in intake.accepted if run.idx in started], report)
        unstarted = {e.idx: e.row.inputs for e in in_sheet if e.row and not e.runs}
        unstarted = {k: v for k, v in (state.unstarted | unstarted).items() if k not in started}
        next_idx = max(state.next_idx, everything[-1].idx + 1)
        if report.started and state.pause is None:  # Earlier failures say nothing of these rows.
            accepted = replace(accepted, unpaused_at=time.time())
        site, stored = self._scout.capped_site(), self._scout.stored
        if stored and stored.site.backend != site.backend and not intake.accepted:
            site = stored.site  # Only starting rows there moves a sweep to another backend.
        accepted = replace(accepted, unstarted=unstarted, next_idx=next_idx, site=site)
        return accepted, report, intake, plan

    def _consider(self, entry: Entry, intake: Intake, report: Submission) -> None:
        run, row = entry.run, entry.row
        assert row
        if run is None:
            intake.start(entry)
            report.started.append(entry.idx)
            return
        same_recipe = run.recipe == recipe_digest(row)
        if entry.report.stale:
            effect = Effect.NEW_RUN if self._stale else Effect.STALE
            if self._stale:
                intake.start(entry)
                report.started.append(entry.idx)
        elif run.status is Status.FAILED and not run.job_id:  # The backend refused its request.
            effect = Effect.APPLIED
            intake.renew(entry, run, forgive=True)
            report.started.append(entry.idx)
        elif run.status is Status.WAITING and (same_recipe or not run.progressed):
            effect = Effect.APPLIED
            if run.inputs != row.inputs or not same_recipe:
                intake.renew(entry, run, forgive=False)
        else:
            if not same_recipe and run.status not in ENDED:
                report.outdated.append(entry.idx)
            effect = Effect.NONE if run.status is Status.DONE else Effect.ON_RETRY
        if run.inputs != row.inputs:
            report.changed.append(Change(entry.idx, differences(run.inputs, row.inputs), effect))

    def _foresee(self, seen: Look, report: Submission) -> None:
        decision = respond(seen.state, seen.snapshot, time.time())
        report.arrays = sum(isinstance(action, Submit) for action in decision.actions)
        report.held = _held(decision.state)


def _cost(runs: Sequence[Run], report: Submission) -> None:
    report.gpus = sum(run.resources.gpus for run in runs)
    hours = [run.resources.gpu_hours for run in runs if run.resources.gpus]
    report.gpu_hours = None if None in hours else sum(each or 0.0 for each in hours)


def _held(state: State) -> dict[str, list[int]]:
    held: dict[str, list[int]] = {}
    for run in state.runs.values():
        if run.status is Status.WAITING and run.note:
            held.setdefault(run.note, []).append(run.idx)
    return held
