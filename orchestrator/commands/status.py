"""`status`: where every row stands, found without changing anything."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from orchestrator.backends.choice import scheduler_for, scheduler_of
from orchestrator.commands.ownership import check_sheet
from orchestrator.config.file import refuse_if_remote
from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.errors import InputError, explain, spell_command
from orchestrator.model.holds import BackendSays
from orchestrator.model.secrets import redacted
from orchestrator.model.state import ENDED, Pause, State, Status
from orchestrator.model.units import brief_time, name_rows
from orchestrator.passes.observe import Observation, observe
from orchestrator.plan.rows import Plan
from orchestrator.policy.decision import respond
from orchestrator.policy.finish import Finish, Remaining
from orchestrator.policy.keeper import is_overdue, work_remains
from orchestrator.policy.nodes import bad_nodes
from orchestrator.policy.spend import Spend, billed, spend
from orchestrator.results.columns import ORIGIN_COLUMNS
from orchestrator.results.entries import entries
from orchestrator.results.forecasts import with_forecasts
from orchestrator.results.needs_you import Notice, needs_you
from orchestrator.results.view import Entry, RowStatus
from orchestrator.store.allocations import allocated_gpu_hours
from orchestrator.store.paths import Paths
from orchestrator.store.privacy import keep_private
from orchestrator.store.state_file import load_keeper, load_state

if TYPE_CHECKING:
    from orchestrator.results.table import Table

_STARTUP = 15 * 60  # Seconds in which a trainer may well print no step.


class KeeperStatus(Struct, frozen=True):
    alive: bool | None  # None if the backend cannot be asked.
    last_ran: float | None


class Overview(Struct):
    sweep: str
    sheet: Path
    entries: list[Entry]
    plan: Plan | None  # None while the sheet or the config cannot be read.
    spend: Spend
    backend: str | None = None
    site: str | None = None
    shared: bool = False  # Others use the backend too, so it should be asked sparingly.
    keeper: KeeperStatus | None = None  # None when none is needed.
    pause: Pause | None = None
    finish: Finish | None = None
    excluded_nodes: list[str] = []
    warnings: list[str] = []
    complaint: str | None = None  # Why there is no plan.

    def __repr__(self) -> str:
        tally = Counter(str(row.status) for row in self.rows)
        return f"<Overview of {self.sweep}: {', '.join(f'{n} {s}' for s, n in tally.items())}>"

    @property
    def rows(self) -> list[RowStatus]:
        return [entry.report for entry in self.entries]

    @property
    def settled(self) -> bool:
        """Whether nothing more will happen to these rows without a person."""
        runs = (run for entry in self.entries for each in entry.with_stages for run in each.runs)
        return all(run.status in ENDED or (run.blocked and run.job is None) for run in runs)

    def table(self, *, with_origins: bool = False) -> "Table":
        """Of the rows that are in the sheet. Raises InputError if that cannot be read."""
        from orchestrator.results.table import table_of

        if self.plan is None:
            raise InputError(self.complaint)
        entries = [entry for entry in self.entries if entry.row]
        return table_of(entries, self.plan, ORIGIN_COLUMNS if with_origins else ())

    def notices(self, *, everything: bool = True) -> list[Notice]:
        """What needs a person."""
        facts = self.entries, self.warnings, self.pause, self.sheet.name
        return list(needs_you(*facts, everything=everything))

    def as_json(self) -> dict[str, object]:
        hidden = ("entries", "plan", "sheet", "shared", "complaint")
        rest = {name: getattr(self, name) for name in self.__struct_fields__ if name not in hidden}
        rows = [entry.as_json() for entry in self.entries]
        return {"sweep": self.sweep, "sheet": str(self.sheet), "rows": rows} | rest


def _billed(paths: Paths, state: State) -> float:
    """By the site's accounts, or else by the allocations, which miss a job's first seconds."""
    allocated = billed(state.runs.values(), allocated_gpu_hours(paths))
    return scheduler_of(paths, state).billed_gpu_hours() or allocated


def overview(paths: Paths, sheet: Path, seen: Observation | None = None) -> Overview:
    """`seen` is what a pass has just found. Without it, the backend is asked."""
    if seen is None and (stored := load_state(paths)):
        check_sheet(paths, stored, sheet)
        keep_private(paths, stored)
        seen = observe(paths, stored)
    now = time.time()
    state = respond(seen.state, seen.snapshot, now).state if seen else None
    plan, complaint = tolerant_plan(sheet, state)
    if plan and not state:
        refuse_if_remote(sheet, plan.config)
    runs = state.runs.values() if state else ()
    remaining = Remaining(runs)
    found = Overview(
        sweep=paths.name,
        sheet=sheet,
        entries=with_forecasts(paths, entries(paths, state, plan)),
        plan=plan,
        spend=spend(runs, _billed(paths, state) if state else 0, remaining.gpu_hours),
        warnings=[f"Edits cannot be shown: {complaint}"] if complaint else [],
        complaint=complaint,
    )
    if seen and state:
        found.backend, found.site, found.pause = state.site.backend, state.site.name, state.pause
        found.finish = remaining.finish
        found.shared = scheduler_for(state.site).shared
        found.excluded_nodes = bad_nodes(state, now) if found.shared else []
        if state.sheet_note and not complaint:
            found.warnings.append(state.sheet_note)
        if seen.snapshot.error:
            found.warnings.append(f"The backend cannot be asked: {seen.snapshot.error}")
        found.warnings += _failures_to_submit(seen.state)
        if seen.snapshot.hidden:
            found.warnings.append(
                f"This site hides the jobs of {state.owner}, so this is what the sweep's files say."
            )
        elif work_remains(seen.state, now) and not found.settled:
            _describe_keeper(paths, seen, found)
    found.warnings += unread_logs(found.entries)
    return found


def gave_nothing(entry: Entry) -> bool:
    """Whether the row has had the time to train, and yet no figure was read from its log."""
    row, attempts = entry.report, entry.run.attempts if entry.run else ()
    if (row.step, row.train_loss, row.val_loss) != (None,) * 3 or row.metrics.keys() - {"params"}:
        return False
    return any(map(had_time_to_train, attempts))


def had_time_to_train(attempt: Attempt) -> bool:
    if attempt.fault is None:
        return attempt.ended or attempt.updated - attempt.started > _STARTUP
    reason = attempt.fault.reason
    return reason is Reason.TIMEOUT or (reason is Reason.UNFINISHED and attempt.exit_code == 0)


def unread_logs(rows: list[Entry]) -> list[str]:
    """One warning for all the rows whose logs gave nothing."""
    idxs = [e.idx for e in rows if not (e.report.stale or e.report.removed) and gave_nothing(e)]
    if not idxs:
        return []
    return [
        f"No step or loss was read from the log of {name_rows(idxs, 3)}. "
        f"`sweep show {idxs[0]}` suggests how to read it."
    ]


def tolerant_plan(sheet: Path, state: State | None) -> tuple[Plan | None, str | None]:
    """A sweep can be looked at and cancelled while its sheet or config is broken."""
    try:
        return Plan.load(sheet, state), None
    except Exception as error:  # Also one that nobody foresaw, or jobs could not be stopped.
        if state is None:
            raise
        return None, redacted(explain(error))


def _failures_to_submit(state: State) -> list[str]:
    rows: dict[str, list[int]] = {}
    for run in state.runs.values():
        if run.status is Status.WAITING and run.fault:
            rows.setdefault(f"will be tried again: {run.fault.message}", []).append(run.idx)
        elif run.status is Status.WAITING and isinstance(run.hold, BackendSays):
            rows.setdefault(f"could not be submitted: {run.hold}", []).append(run.idx)
    return [f"{name_rows(idxs, 4)} {why}" for why, idxs in rows.items()][:3]


def _describe_keeper(paths: Paths, seen: Observation, found: Overview) -> None:
    keeper, snapshot = load_keeper(paths), seen.snapshot
    found.keeper = KeeperStatus(None if snapshot.error else bool(snapshot.keepers), keeper.last_ran)
    late, backend = time.time() - keeper.due, scheduler_for(seen.state.site)
    if found.keeper.alive is False and seen.state.settings.keeper:
        gone = (
            "The keeper is gone, so the queue and the sheet are seen to only as jobs end. "
            f"`{spell_command('submit', found.sheet.name)}` revives it."
        )
        found.warnings.append(keeper.warning(backend.keeper_advice) or gone)
    elif found.keeper.alive is False and not any(job.live for job in snapshot.listed.values()):
        found.warnings.append(
            "No job is left to send the rows that wait, and there is no keeper. "
            f"Run `{spell_command('submit', found.sheet.name)}`, or leave `sweep watch` running."
        )
    elif (job := snapshot.keepers.get(keeper.job_id or "")) and job.obstacle:
        found.warnings.append(f"The keeper cannot start: {job.detail}. {backend.keeper_advice}")
    elif not backend.keeper_stays_on and is_overdue(keeper, snapshot, time.time()):
        why = snapshot.keepers[keeper.job_id or ""].detail
        found.warnings.append(
            f"The keeper is {brief_time(late)} overdue ({why}). Give it a quicker keeper_partition."
        )
