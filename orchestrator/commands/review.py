"""What a sheet asks for that its sweep has not done, and what each edit to it means."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.interface import backend_for
from orchestrator.commands.accept import Acceptor
from orchestrator.model.errors import InputError
from orchestrator.model.state import ENDED, Run, State
from orchestrator.model.units import name_rows
from orchestrator.policy.edits import Effect, effect_on, needs_new_job, was_refused
from orchestrator.results.columns import STALE
from orchestrator.results.contests import contest_warnings
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.rows.fingerprint import FOLLOWED, differences
from orchestrator.rows.plan import Plan
from orchestrator.sheet import CHOOSE_HEADER, Skip, column_name
from orchestrator.store.paths import Paths


class Edit(Struct, frozen=True):
    idx: int
    cells: dict[str, tuple[str | None, str | None]]  # From what, to what.
    effect: Effect
    stage: str = ""


class PassedOver(Struct, frozen=True):
    """A filled line of the sheet that was not taken for a row."""

    line: int
    text: str
    reason: str  # A value of sheet.Skip.
    why: str  # The reason as a sentence, and how to make the line a row.


class Submission(Struct):
    """What a submit did, or would do."""

    sweep: str
    backend: str
    site: str
    dry_run: bool
    place: str  # Where the rows go, in words.
    shared: bool  # Whether they take places in a queue that others use.
    started: list[int] = []
    renewed: list[int] = []  # Live rows that now have a new script or request.
    adopted: list[int] = []  # Rows that are now done by the results that were typed in.
    stages: dict[str, list[int]] = {}  # For each stage, the rows for which it was started.
    branches: list[int] = []  # Those of the started rows that have a parent.
    steps: int | None = None  # What they all train, where that is known and some are branches.
    shared_steps: int = 0  # What the branches take over from their parents, and do not train.
    selected: list[int] = []
    added: list[int] = []
    removed: list[int] = []
    changed: list[Edit] = []
    outdated: list[int] = []  # Live rows whose script is from an earlier command or template.
    untouched: dict[str, int] = {}  # By status.
    gpus: int = 0
    gpu_hours: float | None = None  # The most that the first attempts can spend.
    arrays: int = 0
    held: dict[str, list[int]] = {}  # Rows that wait, by why.
    tab: str | None = None  # The workbook's tab that was read.
    tab_note: str | None = None  # Where the workbook has others: how to choose one.
    header_line: int = 1
    header_note: str | None = None  # Where another line could be the header: how to choose it.
    passed_over: list[PassedOver] = []
    warnings: list[str] = []
    errors: list[str] = []  # What the backend failed to do.


_WHY_SKIPPED = {
    Skip.TITLE: "It stands above the header. To run it, move it below.",
    Skip.COMMENT: "It starts with #. To run it, remove the #, or put another column first.",
    Skip.HEADER: "It repeats the header. To run it, add a note at its right.",
    Skip.RULE: "It is a ruled line. To run it, add a note at its right.",
    Skip.UNITS: "It gives the columns' units. To run it, add a note at its right.",
    Skip.SUMMARY: "It sums up the rows above. To run it, add a note at its right.",
    Skip.FORMULA: "A formula in it sums up its column. To run it, type the value in its place.",
}


class Review:
    """Changes nothing on disk, so a dry run and a submit go through the same one."""

    def __init__(self, paths: Paths, state: State, plan: Plan, dry_run: bool) -> None:
        header_note = _header_note(plan)
        with _adding_to_errors(header_note), _adding_to_errors(_tab_note(plan)):
            plan.check(first_submit=not state.next_idx)
        self.plan, self.acceptor = plan, Acceptor(paths, state, plan)
        site, backend = state.site, backend_for(state.site)
        self.report = Submission(
            paths.name, site.backend, site.name, dry_run, backend.place(site), backend.shared
        )
        self.report.header_line, self.report.header_note = plan.sheet.header_line, header_note
        self.report.tab, self.report.tab_note = plan.sheet.tab, _tab_note(plan)
        self.report.passed_over = [
            PassedOver(each.line, each.text, str(each.reason), _WHY_SKIPPED[each.reason])
            for each in plan.sheet.skipped
        ]
        self._state, self._entries = state, self.acceptor.entries
        self._in_sheet = [entry for entry in self._entries if entry.row]

    def accept(self, selection: Selection, for_stale: Effect, adopt: bool = False) -> State:
        """The state with the chosen rows taken in. Raises InputError if any has a fault."""
        chosen = selection.apply(self._in_sheet)
        if not chosen:
            raise InputError(f"No row of {self.plan.sheet.path.name} matches the selection.")
        for entry in self.acceptor.parents_first(chosen):
            if adopt and self._adopt(entry):
                continue
            self._consider(entry, for_stale)
            for stage in entry.stages.values():
                self._consider_stage(stage, for_stale)
        self.report.started.sort()
        with _adding_to_errors(self.report.header_note), _adding_to_errors(self.report.tab_note):
            state = self._numbered(self.acceptor.result())
        self._sum_up(chosen)
        if self.report.started and state.pause is None:
            return replace(state, unpaused_at=time.time())  # Old failures say nothing of these.
        return state

    def _adopt(self, entry: Entry) -> bool:
        from orchestrator.results.adoption import typed_progress

        results = typed_progress(entry, self.plan, self._state.columns)
        if results and results != (entry.run and entry.run.imported):
            self.acceptor.adopt(entry, results)
            self.report.adopted.append(entry.idx)
        return results is not None

    def _consider(self, entry: Entry, for_stale: Effect) -> None:
        run = entry.run
        if run and run.imported:
            return
        if run is None:
            self.acceptor.start(entry)
            self.report.started.append(entry.idx)
        elif self._is_stale(entry, run):
            if self._take_edit(entry, run, for_stale) is Effect.NEW_RUN:
                self.report.started.append(entry.idx)
        else:
            self._note_edit(entry, run, self._carry_on(entry, run))

    def _consider_stage(self, stage: Entry, for_stale: Effect) -> None:
        acceptor, run = self.acceptor, stage.run
        if stage.report.removed or acceptor.awaits(stage) is None:
            return
        started = acceptor.follow_through(stage)
        if run and not acceptor.has_taken(stage):
            if was_refused(run) and not self._is_stale(stage, run):
                acceptor.renew(stage, run, forgive=True)
                started = True
            elif self._is_stale(stage, run):
                started = self._take_edit(stage, run, for_stale) is Effect.NEW_RUN
        if started:
            self.report.stages.setdefault(stage.stage, []).append(stage.idx)

    def _is_stale(self, entry: Entry, run: Run) -> bool:
        """Also if what it follows has just been given a new run."""
        return entry.report.stale or self.acceptor.awaits(entry) not in (run.awaits, None, ())

    def _take_edit(self, entry: Entry, run: Run, effect: Effect) -> Effect:
        """No word of the user's can make a run the child of another than its own parent."""
        if effect is Effect.KEPT and self.acceptor.awaits(entry) != run.awaits:
            effect = Effect.STALE
        self._note_edit(entry, run, effect)
        if effect is Effect.NEW_RUN:
            self.acceptor.start(entry)
        elif effect is Effect.KEPT:
            self.acceptor.keep(entry, run)
        return effect

    def _note_edit(self, entry: Entry, run: Run, effect: Effect) -> None:
        cells = differences(run.inputs, self.acceptor.inputs(entry))
        if not cells and effect in (Effect.STALE, Effect.NEW_RUN):
            cells = {FOLLOWED: (None, None)}
        if cells:
            self.report.changed.append(Edit(entry.idx, cells, effect, entry.stage))

    def _carry_on(self, entry: Entry, run: Run) -> Effect:
        same_recipe = run.recipe == self.acceptor.digest(entry)
        effect = effect_on(run, same_recipe)
        if was_refused(run):
            self.acceptor.renew(entry, run, forgive=True)
            self.report.started.append(entry.idx)
        elif effect in (Effect.APPLIED, Effect.NEXT_ATTEMPT):
            if needs_new_job(run) or self.acceptor.would_change(entry, run):
                self.acceptor.update(entry, run)
                self.report.renewed.append(entry.idx)
        elif not same_recipe and run.status not in ENDED:
            self.report.outdated.append(entry.idx)
        return effect

    def _numbered(self, state: State) -> State:
        """Every row keeps the index that it has now, also one that was not chosen."""
        runless = {e.idx: e.row.inputs for e in self._in_sheet if e.row and not e.runs}
        unstarted = state.unstarted | runless
        for idx in (*self.report.started, *self.report.adopted):
            unstarted.pop(idx, None)
        next_idx = max(state.next_idx, self._entries[-1].idx + 1)
        return replace(state, unstarted=unstarted, next_idx=next_idx)

    def _sum_up(self, chosen: list[Entry]) -> None:
        report, before = self.report, self._state
        started, touched = set(report.started), {*report.started, *report.adopted}
        touched.update(report.renewed)
        report.selected = [entry.idx for entry in chosen]
        stale = {
            change.idx
            for change in report.changed
            if change.effect is Effect.STALE and not change.stage
        }
        left = (entry for entry in chosen if entry.idx not in touched)
        report.untouched = dict(
            Counter(STALE if e.idx in stale else str(e.report.status) for e in left)
        )
        if typed := [e.idx for e in chosen if e.idx in started and e.typed and not e.runs]:
            report.warnings.append(
                f"Results are typed in for {name_rows(typed)}, which this runs all the same. What "
                "was typed is kept. To take such rows as done, pass --adopt."
            )
        report.warnings += self.acceptor.warnings.messages() + contest_warnings(self.plan)
        report.removed = [entry.idx for entry in self._entries if entry.row is None]
        if before.next_idx:
            runless = (entry.idx for entry in self._in_sheet if not entry.runs)
            report.added = [idx for idx in runless if idx not in before.unstarted]
        staged = {(idx, name) for name, rows in report.stages.items() for idx in rows}
        runs = [
            run
            for run in self.acceptor.accepted
            if (run.idx, run.stage) in staged or (run.idx in started and not run.stage)
        ]
        report.gpus = sum(run.resources.gpus for run in runs if not run.stage)
        hours = [run.resources.gpu_hours for run in runs if run.resources.gpus]
        report.gpu_hours = None if None in hours else sum(each or 0.0 for each in hours)
        self._sum_up_branches([run for run in runs if not run.stage])

    def _sum_up_branches(self, runs: list[Run]) -> None:
        report = self.report
        report.branches = sorted(run.idx for run in runs if run.branch)
        if not report.branches:
            return
        last = {run.key: self.acceptor.script(run).last_step for run in runs}
        starts = [run.branch.step or last.get(run.awaits[0]) for run in runs if run.branch]
        if None not in (*last.values(), *starts):
            report.shared_steps = sum(filter(None, starts))
            report.steps = sum(filter(None, last.values())) - report.shared_steps


