"""The report of a `submit`: what it starts, and what each edit to the sheet means."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from orchestrator.backends.choice import scheduler_for
from orchestrator.model.errors import InputError
from orchestrator.model.secrets import masked
from orchestrator.model.site import Site
from orchestrator.model.state import ENDED, Run, State
from orchestrator.model.units import name_rows
from orchestrator.plan.actions import Action, Effect, effect_on
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.proposal import Proposal, Step
from orchestrator.plan.rows import Plan
from orchestrator.policy.bills import Bill, bill_for
from orchestrator.render.script_warnings import ScriptWarnings
from orchestrator.results.columns import STALE
from orchestrator.results.view import Entry
from orchestrator.sheet import CHOOSE_HEADER, Skip, column_name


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
    taken_over_from: str | None = None  # The owner until now.
    in_their_jobs: list[int] = []  # Rows that finish their attempts in that owner's jobs.
    renewed: list[int] = []  # Live rows that now have a new script or request.
    adopted: list[int] = []  # Rows that are now done by the results that were typed in.
    stages: dict[str, list[int]] = {}  # For each stage, the rows for which it was started.
    branches: list[int] = []  # Those of the started rows that have a parent.
    steps: int | None = None  # What they all train, where that is known and some are branches.
    shared_steps: int = 0  # What the branches take over from their parents, and do not train.
    dropped: dict[str, list[int]] = {}  # For each stage, rows that the config has taken it from.
    selected: list[int] = []
    added: list[int] = []
    removed: list[int] = []
    changed: list[Edit] = []
    outdated: list[int] = []  # Live rows whose script has an earlier setup or container.
    older_code: list[int] = []  # Unfinished rows that go on with other code than today's.
    new_code: list[int] = []  # Those that have been given today's.
    untouched: dict[str, int] = {}  # By status.
    gpus: int = 0  # Rows that share a GPU count it once.
    gpu_hours: float | None = None  # The most that the first attempts can spend.
    bill: Bill | None = None  # Where the site bills idle GPUs too.
    arrays: int = 0
    packed: list[int] = []  # Those of the started rows that share their jobs.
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


_EFFECTS = {Action.LEAVE: Effect.STALE, Action.START: Effect.NEW_RUN, Action.KEEP: Effect.KEPT}


def submission_of(
    name: str,
    plan: Plan,
    before: State,
    rows: Sequence[Entry],
    chosen: Sequence[Entry],
    proposal: Proposal,
    freezer: Freezer,
) -> Submission:
    """`rows` are all the sweep's rows as they stood before, and `chosen` those that were named."""
    site, backend = before.site, scheduler_for(before.site)
    report = Submission(name, site.backend, site.name, False, backend.place(site), backend.shared)
    _describe_sheet(report, plan)
    report.selected = [entry.idx for entry in chosen]
    report.removed = [entry.idx for entry in rows if entry.row is None]
    if before.next_idx:
        runless = (entry.idx for entry in rows if not entry.runs)
        report.added = [idx for idx in runless if idx not in before.unstarted]
    selected, warnings = set(report.selected), ScriptWarnings(plan)
    for (idx, stage), step in sorted(proposal.steps.items()):
        if idx in selected:
            _describe_step(report, step)
        if step.rendered and step.rendered.script and not stage:
            warnings.note(step.before.node.row, step.rendered.script.text)
    for run in proposal.dropped:
        report.dropped.setdefault(run.stage, []).append(run.idx)
    _describe_the_rest(report, chosen)
    older = proposal.with_older_code(selected, freezer)
    report.older_code = sorted({run.idx for run in older if run.code})
    report.new_code = sorted({run.idx for run in proposal.given_new_code})
    if proposal.accepted and freezer.project.warning:
        report.warnings.append(freezer.project.warning)
    report.warnings += warnings.messages()
    if unused := backend.unused_keys(plan.config, {*plan.columns, *plan.values.formulas}):
        report.warnings.append(f"Passed over, since only Slurm knows them: {', '.join(unused)}.")
    if plan.config.prune.is_used:
        from orchestrator.results.contests import contest_warnings

        report.warnings += contest_warnings(plan)
    started = (step.run for step in proposal.steps.values() if step.action in _STARTING)
    _describe_cost(report, [run for run in started if run], freezer, site)
    return report


_STARTING = (Action.START, Action.RESUME)


