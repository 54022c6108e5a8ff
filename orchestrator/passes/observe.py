"""The reading half of a pass, which `status` and previews do without the lock."""

import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.choice import scheduler_of
from orchestrator.model.attempt import EXIT_CANNOT_START, Attempt, Reason, carried_on
from orchestrator.model.script import BranchPoint
from orchestrator.model.site import Phase, Snapshot
from orchestrator.model.state import Run, State, Status
from orchestrator.policy.decision import Outcomes, assess
from orchestrator.policy.settle import NO_RUNNER
from orchestrator.store.allocations import allocated_gpu_hours
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths, attempt_log, job_log

LAST_LINES = 2000  # Of a log whose runner was killed. Hundreds of ranks may each have complained.


class Observation(Struct, frozen=True):
    """The state as a pass would now find it, and what the backend said."""

    state: State
    snapshot: Snapshot


def observe(paths: Paths, state: State) -> Observation:
    snapshot = scheduler_of(paths, state).snapshot(state.own_jobs) if state.active else Snapshot()
    snapshot = explained_by_files(paths, state, snapshot)
    outcomes = read_outcomes(paths, state, snapshot)
    state = assess(state, snapshot, outcomes, time.time())
    return Observation(with_checkpoints(paths, state, pin=False), snapshot)


def with_checkpoints(paths: Paths, state: State, *, pin: bool) -> State:
    """The state, with what there is of each checkpoint that a branch waits for."""
    found = []
    by_pin: dict[str, BranchPoint] = {}  # Many branches may wait for one checkpoint.
    for run in state.runs.values():
        point = run.branch
        if not (point and run.status is Status.WAITING and point.pinned is None):
            continue
        if not ((parent := state.runs.get(run.awaits[0])) and parent.attempts):
            continue
        done = parent.status is Status.DONE
        trained = (each for each in reversed(parent.attempts) if each.progress.step is not None)
        last = next(trained, parent.attempts[-1])
        step = last.progress.step
        if seen := by_pin.get(point.pin):
            point = replace(seen, into=point.into)
        elif point.pin:
            from orchestrator.frameworks.checkpoints import LAYOUTS
            from orchestrator.store.checkpoints import Checkpoints

            saved = Checkpoints(
                paths, point, step, done, LAYOUTS, alive_at=last.updated, stopped=last.ended
            )
            with suppress(OSError):  # As on a full disk. The next pass tries again.
                point = replace(saved.look(pin=pin), flaw=saved.flaw)
            by_pin[point.pin] = point
        elif done:
            point = replace(point, pinned=step or 0)
        found.append(replace(run, branch=point))
    return state.with_runs(found) if found else state


def read_outcomes(paths: Paths, state: State, snapshot: Snapshot | None) -> Outcomes:
    """Read after the snapshot, so that a job seen to have ended has already written its outcome.

    Without a snapshot no job is known to have ended, so no log is read.
    """
    started = set(names_in(paths.attempts))
    outcomes = {}
    for key, run in state.runs.items():
        if run.job and key in started:
            files, start = AttemptFiles(paths, key), _first_unsettled(run)
            listing = snapshot.listed.get((run.job.token, run.job.task)) if snapshot else None
            # A running job is never replaced, so news of it may be late. For any other job the
            # folder is listed, which refreshes the NFS cache.
            running = listing is not None and listing.phase is Phase.RUNNING
            found = files.read_cheaply(start) if running else files.read(start)
            if snapshot and found and not found[-1].ended and not (listing and listing.live):
                found[-1] = _with_end_of_log(paths, state, run, found[-1])
            outcomes[key] = found
        elif key in started and run.lacks_outcome:
            outcomes[key] = AttemptFiles(paths, key).read(len(run.attempts))
    return outcomes


def _first_unsettled(run: Run) -> int:
    """The first attempt whose file may still say more than the state does."""
    attempts = run.attempts
    assert run.job
    for attempt in attempts[-2:]:
        current = attempt is attempts[-1] and attempt.token == run.job.token
        if current or attempt.inferred or not attempt.ended:
            return attempt.number
    return attempts[-1].number + 1 if attempts else 1


def _with_end_of_log(paths: Paths, state: State, run: Run, attempt: Attempt) -> Attempt:
    """A runner that was killed, as for the job's memory, left its last steps only in the log."""
    from orchestrator.frameworks.logs import LogReader
    from orchestrator.trainer_logs.tail import last_lines

    log = attempt_log(paths.located(state.logs), run.key, attempt.number)
    try:
        lines, _ = last_lines(log, LAST_LINES)
    except OSError:
        return attempt
    reader = LogReader(state.settings.patterns)
    reader.feed("\n".join(lines).encode())
    reader.close()
    known, logged = attempt.progress, reader.progress
    if not run.stage and (logged.step or 0) > (known.step or 0):
        # The end of a log does not show where the attempt began.
        progress = replace(
            carried_on(known, logged),
            first_step=known.first_step,
            first_gaps=known.first_gaps,
            best_loss=known.best_loss,
        )
        attempt = replace(attempt, progress=progress, script_started=True)
    if reader.fault and reader.fault.reason is Reason.OUT_OF_MEMORY:
        return replace(attempt, fault=replace(reader.fault.redacted(), offset=None))
    return attempt


def explained_by_files(paths: Paths, state: State, snapshot: Snapshot) -> Snapshot:
    """The snapshot, with former owners' jobs, why a job had no runner, and what workers cost."""
    if state.former_owners:
        from orchestrator.backends.former_owners import with_their_jobs

        snapshot = with_their_jobs(paths, state, snapshot)
    causes = {}
    for job in state.jobs:
        listing = snapshot.listed.get((job.token, job.task))
        if listing and listing.exit_code and not (listing.live or listing.fault or job.dismissed):
            from orchestrator.trainer_logs.tail import last_lines

            with suppress(OSError):
                log = job_log(paths.located(state.logs), listing.id)
                last_words = last_lines(log, 1)[0]
                if last_words or listing.exit_code != EXIT_CANNOT_START:
                    fault = replace(NO_RUNNER, message=": ".join([NO_RUNNER.message, *last_words]))
                    causes[job.token, job.task] = replace(listing, fault=fault.redacted())
    if state.settings.budget_gpu_hours is not None:
        snapshot = replace(snapshot, shared_gpu_hours=allocated_gpu_hours(paths))
    return replace(snapshot, listed=snapshot.listed | causes) if causes else snapshot
