"""What a sheet asks for that its sweep has not done, and what each edit to it means."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.interface import backend_for
from orchestrator.commands.accept import Acceptor, recipe_digest
from orchestrator.model.errors import InputError
from orchestrator.model.state import ENDED, Run, State
from orchestrator.model.units import name_rows
from orchestrator.policy.edits import Effect, effect_on, needs_new_job, was_refused
from orchestrator.results.selection import Selection
from orchestrator.results.view import STALE, Entry, entries
from orchestrator.rows.fingerprint import differences
from orchestrator.rows.plan import Plan
from orchestrator.sheet import CHOOSE_HEADER, Skip, column_name
from orchestrator.store.paths import Paths


class Edit(Struct, frozen=True):
    idx: int
    cells: dict[str, tuple[str | None, str | None]]  # From what, to what.
    effect: Effect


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
    renewed: list[int] = []  # Rows that were waiting, and now have a new script or request.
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
        self._state, self._entries = state, entries(paths, state, plan)
        self._in_sheet = [entry for entry in self._entries if entry.row]
        self._kept: list[Run] = []

    def accept(self, selection: Selection, for_stale: Effect) -> State:
        """The state with the chosen rows taken in. Raises InputError if any has a fault."""
        chosen = selection.apply(self._in_sheet)
        if not chosen:
            raise InputError(f"No row of {self.plan.sheet.path.name} matches the selection.")
        for entry in chosen:
            self._consider(entry, for_stale)
        with _adding_to_errors(self.report.header_note), _adding_to_errors(self.report.tab_note):
            state = self._numbered(self.acceptor.result().with_runs(self._kept))
        self._sum_up(chosen)
        if self.report.started and state.pause is None:
            return replace(state, unpaused_at=time.time())  # Old failures say nothing of these.
        return state

    def _consider(self, entry: Entry, for_stale: Effect) -> None:
        run, row = entry.run, entry.row
        assert row
        if run is None:
            effect = Effect.NEW_RUN
        else:
            effect = for_stale if entry.report.stale else self._carry_on(entry, run)
        if effect is Effect.NEW_RUN:
            self.acceptor.start(entry)
            self.report.started.append(entry.idx)
        elif run and effect is Effect.KEPT:
            self._kept.append(run.kept_as(row.inputs))
        if run and run.inputs != row.inputs:
            cells = differences(run.inputs, row.inputs)
            self.report.changed.append(Edit(entry.idx, cells, effect))

    def _carry_on(self, entry: Entry, run: Run) -> Effect:
        assert entry.row
        same_recipe = run.recipe == recipe_digest(entry.row)
        effect = effect_on(run, same_recipe)
        if was_refused(run):
            self.acceptor.renew(entry, run, forgive=True)
            self.report.started.append(entry.idx)
        elif effect is Effect.APPLIED:
            if needs_new_job(run) or self.acceptor.would_change(entry, run):
                self.acceptor.renew(entry, run, forgive=False)
                self.report.renewed.append(entry.idx)
        elif not same_recipe and run.status not in ENDED:
            self.report.outdated.append(entry.idx)
        return effect

    def _numbered(self, state: State) -> State:
        """Every row keeps the index that it has now, also one that was not chosen."""
        runless = {e.idx: e.row.inputs for e in self._in_sheet if e.row and not e.runs}
        unstarted = state.unstarted | runless
        for idx in self.report.started:
            unstarted.pop(idx, None)
        next_idx = max(state.next_idx, self._entries[-1].idx + 1)
        return replace(state, unstarted=unstarted, next_idx=next_idx)

    def _sum_up(self, chosen: list[Entry]) -> None:
        report, before = self.report, self._state
        started, touched = set(report.started), {*report.started, *report.renewed}
        report.selected = [entry.idx for entry in chosen]
        stale = {change.idx for change in report.changed if change.effect is Effect.STALE}
        left = (entry for entry in chosen if entry.idx not in touched)
        report.untouched = dict(
            Counter(STALE if e.idx in stale else str(e.report.status) for e in left)
        )
        if typed := [e.idx for e in chosen if e.idx in started and e.typed and not e.runs]:
            report.warnings.append(
                f"Results are typed in for {name_rows(typed)}, which this runs all the same. What "
                "was typed is kept. To leave such rows out, choose the others with --rows."
            )
        report.warnings += self.acceptor.warnings.messages()
        report.removed = [entry.idx for entry in self._entries if entry.row is None]
        if before.next_idx:
            runless = (entry.idx for entry in self._in_sheet if not entry.runs)
            report.added = [idx for idx in runless if idx not in before.unstarted]
        asked = [run.resources for run in self.acceptor.accepted if run.idx in started]
        report.gpus = sum(resources.gpus for resources in asked)
        hours = [resources.gpu_hours for resources in asked if resources.gpus]
        report.gpu_hours = None if None in hours else sum(each or 0.0 for each in hours)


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
