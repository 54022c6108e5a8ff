"""`retry`: running ended rows again, from their checkpoints or afresh."""

import difflib
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.commands.accept import accepted_state, save_frozen
from orchestrator.commands.cancel import Changed, plan_for
from orchestrator.commands.ownership import MOVED, changing, ours_to_change, submitted_state
from orchestrator.commands.secrets import secret_warnings
from orchestrator.model.errors import InputError
from orchestrator.model.state import Run, State, Status
from orchestrator.model.units import name_rows
from orchestrator.passes.observe import observe
from orchestrator.passes.run_pass import Change
from orchestrator.plan.actions import Action, RetryRules, obstacle_to_retry
from orchestrator.plan.checks import check
from orchestrator.plan.fingerprint import spell_differences
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.proposal import Proposal, propose
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match
from orchestrator.policy.edits import given_another_try
from orchestrator.results.entries import entries
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.store.paths import Paths

MOST_LINES = 20  # So many changed lines of a script are quoted when a retry is refused.


class RetryOptions(Struct, frozen=True):
    selection: Selection
    fresh: bool
    resume: bool
    as_submitted: bool


class _Planned(Struct, frozen=True):
    change: Change
    report: Changed
    frozen: tuple[Proposal, Freezer] | None = None


def retry(paths: Paths, sheet: Path, options: RetryOptions, *, dry_run: bool) -> Changed:
    if options.fresh and options.resume:
        raise InputError("--fresh and --resume contradict each other. Give one.")
    if options.fresh and options.as_submitted:
        raise InputError("A frozen script names its run folder, so it cannot go with --fresh.")
    options.selection.refuse_empty_where()
    work_out = _as_submitted if options.as_submitted else _with_todays_sheet
    if dry_run:
        state = observe(paths, ours_to_change(paths, submitted_state(paths), sheet)).state
        return replace(work_out(paths, sheet, state, options).report, dry_run=True)
    with changing(paths, sheet) as made:
        planned = work_out(paths, sheet, made.state, options)
        change, report = planned.change, planned.report
        if planned.frozen and change.plan:
            report.warnings += secret_warnings(paths, made.observation, change.accepted)
            save_frozen(paths, change.plan, *planned.frozen)
        made.take(change)
    report.errors, report.warnings = made.errors, report.warnings + made.warnings
    return report


def _with_todays_sheet(paths: Paths, sheet: Path, state: State, options: RetryOptions) -> _Planned:
    selection, plan = options.selection, Plan.load(sheet, state)
    check(plan, first_submit=False)
    if selection.is_empty and not _is_paused_by_failures(state):
        raise InputError("Say which rows: `sweep retry 39`, `sweep retry --status failed`.")
    if selection.is_empty:
        selection = replace(selection, status=Status.FAILED)
    chosen, freezer = selection.apply(entries(paths, state, plan)), Freezer(paths, state, plan)
    ids = {(entry.idx, entry.stage) for entry in chosen}
    rules = RetryRules(ids, options.fresh, options.resume, _is_paused_by_failures(state))
    proposal = propose(plan, state, freezer, rules)
    if undecided := [step.before for step in proposal.steps.values() if step.action is Action.ASK]:
        raise InputError(_why_refused(undecided, freezer))
    report = Changed(paths.name, stage=selection.stage)
    for entry in chosen:
        steps = (proposal.steps.get((each.idx, each.stage)) for each in entry.with_stages)
        actions = [step.action if step else Action.LEAVE for step in steps]
        if all(action is Action.LEAVE for action in actions):
            report.skip(entry.idx, _why_skipped(entry))
        else:
            report.rows.append(entry.idx)
        if actions[0] is Action.START:
            report.afresh.append(entry.idx)
    if proposal.accepted and freezer.project.warning:
        report.warnings.append(freezer.project.warning)
    state = _after_a_retry(accepted_state(plan, proposal), report)
    return _Planned(Change(state, plan, proposal.accepted), report, (proposal, freezer))


def _as_submitted(paths: Paths, sheet: Path, state: State, options: RetryOptions) -> _Planned:
    """Resume with the frozen scripts and requests. The sheet and the config may even be broken."""
    selection = options.selection
    if selection.is_empty:
        raise InputError("Say which rows: `sweep retry 39 --as-submitted`.")
    report, plan = Changed(paths.name, stage=selection.stage), plan_for(selection, sheet, state)
    again: list[Run] = []
    for entry in selection.apply(entries(paths, state, plan)):
        runs = (each.run for each in entry.with_stages if each.run and each.run.fault != MOVED)
        if stopped := [run for run in runs if run.status in (Status.FAILED, Status.CANCELLED)]:
            again += map(given_another_try, stopped)
            report.rows.append(entry.idx)
        else:
            report.skip(entry.idx, str(entry.report.status))
    return _Planned(Change(_after_a_retry(state.with_runs(again), report), plan), report)


def _why_skipped(entry: Entry) -> str:
    if entry.match is None:
        return "not in the config" if entry.stage else "not in the sheet"
    if live := obstacle_to_retry(entry.match):
        return str(live.status)
    if entry.run is None:
        return str(Status.NEW)
    if entry.run.imported:
        return "imported (--fresh runs it)"
    return f"done (--fresh runs a {'stage' if entry.stage else 'row'} again)"


def _is_paused_by_failures(state: State) -> bool:
    return state.pause is not None and not state.pause.by


def _after_a_retry(state: State, report: Changed) -> State:
    """A retry lifts the pause that failures caused, and not a user's."""
    report.unpaused = _is_paused_by_failures(state)
    if state.pause and state.pause.by:
        report.warnings.append("The sweep is paused, so these rows wait for `sweep resume`.")
    return replace(state, pause=None if report.unpaused else state.pause, unpaused_at=time.time())


def _why_refused(undecided: Sequence[Match], freezer: Freezer) -> str:
    if orphans := [match.node.row.idx for match in undecided if match.follows_another]:
        return (
            f"What {name_rows(orphans)} began from has since been trained anew, so the old run "
            "folder cannot be resumed. Pass --fresh for a new one."
        )
    first, run = undecided[0], undecided[0].run
    assert run
    old, new = freezer.script_of(run), freezer.render(first, run.folder, run).script
    lines = difflib.ndiff(old.text.splitlines(), new.text.splitlines()) if new else ()
    rows = name_rows([match.node.row.idx for match in undecided])
    return "\n".join(
        [
            f"More than resources and tuning changed for {rows}, after training began.",
            f"In row {run.idx}:",
            *([f"  {spell_differences(first.changes)}"] if first.changes else []),
            *[f"  {line}" for line in lines if line[0] in "+-"][:MOST_LINES],
            "Pass --resume to go on from the checkpoint, or --fresh for a new run folder.",
        ]
    )
