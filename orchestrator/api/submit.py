"""`submit`: review the sheet, accept what is not started, and make a pass."""

import time
from pathlib import Path

from msgspec.structs import replace

from orchestrator.api.ownership import new_state, ours_to_change
from orchestrator.api.review import Review
from orchestrator.api.scouting import Scout
from orchestrator.api.selection import Selection
from orchestrator.api.submission import Effect, Submission
from orchestrator.backends.protocol import Refused, Unanswered
from orchestrator.decide.actions import Submit
from orchestrator.decide.decision import respond
from orchestrator.passes.observe import look
from orchestrator.passes.one_pass import Pass, open_pass
from orchestrator.plan.rows import Plan
from orchestrator.records.errors import InputError, spell_command
from orchestrator.records.state import State, Status
from orchestrator.results.columns import columns_of_another_sweep
from orchestrator.sheet import read_sheet
from orchestrator.store.paths import Paths
from orchestrator.store.recent import remember


class Submitter:
    def __init__(
        self,
        paths: Paths,
        sheet: Path,
        selection: Selection,
        scout: Scout,
        for_stale: Effect,
        new: bool,
    ) -> None:
        self._paths, self._sheet, self._scout = paths, read_sheet(sheet), scout
        if scout.stored:  # Say whose it is, not that its lock cannot be taken.
            ours_to_change(paths, scout.stored, sheet)
        self._site = scout.survey.site
        self._selection, self._for_stale, self._new = selection, for_stale, new

    def preview(self) -> Submission:
        seen = look(self._paths, self._prepare(self._scout.stored))
        state, review = self._review(seen.state, dry_run=True)
        decision = respond(self._with_site(state, review), seen.snapshot, time.time())
        report = review.report
        report.arrays = sum(isinstance(action, Submit) for action in decision.actions)
        report.held = _held(decision.state)
        return report

    def submit(self) -> Submission:
        with open_pass(self._paths, self._prepare) as current:
            current.state, review = self._review(current.state, dry_run=False)
            review.intake.save()
            remember(Path.cwd(), self._sheet.path)
            if review.intake.accepted:  # While the site's cap, which only the rows need, is read.
                current.keep()
            current.state = self._with_site(current.state, review)
            current.act()
            current.write_back(review.plan)
            current.finish()
        if current.keeping.keeper.problem or Unanswered in map(type, current.problems):
            current = self._look_again(current)
        state, report = current.state, review.report
        runs = [state.runs[run.key] for run in review.intake.accepted]
        report.arrays = len({run.job.token for run in runs if run.job and not run.job.dismissed})
        report.held = _held(state)
        report.errors, report.warnings = current.errors, current.warnings
        return report

    def _review(self, state: State, dry_run: bool) -> tuple[State, Review]:
        review = Review(self._paths, state, Plan(self._sheet, self._scout.config, state), dry_run)
        return review.accept(self._selection, self._for_stale), review

    def _with_site(self, state: State, review: Review) -> State:
        scout = self._scout
        site, stored = scout.survey.capped_site(scout.config.resources.qos), scout.stored
        if stored and stored.site.backend != site.backend and not review.intake.accepted:
            site = stored.site  # Only starting rows there moves a sweep to another backend.
        return replace(state, site=site)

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
            submit = spell_command("submit", path.name)
            raise InputError(
                f"{path.name} holds results, but there is no sweep of that name here. "
                "Was it renamed or copied?\n"
                f"  To go on with the old sweep:  {submit} --continues OLD_SHEET\n"
                f"  To run every row again:       {submit} --new"
            )
        return replace(new_state(self._paths, path, site), columns=inherited)


def _held(state: State) -> dict[str, list[int]]:
    held: dict[str, list[int]] = {}
    for run in state.runs.values():
        if run.status is Status.WAITING and run.note:
            held.setdefault(run.note, []).append(run.idx)
    return held