def _describe_sheet(report: Submission, plan: Plan) -> None:
    report.header_line, report.header_note = plan.sheet.header_line, _header_note(plan)
    report.tab, report.tab_note = plan.sheet.tab, _tab_note(plan)
    report.warnings += _encoding_note(plan)
    report.passed_over = [
        PassedOver(each.line, masked(each.text), str(each.reason), _WHY_SKIPPED[each.reason])
        for each in plan.sheet.skipped
    ]


def _describe_step(report: Submission, step: Step) -> None:
    match, action = step.before, step.action
    (idx, stage), run = match.node.id, match.run
    if action in _STARTING:
        (report.stages.setdefault(stage, []) if stage else report.started).append(idx)
    elif action is Action.ADOPT:
        report.adopted.append(idx)
    elif action is Action.REFRESH and not stage:
        report.renewed.append(idx)
    if run is None or action is Action.ADOPT:
        return
    if match.stale and action is Action.REFRESH and not stage:
        effect: Effect | None = Effect.KEPT if run.attempts else Effect.APPLIED
    elif match.stale:
        effect = _EFFECTS.get(action) if match.is_ready or not stage else None
    else:
        effect = None if stage else effect_on(match)
    if effect and (changes := match.changes):
        report.changed.append(Edit(idx, changes, effect, stage))
    if effect is Effect.ON_RETRY and run.status not in ENDED:
        report.outdated.append(idx)


def _describe_the_rest(report: Submission, chosen: Sequence[Entry]) -> None:
    started = set(report.started)
    touched = {*started, *report.adopted, *report.renewed}
    stale = {each.idx for each in report.changed if each.effect is Effect.STALE and not each.stage}
    left = (entry for entry in chosen if entry.idx not in touched)
    report.untouched = dict(
        Counter(STALE if e.idx in stale else str(e.report.status) for e in left)
    )
    if typed := [e.idx for e in chosen if e.idx in started and e.typed and not e.runs]:
        report.warnings.append(
            f"Results are typed in for {name_rows(typed)}, which this runs all the same. What "
            "was typed is kept. To take such rows as done, pass --adopt."
        )


def _describe_cost(
    report: Submission, started: Sequence[Run], freezer: Freezer, site: Site
) -> None:
    trainings = [run for run in started if not run.stage]
    report.gpus = math.ceil(sum(run.resources.gpus_used for run in trainings) - 1e-9)
    report.packed = sorted(run.idx for run in trainings if run.resources.pool)
    report.bill = bill_for([run.resources for run in started], site)
    hours = [run.resources.gpu_hours for run in started if run.resources.gpus]
    report.gpu_hours = None if None in hours else sum(each or 0.0 for each in hours)
    report.branches = sorted(run.idx for run in trainings if run.branch)
    if not report.branches:
        return
    last = {run.key: freezer.script_of(run).last_step for run in trainings}
    starts = [run.branch.step or last.get(run.awaits[0]) for run in trainings if run.branch]
    if None not in (*last.values(), *starts):
        report.shared_steps = sum(filter(None, starts))
        report.steps = sum(filter(None, last.values())) - report.shared_steps


def _encoding_note(plan: Plan) -> Iterator[str]:
    """The bytes of a code page do not say which it is, so the user is shown how one cell reads."""
    if not plan.sheet.code_page or plan.config.encoding:
        return
    read = {*plan.inputs, "command"}
    cells = (cell for row in plan.rows for name, cell in row.cells.items() if name in read)
    if text := next((cell.text for cell in cells if not cell.text.isascii()), None):
        start = max(0, next(at for at, letter in enumerate(text) if not letter.isascii()) - 20)
        yield (
            f"{plan.sheet.path.name} is not Unicode and was read as {plan.sheet.code_page}, so a "
            f"script gets {text[start : start + 60]!r}. To settle that, save it as CSV UTF-8, or "
            f'put encoding = "{plan.sheet.code_page}" or another at the top of {plan.config_name}.'
        )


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
def naming_the_header(plan: Plan) -> Iterator[None]:
    """A wrong tab or header shows up as another fault, such as a missing column."""
    try:
        yield
    except InputError as error:
        if notes := list(filter(None, [_tab_note(plan), _header_note(plan)])):
            raise InputError("\n".join([str(error), *notes])) from None
        raise
