"""`cancel` and `retry`."""

import difflib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.commands.accept import Intake, recipe_digest
from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.errors import InputError
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import name_rows
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.rows.fingerprint import differences, spell_differences
from orchestrator.rows.plan import Plan
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths

BY_THE_USER = Fault(Reason.CANCELLED, "cancelled with `sweep cancel`")


class Changed(Struct):
    """What a cancel or a retry did."""

    sweep: str
    rows: list[int] = []
    skipped: dict[str, list[int]] = {}  # By why.
    unpaused: bool = False
    warnings: list[str] = []
    errors: list[str] = []  # What the backend failed to do.

    def skip(self, idx: int, why: str) -> None:
        self.skipped.setdefault(why, []).append(idx)


def cancel(state: State, chosen: Sequence[Entry], report: Changed) -> State:
    runs = dict(state.runs)
    for entry in chosen:
        # A job that merely seems cancelled is cancelled for certain.
        live = [
            r
            for r in entry.runs
            if r.status not in ENDED or (r.job and r.status is Status.CANCELLED)
        ]
        if not live:
            report.skip(entry.idx, str(entry.report.status))
            continue
        report.rows.append(entry.idx)
        for run in live:
            if run is not live[0] and not run.jobs_sent:
                del runs[run.key]  # It never began, so the row is stale again.
            else:
                runs[run.key] = run.dismiss(Status.CANCELLED, BY_THE_USER)
    return replace(state, runs=runs)


class Retry:
    def __init__(self, paths: Paths, state: State, plan: Plan, fresh: bool, resume: bool) -> None:
        if fresh and resume:
            raise InputError("--fresh and --resume contradict each other. Give one.")
        self._paths, self._state = paths, state
        self._fresh, self._resume = fresh, resume
        self._intake = Intake(paths, state, plan)

    @property
    def accepted(self) -> list[Run]:
        return self._intake.accepted

    def apply(
        self, everything: Sequence[Entry], selection: Selection, report: Changed, now: float
    ) -> State:
        if selection.is_empty and self._state.pause is None:
            raise InputError("Say which rows: `sweep retry 39`, `sweep retry --status failed`.")
        chosen = (Selection(status=Status.FAILED) if selection.is_empty else selection).apply(
            everything
        )
        undecided = [entry for entry in chosen if not self._retry(entry, report)]
        if undecided:
            raise InputError(self._ask(undecided))
        if self._state.pause:
            self._renew_paused(everything)
        state = self._intake.result()
        self._intake.save()
        report.unpaused = state.pause is not None
        return replace(state, pause=None, unpaused_at=now)

    def _retry(self, entry: Entry, report: Changed) -> bool:
        """False if only the user can say whether the row's checkpoint still serves."""
        run, row = entry.run, entry.row
        live = next((each for each in entry.runs if each.status not in ENDED), None)
        if row is None:
            report.skip(entry.idx, "not in the sheet")
        elif run is None or live:
            report.skip(entry.idx, str(live.status if live else Status.NEW))
        elif run.status is Status.DONE and not self._fresh:
            report.skip(entry.idx, "done (--fresh runs a row again)")
        else:
            altered = entry.report.stale or run.recipe != recipe_digest(row)
            if altered and run.progressed and not (self._fresh or self._resume):
                return False
            # A program that reports no steps may still have saved under the old values.
            if self._fresh or (entry.report.stale and not self._resume):
                self._intake.start(entry)
            else:
                self._intake.renew(entry, run, forgive=True)
            report.rows.append(entry.idx)
        return True

    def _renew_paused(self, everything: Sequence[Entry]) -> None:
        """They were frozen with the same fault, and must get the same mend."""
        for entry in everything:
            run = entry.run
            if entry.row and run and run.status is Status.WAITING and not run.progressed:
                if entry.report.stale and run.attempts:
                    self._intake.start(entry)
                else:
                    self._intake.renew(entry, run, forgive=True)

    def _ask(self, undecided: Sequence[Entry]) -> str:
        first = undecided[0]
        assert first.run and first.row
        rows = name_rows([entry.idx for entry in undecided])
        cells = differences(first.run.inputs, first.row.inputs)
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
        old, new = load_script(self._paths, run.script), self._intake.preview(entry, run).script
        lines = difflib.ndiff(old.text.splitlines(), new.text.splitlines()) if new else ()
        return [f"  {line}" for line in lines if line[0] in "+-"][:20]
