"""`submit`: plan what the sheet asks for, freeze it, and make a pass."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.survey import Survey
from orchestrator.commands.accept import accepted_state, refuse_faults, save_frozen
from orchestrator.commands.ownership import new_state, ours_to_change
from orchestrator.commands.secrets import secret_warnings
from orchestrator.commands.submission import Submission, naming_the_header, submission_of
from orchestrator.config.file import Config, load_config
from orchestrator.model.attempt import Progress
from orchestrator.model.errors import (
    BackendError,
    InputError,
    Refused,
    RowError,
    SweepError,
    Unanswered,
    spell_command,
)
from orchestrator.model.holds import Parent
from orchestrator.model.site import Snapshot
from orchestrator.model.state import Inputs, State, Status
from orchestrator.model.units import name_rows
from orchestrator.passes.observe import observe, with_checkpoints
from orchestrator.passes.run_pass import Change, Pass, locked_sweep, run_pass
from orchestrator.plan.actions import Action, SubmitRules
from orchestrator.plan.checks import check
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.lookalikes import lookalike_faults
from orchestrator.plan.proposal import Proposal, propose
from orchestrator.plan.rows import Plan
from orchestrator.policy.admit import Submit
from orchestrator.policy.decision import respond
from orchestrator.render.templates import Recipe
from orchestrator.results.entries import entries
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.results.write_back import columns_of_another_sweep
from orchestrator.sheet import Cell, Sheet, read_sheet
from orchestrator.store.paths import Paths
from orchestrator.store.recent import remember


class Options(Struct, frozen=True):
    selection: Selection
    for_stale: Action
    new: bool  # The sheet is a copy of a filled one, whose rows are all to run again.
    adopt: bool
    new_code: bool
    take_over: bool = False


class Planned(Struct, frozen=True):
    """What a submit would do. Nothing of it is on disk yet."""

    plan: Plan
    state: State
    proposal: Proposal
    freezer: Freezer
    report: Submission


class Submitter:
    def __init__(
        self,
        paths: Paths,
        sheet: Path,
        config: Config,
        stored: State | None,
        survey: Survey,
        options: Options,
    ) -> None:
        options.selection.refuse_empty_where()
        self._paths, self._config = paths, config
        self._sheet = read_sheet(sheet, config.tab, encoding=config.encoding)
        self._stored, self._survey, self._options = stored, survey, options
        self._taken_from: str | None = None
        if stored:  # Say whose sweep it is, rather than that its lock cannot be taken.
            ours_to_change(paths, self._taken_over(stored), sheet)
        elif options.take_over:
            raise InputError(f"There is no sweep of {sheet.name} to take over. Name its own sheet.")

    def preview(self) -> Submission:
        return self._preview().preview

    def submit(self, confirm: Callable[[Submission], object] | None = None) -> Submission:
        if self._survey.unreachable:
            raise BackendError(
                f"{self._survey.unreachable}. Nothing was submitted.\n"
                "Try again later, or pass `--backend local` to run on this machine."
            )
        confirmed = None
        if confirm:  # Without the lock, which a keeper needs while the user thinks.
            confirmed = self._preview()
            confirm(confirmed.preview)
        with locked_sweep(self._paths) as sweep:
            made = sweep.begin(self._state_to_change(sweep.stored))
            planned = (
                self._plan_again(made.state, confirmed) if confirmed else self._plan(made.state)
            )
            plan, report, accepted = planned.plan, planned.report, planned.proposal.accepted
            if edited := confirmed and confirmed.edited(made.state):
                report.warnings.append(
                    f"Edited while the question was open: {', '.join(edited)}. What you confirmed "
                    "was submitted, without that edit. The edit is kept: submit again to see what "
                    "it means."
                )
            report.warnings += secret_warnings(self._paths, made.observation, accepted)
            save_frozen(self._paths, plan, planned.proposal, planned.freezer)
            if self._taken_from:
                from orchestrator.commands.take_over import adopt_files

                adopt_files(self._paths)
            remember(Path.cwd(), self._sheet.path)
            made.take(Change(planned.state, None if edited else plan, accepted))
            # The site's cap is slow to come, so the keeper has been queued meanwhile.
            made.state = self._with_site(made.state, planned)
        replacing = any(job.dismissed for job in made.state.jobs)
        if replacing or made.keeper.record.problem or Unanswered in map(type, made.problems):
            made = self._look_again(made)
        started = {*report.started, *(idx for rows in report.stages.values() for idx in rows)}
        runs = [made.state.runs[run.key] for run in accepted]
        jobs = (run.job for run in runs if run.job and run.idx in started)
        if _has_arrays(made.state):
            report.arrays = len({job.token for job in jobs if not job.pool})
        report.held = _held(made.state)
        report.warnings += made.warnings
        report.errors = made.errors
        return report

    def _preview(self) -> Confirmed:
        unreachable = self._survey.unreachable
        seen = observe(self._paths, self._state_to_change(self._stored))
        planned = self._plan(seen.state)
        snapshot = Snapshot() if unreachable else seen.snapshot
        state = with_checkpoints(self._paths, self._with_site(planned.state, planned), pin=False)
        decision = respond(state, snapshot, time.time())
        report = replace(planned.report, dry_run=True, held=_held(decision.state))
        submits = (action for action in decision.actions if isinstance(action, Submit))
        if _has_arrays(state):
            report.arrays = sum(not each.runs[0].resources.pool for each in submits)
        if unreachable:
            report.warnings.append(_unchecked(unreachable, seen.state))
        else:
            report.warnings += secret_warnings(self._paths, seen, planned.proposal.accepted)
        return Confirmed(planned.plan, seen.state, report)

    def _plan(
        self, state: State, plan: Plan | None = None, only: list[int] | None = None
    ) -> Planned:
        """Raises InputError if any of the chosen rows has a fault."""
        paths, plan = self._paths, plan or Plan(self._sheet, self._config, state)
        with naming_the_header(plan):
            check(plan, first_submit=not state.next_idx)
        rows, freezer = entries(paths, state, plan), Freezer(paths, state, plan)
        selection = self._options.selection if only is None else Selection(only)
        if not (chosen := selection.apply([entry for entry in rows if entry.row])):
            raise InputError(f"No row of {plan.sheet.path.name} matches the selection.")
        idxs, adopted = frozenset(entry.idx for entry in chosen), self._adopted(chosen, plan, state)
        rules = SubmitRules(idxs, self._options.for_stale, adopted)
        proposal = propose(plan, state, freezer, rules, adopted=adopted, tidied=idxs)
        if self._options.new_code:
            proposal = proposal.with_new_code(idxs, freezer)
        with naming_the_header(plan):
            after = accepted_state(plan, proposal)
            starts = {idx for idx in idxs if proposal.steps[idx, ""].action is Action.START}
            refuse_faults(plan, lookalike_faults(plan, starts) if starts else {})
        report = submission_of(paths.name, plan, state, rows, chosen, proposal, freezer)
        if self._taken_from:
            from orchestrator.commands.take_over import with_new_scripts

            after, warnings = with_new_scripts(state, after, plan, freezer)
            running = (run for run in state.runs.values() if run.status is Status.RUNNING)
            report.in_their_jobs = sorted({r.idx for r in running if r.job and r.job.sent_by})
            report.taken_over_from, report.warnings = self._taken_from, report.warnings + warnings
        if report.started and after.pause is None:  # Old failures say nothing of these rows.
            after = replace(after, unpaused_at=time.time())
        return Planned(plan, _numbered(after, rows, report), proposal, freezer, report)

    def _adopted(self, chosen: Sequence[Entry], plan: Plan, state: State) -> dict[int, Progress]:
        if not self._options.adopt:
            return {}
        from orchestrator.results.adoption import adoptable

        return adoptable(self._paths, state, plan, chosen)

    def _plan_again(self, state: State, confirmed: Confirmed) -> Planned:
        """The previewed rows against the state as it is now, less any that the preview left."""
        confirmed.check_indexes(state)
        rows = confirmed.preview.selected
        planned = self._plan(state, confirmed.plan, rows)
        if left := confirmed.unconfirmed(planned.report):
            if not (rows := [idx for idx in rows if idx not in left]):
                raise confirmed.overtaken()
            planned = self._plan(state, confirmed.plan, rows)
            planned.report.warnings.append(
                f"The status of {name_rows(sorted(left))} changed while the question was open. "
                "Only what you confirmed was submitted: submit again for the rest."
            )
        return planned

    def _with_site(self, state: State, planned: Planned) -> State:
        site, stored = self._survey.capped_site(self._config.resources.qos), self._stored
        # Only starting rows on another backend moves the sweep there.
        if stored and stored.site.backend != site.backend and not planned.proposal.accepted:
            site = stored.site
        return replace(state, site=site)

    def _look_again(self, first: Pass) -> Pass:
        """A job that sbatch did not confirm is most often there, and a cancelled one gone."""
        again = run_pass(self._paths)
        doubt = any(run.job and not run.job.id for run in again.state.runs.values())
        again.problems += [each for each in first.problems if doubt or isinstance(each, Refused)]
        return again

    def _taken_over(self, stored: State) -> State:
        is_taken = self._options.take_over and stored.uid != os.getuid()
        self._taken_from = stored.owner if is_taken else None
        if not is_taken:
            return stored
        from orchestrator.commands.take_over import check_permissions, with_new_owner

        check_permissions(self._paths, stored, self._sheet.path)
        return with_new_owner(stored)

    def _state_to_change(self, stored: State | None) -> State:
        path, site = self._sheet.path, self._survey.site
        if stored:
            return ours_to_change(self._paths, self._taken_over(stored), path, site)
        inherited = columns_of_another_sweep(self._sheet)
        if inherited and not (self._options.new or self._options.adopt):
            submit = spell_command("submit", path.name)
            raise InputError(
                f"{path.name} holds results, but there is no sweep of that name here. "
                "Was it renamed or copied?\n"
                f"  To go on with the old sweep:  {submit} --continues OLD_SHEET\n"
                f"  To run only what is not done: {submit} --adopt\n"
                f"  To run every row again:       {submit} --new"
            )
        return replace(new_state(self._paths, path, site), columns=inherited)


def _has_arrays(state: State) -> bool:
    return state.site.largest_batch > 1


def _numbered(state: State, rows: Sequence[Entry], report: Submission) -> State:
    """Every row keeps the index that it has now, also one that was not chosen."""
    unstarted = state.unstarted | {e.idx: e.row.inputs for e in rows if e.row and not e.runs}
    for idx in (*report.started, *report.adopted):
        unstarted.pop(idx, None)
    return replace(state, unstarted=unstarted, next_idx=max(state.next_idx, rows[-1].idx + 1))


def _unchecked(unreachable: str, state: State) -> str:
    """What a dry run could not check without the cluster."""
    if state.site.backend != "slurm":
        unchecked = ""
    elif state.site.partitions:
        unchecked = "Partitions, their limits and your cap on jobs are as at the last submit."
    else:
        unchecked = (
            "Not checked: that the partitions exist, their limits on GPUs, nodes, CPUs, memory and "
            "time, and your cap on jobs. A row's GPUs are taken to fit one node, unless `nodes` or "
            "slurm.gpus_per_node is set."
        )
    if state.active:
        unchecked += " Not checked: what has become of the jobs that were queued or running."
    return (
        f"{unreachable}, so this dry run checked only the sheet, the "
        f"config and the scripts. {unchecked.strip()}"
    ).strip()


def _held(state: State) -> dict[str, list[int]]:
    held: dict[str, list[int]] = {}
    for run in state.runs.values():
        if run.status is Status.WAITING and run.note and not run.stage:
            why = (
                "a branch starts when its checkpoint is whole"
                if isinstance(run.hold, Parent)
                else run.note
            )
            held.setdefault(why, []).append(run.idx)
    return held


class Confirmed:
    """`plan` holds the sheet, the config and the compiled templates as they were previewed."""

    def __init__(self, plan: Plan, state: State, preview: Submission) -> None:
        self.plan, self.preview, self._state = plan, preview, state

    def check_indexes(self, state: State) -> None:
        """Refuse if another command has given rows other indexes or values than were shown."""
        before, shown = _indexed(self._state), {row.idx: row.inputs for row in self.plan.rows}
        for idx, versions in _indexed(state).items():
            if any(each != shown.get(idx) and each not in before.get(idx, []) for each in versions):
                raise self.overtaken()

    def overtaken(self) -> SweepError:
        return SweepError(
            f"{self.preview.sweep} was changed by another command while the question was open. "
            "Nothing was submitted. Submit again to see what would start now."
        )

    def unconfirmed(self, report: Submission) -> set[int]:
        """The rows that `report` starts or renews, though the preview did not."""
        started = set(self.preview.started)
        renewed = set(report.renewed) - started - set(self.preview.renewed)
        return renewed | (set(report.started) - started)

    def edited(self, state: State) -> list[str]:
        """What the user has saved since the preview. Results that a keeper wrote do not count."""
        plan, path = self.plan, self.plan.sheet.path
        ours = {"idx", *state.columns.values()} - plan.inputs
        typed = _typed(plan.sheet, ours)
        is_same = {
            path.name: lambda: (
                _typed(read_sheet(path, plan.config.tab, encoding=plan.config.encoding), ours)
                == typed
            ),
            "the config": lambda: load_config(path) == plan.config,
        }
        return [
            *(name for name, test in is_same.items() if not _holds(test)),
            *_edited_templates(plan),
        ]


def _indexed(state: State) -> dict[int, list[Inputs]]:
    known = {idx: [inputs] for idx, inputs in state.unstarted.items()}
    for run in state.trainings:
        known.setdefault(run.idx, []).append(run.inputs)
    return known


def _typed(sheet: Sheet, ours: set[str]) -> list[dict[str, Cell]]:
    return [{k: cell for k, cell in line.cells.items() if k not in ours} for line in sheet.lines]


def _holds(test: Callable[[], bool]) -> bool:
    """A file that can no longer be read has changed."""
    try:
        return test()
    except (SweepError, OSError):
        return False


def _edited_templates(plan: Plan) -> Iterator[str]:
    recipes = {row.recipe for row in plan.rows if isinstance(row.recipe, Recipe)}
    sources = {name: text for recipe in recipes for name, text in recipe.sources.items()}
    for name, text in sources.items():
        try:
            if plan.library.source(name) != text:
                yield name
        except (RowError, OSError):
            yield name
