"""One pass: lock, read, observe, decide, act, write back."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.api import Scheduler
from orchestrator.backends.choice import scheduler_of
from orchestrator.model.errors import BackendError, Full, InputError, Refused, explain
from orchestrator.model.holds import AnyHold
from orchestrator.model.script import Request
from orchestrator.model.secrets import redacted
from orchestrator.model.site import Snapshot
from orchestrator.model.state import Run, State, Status, Task, Ticket
from orchestrator.passes.disk import Disk
from orchestrator.passes.keeper_job import KeeperJob
from orchestrator.passes.notify import notify
from orchestrator.passes.observe import Observation
from orchestrator.passes.secrets import Secrets
from orchestrator.passes.workers import Staffing
from orchestrator.plan.rows import Plan
from orchestrator.policy.admit import (
    Reply,
    Submit,
    after_reply,
    intended,
    is_crowded_out,
    second_tries,
)
from orchestrator.policy.decision import (
    Action,
    Cancel,
    Exclude,
    Notify,
    Outdate,
    Release,
    Revoke,
    assess,
    has_news,
    respond,
)
from orchestrator.store.attempts import NOBODY, SAVE_AND_STOP
from orchestrator.store.files import names_in
from orchestrator.store.lock import Lease, locked
from orchestrator.store.pass_request import take_requests
from orchestrator.store.paths import Paths
from orchestrator.store.privacy import keep_private
from orchestrator.store.state_file import load_state

JOB_PATIENCE = 30
SUBMITS_AT_ONCE = 4  # Most of a submission is waiting, but the controller is shared.


class Role(Enum):
    """Who makes a pass, which limits what it does."""

    COMMAND = auto()
    KEEPER = auto()  # It queues its successor before anything else.
    JOB = auto()  # A job that is ending. It holds GPUs, so it waits only briefly for the lock.
    CANCEL = auto()  # It submits nothing, not even a keeper.
    REPORT = auto()  # It only brings the state and the sheet up to date.


class Change(Struct, frozen=True):
    """What a command makes of the state."""

    state: State
    plan: Plan | None = None  # The sheet as the command read it, to spare write-back the work.
    accepted: Sequence[Run] = ()  # The runs that it gave new scripts.


class LockedSweep:
    """The stored state, under the lock. `begin` starts a pass on it, or on what is made of it."""

    def __init__(self, paths: Paths, lease: Lease, role: Role) -> None:
        # Listing the folder refreshes the NFS cache, which may still hold the old state.json.
        names_in(paths.home)
        take_requests(paths, only_report=role in (Role.REPORT, Role.CANCEL))
        self.stored = load_state(paths)
        if role is not Role.JOB:
            keep_private(paths, self.stored)
        self.made: Pass | None = None
        self._paths, self._disk, self._role = paths, Disk(paths, lease, self.stored), role

    def begin(self, state: State | None) -> "Pass":
        name = self._paths.name
        if state is None:
            raise InputError(f"{name} has not been submitted.")
        if os.getuid() in state.former_owners.values():  # This ends their keeper, too.
            raise InputError(f"{name} was taken over by {state.owner}, whose keeper goes on.")
        backend = scheduler_of(self._paths, state)
        made = self.made = Pass(self._disk, backend, time.time, self.stored, state)
        if made.snapshot.elsewhere and state.active:
            raise InputError(f"{name} cannot be changed from here: {made.snapshot.error}.")
        made.observe(self._role)
        return made


@contextmanager
def locked_sweep(paths: Paths, role: Role = Role.COMMAND) -> Iterator[LockedSweep]:
    """The pass that the caller begins is finished as the block ends."""
    with locked(paths.lock, JOB_PATIENCE) if role is Role.JOB else locked(paths.lock) as lease:
        yield (sweep := LockedSweep(paths, lease, role))
        assert sweep.made
        sweep.made.finish()
    for notice in sweep.made.notices:  # Without the lock, since the command may itself call sweep.
        notify(paths, sweep.made.state, notice)


def run_pass(paths: Paths, role: Role = Role.COMMAND, *, write: bool = False) -> "Pass":
    """Unless told to `write` the sheet, it does so only if that is behind."""
    with locked_sweep(paths, role) as sweep:
        made = sweep.begin(sweep.stored)
        if write:
            made.take(Change(made.state))
    return made


class Pass:
    """The steps of a pass, and afterwards what came of them."""

    def __init__(
        self,
        disk: Disk,
        backend: Scheduler,
        clock: Callable[[], float],
        stored: State | None,
        state: State,
    ) -> None:
        self.state = state
        self.snapshot = disk.explained(state, backend.snapshot(state.own_jobs))
        self.keeper = KeeperJob(disk, backend, self.snapshot)
        self.problems: list[BackendError] = []
        self.notices: list[Notify] = []
        self._disk, self._backend, self._clock, self._saved = disk, backend, clock, stored
        self._began_with, self._role = state, Role.COMMAND
        self._change: Change | None = None
        self._secret_notes: list[str] = []

    @property
    def errors(self) -> list[str]:
        """What the backend failed to do."""
        return list(dict.fromkeys(map(str, filter(None, [self.snapshot.error, *self.problems]))))

    @property
    def warnings(self) -> list[str]:
        notes = [self.state.sheet_note, self.keeper.record.warning(self._backend.keeper_advice)]
        return [*filter(None, notes), *self._secret_notes]

    @property
    def observation(self) -> Observation:
        return Observation(self.state, self.keeper.snapshot)

    def observe(self, role: Role) -> None:
        """The first step: find where each run stands."""
        self._role = role
        if role is Role.KEEPER:  # The successor comes first, so that no crash below ends the chain.
            self.keeper.ensure(self.state, self._clock())
        outcomes = self._disk.outcomes(self.state, self.snapshot)
        self.state = assess(self.state, self.snapshot, outcomes, self._clock())

    def take(self, change: Change) -> None:
        """A command's step, between the other two. The sheet is then written in any case."""
        before, self.state, self._change = self.state, change.state, change
        self._backend.state = self.state
        if change.accepted:
            self.save()
            self.keeper.ensure(self.state, self._clock())
        self._amend(before, change.accepted)

    def save(self) -> None:
        self._save(self.state)

    def finish(self) -> None:
        """The last step: decide, act and write back."""
        role = self._role
        if role is not Role.REPORT:
            self._disk.rescue_outputs(self.state)
            self._prune()
            self._act(submitting=role is not Role.CANCEL)
            self._handle_the_job_cap(role)
        self.save()
        if role is not Role.REPORT:
            self._remove_ended_jobs()
        if self._change or self.state.unwritten_since is not None:
            self._write_back(self._change.plan if self._change else None)
        if role is not Role.REPORT:
            news = has_news(self.state, self._began_with)
            self.keeper.pace(self.state, self._clock(), news=news, by_keeper=role is Role.KEEPER)

    def _amend(self, before: State, accepted: Sequence[Run]) -> None:
        """Pending jobs whose request alone was edited keep their places, if the backend can."""
        edits: dict[tuple[Request, Request], list[Run]] = {}
        for run in (self.state.runs[each.key] for each in accepted if each.status is Status.QUEUED):
            old = before.runs[run.key]
            is_pending = run.status is Status.QUEUED and old.job and not old.job.outdated
            is_pending = is_pending and not (old.resources.pool or run.resources.pool)
            if is_pending and old.script == run.script:
                edits.setdefault((old.resources, run.resources), []).append(run)
        for (old_request, request), runs in edits.items():
            if self._backend.amend([run.job_id or "" for run in runs], old_request, request):
                amended = (replace(run, job=before.runs[run.key].job) for run in runs)
                self.state = self.state.with_runs(amended)

    def _remove_ended_jobs(self) -> None:
        """Only once the stored state has done with them, since they say how their runs ended."""
        needed, listed = {(job.token, job.task) for job in self.state.jobs}, self.snapshot.listed
        try:
            self._backend.remove([j.id for k, j in listed.items() if not (j.live or k in needed)])
        except BackendError as error:
            self.problems.append(error)

    def _prune(self) -> None:
        if any(run.contest for run in self.state.runs.values()):
            from orchestrator.policy.pruning import curves_needed, prune

            self.state = prune(self.state, self._disk.curves(curves_needed(self.state)))

    def _act(self, submitting: bool) -> None:
        secrets = self._disk.secrets(self._backend.senders())
        snapshot = replace(self.snapshot, secret_holds=self._hold_for(secrets))
        decision = respond(self._disk.pin(self.state), snapshot, self._clock())
        self._save(decision.state)
        if submitting:  # Before the rows, which might otherwise leave it no room under the cap.
            self.keeper.ensure(self.state, self._clock())
        for action in decision.actions:
            try:
                self._do(action)
            except BackendError as error:
                self.problems.append(error)
        submits = [each for each in decision.actions if isinstance(each, Submit)]
        sent = [run for submit in submits for run in submit.runs]
        while submitting and submits:
            submits = self._send(submits)
        self._staff(snapshot, submitting)
        self._secret_notes = secrets.notes(self.state, sent) if submitting else []

    def _staff(self, snapshot: Snapshot, submitting: bool) -> None:
        jobs = self._began_with.jobs + self.state.jobs
        if snapshot.error or not (snapshot.workers or any(job.pool for job in jobs)):
            return
        self.save()
        staffing = Staffing(self._backend)
        snapshot = replace(snapshot, keepers=self.keeper.snapshot.keepers)
        staffing.staff(self.state, snapshot, self._clock(), may_hire=submitting)
        self.state = self.state.with_runs(staffing.refused)
        self.problems += staffing.problems

    def _hold_for(self, secrets: Secrets) -> dict[str, AnyHold]:
        """Also takes back the jobs that a worker would have to start without their secrets."""
        held = secrets.holds(self.state, self.keeper.secrets)
        lost = {scripts for scripts, hold in held.items() if hold.needs_user}
        if lost:
            queued = (run for run in self.state.runs.values() if run.status is Status.QUEUED)
            unsent = (run for run in queued if run.resources.pool or not self._backend.shared)
            stuck = (run.dismiss(Status.WAITING) for run in unsent if run.script.file in lost)
            self.state = self.state.with_runs(stuck)
        return held

    def _handle_the_job_cap(self, role: Role) -> None:
        """See that a sweep which the site's cap has left without a job is not left for good."""
        keeper, crowded_out = self.keeper, is_crowded_out(self.state)
        if (
            role is Role.KEEPER
            and not self._backend.keeper_stays_on
            and (crowded_out or keeper.record.crowded_out)
        ):
            had_successor = keeper.is_queued
            keeper.succeed_itself()
            if had_successor:  # Its place may now take a row.
                self._act(submitting=True)
        elif crowded_out and keeper.record.crowded_out and not keeper.ask_other_sweeps():
            self.problems.append(Full("No job could be queued."))

    def _do(self, action: Action) -> None:
        match action:
            case Revoke(run_key, may_save):
                self._disk.permit(run_key, SAVE_AND_STOP if may_save else NOBODY)
            case Outdate(run_key, token):
                self._disk.outdate(run_key, token)
            case Cancel(job_ids):
                self._backend.cancel(job_ids)
            case Release(job_ids):
                self._backend.release(job_ids)
            case Exclude(job_ids, request, nodes):
                self._backend.exclude(job_ids, request, nodes)
            case Notify():
                self.notices.append(action)

    def _send(self, submits: list[Submit]) -> list[Submit]:
        """Store the intent, then submit. Returns what is worth a second try."""
        tickets, sent = zip(*map(self._intend, submits), strict=True)
        self._save(self.state.with_runs(run for runs in sent for run in runs))
        in_order = any(run.order is not None for runs in sent for run in runs)
        at_once = 1 if in_order else min(len(tickets), SUBMITS_AT_ONCE)
        replies = list(zip(submits, _submit_all(self._backend, tickets, at_once), strict=True))
        for (submit, reply), runs in zip(replies, sent, strict=True):
            self.state = self.state.with_runs(after_reply(submit, runs, reply))
            tried_again = isinstance(reply, Refused) and submit.excluded
            if not (isinstance(reply, dict | Full) or tried_again):
                self.problems.append(reply)
        return second_tries(replies)

    def _intend(self, submit: Submit) -> tuple[Ticket, list[Run]]:
        state, token = self.state, os.urandom(4).hex()
        runs = intended(submit, token, state.site, self._clock())
        for run in submit.runs:
            if run.jobs_sent:  # A run's first job needs no permit.
                self._disk.permit(run.key, token)
        tasks = {run.job.task: Task.of(run) for run in runs if run.job}
        settings = replace(state.settings, notify=None)  # It may hold a secret, and is not a job's.
        ticket = Ticket(
            token, state.id, state.logs, runs[0].resources, settings, tasks, submit.excluded
        )
        self._disk.save_ticket(ticket)
        return ticket, runs

    def _write_back(self, plan: Plan | None) -> None:
        """Nothing that is wrong with the sheet or the config does more than delay this."""
        try:
            note = self._disk.write_sheet(self.state, self._save, plan)
            self._save(replace(self.state, sheet_note=note, unwritten_since=None))
        except Exception as error:  # Also one that nobody foresaw, or the keeper would end.
            since = self.state.unwritten_since or self._clock()
            note = f"The sheet is behind: {redacted(explain(error))}"
            self._save(replace(self.state, sheet_note=note, unwritten_since=since))

    def _save(self, state: State) -> None:
        # The sheet is marked as behind in the same write as the news, so no crash can lose that.
        if state.unwritten_since is None and has_news(state, self._saved):
            state = replace(state, unwritten_since=self._clock())
        if state != self._saved:
            self._disk.save_state(state)
        self.state = self._saved = state


def _submit_all(backend: Scheduler, tickets: Sequence[Ticket], at_once: int) -> list[Reply]:
    """Each ticket's job ids, or why it has none. A backend in trouble is not asked again."""
    troubles: list[BackendError] = []

    def submit(ticket: Ticket) -> Reply:
        if troubles:
            return troubles[0] if isinstance(troubles[0], Full) else BackendError(str(troubles[0]))
        try:
            return backend.submit(ticket)
        except BackendError as error:
            if not isinstance(error, Refused):
                troubles.append(error)
            return error

    if at_once == 1:
        return list(map(submit, tickets))
    from concurrent.futures import ThreadPoolExecutor  # It imports `logging`, which is slow.

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(submit, tickets))