def _tab_note(plan: Plan) -> str | None:
    tab, others = plan.sheet.tab, plan.sheet.other_tabs
    if not others:
        return None
    read = f'The tab "{tab}" was read, not ' + " or ".join(f'"{name}"' for name in others) + "."
    choose = f' To read another, put tab = "{others[0]}" at the top of {plan.config_name}.'
    return read if plan.config.tab else read + choose


def _header_note(plan: Plan) -> str | None:
    """Which line was taken for the header and how to choose another, where another could be."""
    sheet = plan.sheet
    taken = f"Line {sheet.header_line} was taken for the header"
    if rival := _line_naming_missing_columns(plan) or sheet.rival_header:
        return (
            f"{taken}, and line {rival} for a row. If line {rival} is the header, delete the lines"
            " above it, or add an empty column named idx at its far right."
        )
    titled = any(each.reason is Skip.TITLE for each in sheet.skipped)
    return f"{taken}. {CHOOSE_HEADER}" if titled else None


def _line_naming_missing_columns(plan: Plan) -> int | None:
    """An early row that holds names which the script reads, when the header has none of them."""
    if not plan.reads.isdisjoint(column.name for column in plan.sheet.columns):
        return None
    for line in plan.sheet.lines[:5]:
        if any(column_name(cell.text) in plan.reads for cell in line.cells.values()):
            return line.number
    return None


@contextmanager
def _adding_to_errors(note: str | None) -> Iterator[None]:
    """A wrong header shows up as another fault, such as a missing column."""
    try:
        yield
    except InputError as error:
        if note is None:
            raise
        raise InputError(f"{error}\n{note}") from None
