"""One pass, under the lock."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.interface import Backend, BackendError, backend_of
from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.errors import InputError, explain
from orchestrator.model.site import Listing, Phase, Snapshot
from orchestrator.model.state import Run, State
from orchestrator.passes.keeper_job import Keeping, no_keeper
from orchestrator.passes.sending import Sender
from orchestrator.policy.admit import Submit
from orchestrator.policy.decision import (
    Action,
    Cancel,
    Exclude,
    Notify,
    Outcomes,
    Release,
    Revoke,
    assess,
    respond,
)
from orchestrator.results.write_back import write_results
from orchestrator.rows.plan import Plan
from orchestrator.store.attempts import NOBODY, AttemptFiles
from orchestrator.store.files import names_in
from orchestrator.store.lock import Lease, locked
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.store.state_file import load_state, save_state

NOTIFY_TIMEOUT = 60


@contextmanager
def open_pass(
    paths: Paths, prepare: Callable[[State | None], State] | None = None, *, by_keeper: bool = False
) -> Iterator[Pass]:
    """`prepare` makes the state to work on from the stored one, or refuses it."""
    with locked(paths.lock) as lease:
        names_in(paths.home)  # Or an NFS client may go on finding the state that was replaced.
        stored = load_state(paths)
        state = prepare(stored) if prepare else stored
        if state is None:
            raise InputError(f"{paths.name} has not been submitted.")
        current = Pass(paths, lease, stored, state, by_keeper)
        yield current
    for notice in current.notices:  # Without the lock, since the command may itself call sweep.
        _notify(paths, current.state, notice)


class Pass:
    """Once made, `state` says where each run stands. A command may change it before `act`."""

    def __init__(
        self, paths: Paths, lease: Lease, stored: State | None, state: State, by_keeper: bool
    ) -> None:
        self._paths, self._lease, self._by_keeper = paths, lease, by_keeper
        self._saved = stored
        self._before = _landmarks(state)
        self.problems: list[BackendError] = []
        self.notices: list[Notify] = []
        self._backend = backend_of(paths, state)
        self.snapshot = take_snapshot(self._backend, state)
        if self.snapshot.elsewhere and state.active:
            raise InputError(f"{paths.name} cannot be changed from here: {self.snapshot.error}.")
        self.keeping = Keeping(paths, self._backend, self.snapshot)
        if by_keeper:  # The successor comes first, so that no crash below ends the chain.
            self.keeping.ensure(state)
        outcomes = read_outcomes(paths, state, self.snapshot)
        self.state = assess(state, self.snapshot, outcomes, time.time())

    @property
    def changed(self) -> bool:
        return _landmarks(self.state) != self._before

    @property
    def errors(self) -> list[str]:
        """What the backend failed to do."""
        return list(dict.fromkeys(map(str, filter(None, [self.snapshot.error, *self.problems]))))

    @property
    def warnings(self) -> list[str]:
        problem = self.keeping.keeper.problem
        return list(filter(None, [self.state.sheet_note, problem and no_keeper(problem)]))

    def seen(self) -> Look:
        """The state after the pass, with a snapshot that knows of the keeper that it queued."""
        keeper = self.keeping.keeper.job_id
        queued = (
            {keeper: Listing(keeper, Phase.PENDING)} if keeper and self.keeping.in_place else {}
        )
        return Look(self.state, replace(self.snapshot, keepers=queued | self.snapshot.keepers))

    def keep(self) -> None:
        """Store the state, and see that a keeper will carry it on."""
        self.save()
        self.keeping.ensure(self.state)

    def act(self, *, starting: bool = True) -> None:
        """Without `starting` no job is submitted, not even a keeper."""
        decision = respond(self.state, self.snapshot, time.time())
        self.state = decision.state
        self.save()
        if starting:  # Before the rows, which might otherwise leave it no room under the cap.
            self.keeping.ensure(self.state)
        for action in decision.actions:
            try:
                self._do(action)
            except BackendError as error:
                self.problems.append(error)
        if starting and (submits := [a for a in decision.actions if isinstance(a, Submit)]):
            sender = Sender(self._paths, self._backend, self.state, self.save)
            sender.send(submits)
            self.problems += sender.problems
            self.save(sender.state)

    def write_back(self, plan: Plan | None = None, *, always: bool = True) -> None:
        """Nothing that is wrong with the sheet or the config does more than delay this."""
        self.save()
        if not always and self.state.unwritten_since is None:
            return
        try:
            note = write_results(self._paths, self.state, self.save, plan)
            self.save(replace(self.state, sheet_note=note, unwritten_since=None))
        except Exception as error:  # Also one that nobody foresaw, or the keeper would end.
            since = self.state.unwritten_since or time.time()
            note = f"The sheet is behind: {explain(error)}"
            self.save(replace(self.state, sheet_note=note, unwritten_since=since))

    def finish(self) -> None:
        self.keeping.pace(self.state, changed=self.changed, by_keeper=self._by_keeper)

    def save(self, state: State | None = None) -> None:
        state = state or self.state
        # Marked in the same write as the news, so that a crash cannot leave the sheet behind.
        if state.unwritten_since is None and _has_news(state, self._saved):
            state = replace(state, unwritten_since=time.time())
        if state != self._saved:
            self._lease.confirm()
            save_state(self._paths, state)
        self.state = self._saved = state

    def _do(self, action: Action) -> None:
        match action:
            case Revoke(run_key):
                files = AttemptFiles(self._paths, run_key)
                if files.permit_holder() != NOBODY:
                    files.permit(NOBODY)
            case Cancel(job_ids):
                self._backend.cancel(job_ids)
            case Release(job_ids):
                self._backend.release(job_ids)
            case Exclude(array, nodes):
                self._backend.exclude(array, nodes)
            case Notify():
                self.notices.append(action)


def _landmarks(state: State) -> list[object]:
    """What counts as news. A step or a heartbeat does not."""
    return [(run.status, run.jobs_sent, len(run.attempts)) for run in state.runs.values()]


def _has_news(state: State, saved: State | None) -> bool:
    if saved is None:
        return True
    return state.runs is not saved.runs and _landmarks(state) != _landmarks(saved)


def _notify(paths: Paths, state: State, notice: Notify) -> None:
    assert state.settings.notify
    message = f"{paths.name}: {notice.message}"
    variables = {"SWEEP_NAME": paths.name, "SWEEP_EVENT": notice.event, "SWEEP_MESSAGE": message}
    try:
        subprocess.run(
            ["bash", "-c", state.settings.notify],
            input=f"{message}\n".encode(),
            stdout=sys.__stderr__,
            env=os.environ | variables,
            cwd=paths.located(state.workdir),
            timeout=NOTIFY_TIMEOUT,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        print(f"sweep: the notify command failed: {error}", file=sys.stderr)


class Look(Struct, frozen=True):
    """The state as a pass would now find it."""

    state: State
    snapshot: Snapshot


def look(paths: Paths, state: State) -> Look:
    snapshot = take_snapshot(backend_of(paths, state), state) if state.active else Snapshot()
    return Look(
        assess(state, snapshot, read_outcomes(paths, state, snapshot), time.time()), snapshot
    )


def take_snapshot(backend: Backend, state: State) -> Snapshot:
    return backend.snapshot([run.job for run in state.runs.values() if run.job])


def read_outcomes(paths: Paths, state: State, snapshot: Snapshot) -> Outcomes:
    """Read after the snapshot, so that a job seen to have ended has already written its outcome."""
    started = set(names_in(paths.attempts))
    outcomes = {}
    for key, run in state.runs.items():
        if run.job and key in started:
            found = AttemptFiles(paths, key).read(_first_unsettled(run))
            listing = snapshot.listed.get((run.job.token, run.job.task))
            if found and not found[-1].ended and not (listing and listing.live):
                found[-1] = _with_last_words(paths, state, run, found[-1])
            outcomes[key] = found
    return outcomes


def _first_unsettled(run: Run) -> int:
    """The first attempt whose file may still say more than the state does."""
    attempts: Sequence[Attempt] = run.attempts
    assert run.job
    for attempt in attempts[-2:]:
        current = attempt is attempts[-1] and attempt.token == run.job.token
        if current or attempt.inferred or not attempt.ended:
            return attempt.number
    return attempts[-1].number + 1 if attempts else 1


def _with_last_words(paths: Paths, state: State, run: Run, attempt: Attempt) -> Attempt:
    """A job that overruns its memory is killed with its runner. Only its log says so."""
    from orchestrator.trainer_logs.reader import LogReader
    from orchestrator.trainer_logs.tail import last_lines

    try:
        lines, _ = last_lines(attempt_log(paths.located(state.logs), run.key, attempt.number), 50)
    except OSError:
        return attempt
    reader = LogReader()
    reader.feed("\n".join(lines).encode())
    reader.close()
    if reader.fault and reader.fault.reason is Reason.OUT_OF_MEMORY:
        return replace(attempt, fault=replace(reader.fault, offset=None))
    return attempt
