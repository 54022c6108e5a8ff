"""Which waiting runs go to the backend now, why the others wait, and what a reply means."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model import holds
from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.errors import BackendError, Full, Refused, Unanswered
from orchestrator.model.site import Phase, Site, Snapshot
from orchestrator.model.state import ENDED, Job, Run, State, Status
from orchestrator.policy import dependencies, pauses
from orchestrator.policy.nodes import excluded_for
from orchestrator.policy.spend import billed, hours_left, typical_hours

KEEPER_SLOTS = 2  # The keeper and its successor.
# Each batch is a submission. With more than this many, `order` holds only among equal requests.
MOST_ORDERED_BATCHES = 200

Reply = dict[int, str] | BackendError
"""The id of each task's job, or why there is none."""


class Submit(Struct, frozen=True):
    """Send runs of equal requests as one batch."""

    runs: tuple[Run, ...]
    excluded: tuple[str, ...] = ()


def admit(state: State, snapshot: Snapshot, bad_nodes: list[str]) -> tuple[list[Run], list[Submit]]:
    """The waiting runs with their holds, and the batches to submit."""
    waiting = list(_hold_back(state, snapshot))
    if any(run.awaits for run in waiting):
        waiting = dependencies.with_inherited_blocks(waiting, state.runs)
    ready = [run for run in waiting if run.hold is None]
    return waiting, [
        Submit(tuple(runs), excluded_for(runs[0].resources, bad_nodes, state.site))
        for runs in _batches(ready, state.site.largest_batch)
    ]


def _batches(runs: list[Run], most: int) -> list[list[Run]]:
    """A backend starts batches in the order of their submission, and their tasks by number."""

    def kind(run: Run) -> tuple[object, ...]:
        # A batch has one environment: that of the command which froze its scripts.
        return (
            run.resources,
            run.script.file,
            run.stage,
            run.idx // most if run.order is None else None,
        )

    in_turn = [list(alike) for _, alike in groupby(runs, kind)]
    if len(in_turn) > MOST_ORDERED_BATCHES or all(run.order is None for run in runs):
        batches: dict[object, list[Run]] = {}
        for alike in in_turn:
            batches.setdefault(kind(alike[0]), []).extend(alike)
        in_turn = list(batches.values())
    return [
        alike[start : start + most] for alike in in_turn for start in range(0, len(alike), most)
    ]


def out_of_turn(state: State) -> list[Run]:
    """The unstarted jobs that must be queued again, since a run that should go first is behind."""
    ready = (run for run in state.trainings if not (run.attempts or run.awaits or run.pause))
    unstarted = [run for run in ready if run.status in (Status.WAITING, Status.QUEUED)]
    place: tuple[float, int] = (0, 0)
    misplaced = []
    for run in sorted(unstarted, key=lambda run: run.turn):
        if not (run.status is Status.QUEUED and run.job):
            place = (math.inf, 0)
        elif (run.job.created, run.job.task) < place:
            misplaced.append(run.dismiss(Status.WAITING))
            place = (math.inf, 0)
        else:
            place = run.job.created, run.job.task
    return misplaced


def _hold_back(state: State, snapshot: Snapshot) -> Iterator[Run]:
    runs = list(state.runs.values())
    waiting = [run for run in runs if run.status is Status.WAITING and run.job is None]
    if not waiting:
        return
    busy = {(run.idx, run.stage) for run in runs if run.job}
    leaving = (run for run in runs if run.job and run.status is Status.WAITING and not run.fault)
    first_back = min(
        (r.turn for r in leaving if r.order is not None and not r.attempts), default=None
    )
    room, budget = room_for_jobs(state, snapshot), _Budget(state, snapshot)
    # A pool's first worker takes one place under the cap, and its runs take none.
    staffed = {each.pool for each in snapshot.workers.values() if each.listing.live}
    # Runs that have started come first: finishing one is worth more than starting one.
    for run in sorted(waiting, key=lambda run: (not run.attempts, run.turn)):
        hold: holds.AnyHold | None = None
        if waits := pauses.hold_for(run, state) or dependencies.hold_for(run, state.runs):
            hold = waits
        elif (run.idx, run.stage) in busy:
            hold = holds.EarlierJob()
        elif first_back and run.turn > first_back and not run.attempts:
            hold = holds.OutOfTurn()
        elif snapshot.error:
            hold = holds.BackendSays(snapshot.error)
        elif room <= 0 and run.resources.pool not in staffed:
            hold = holds.Cap()
        elif hold := _for_secrets(run, snapshot):
            if not hold.needs_user:  # Its place is kept for it, or later rows would go first.
                room -= 1
        elif not budget.take(run):
            hold = holds.Budget()
        elif (pool := run.resources.pool) not in staffed:
            room -= 1
            if pool:
                staffed.add(pool)
        busy.add((run.idx, run.stage))
        yield run.becomes(Status.WAITING, hold)


def _for_secrets(run: Run, snapshot: Snapshot) -> holds.AnyHold | None:
    """A process that only looks goes by what the last pass found."""
    if snapshot.secret_holds is not None:
        return snapshot.secret_holds.get(run.script.file)
    return run.hold if isinstance(run.hold, holds.KeeperSends | holds.SecretsMissing) else None


def room_for_jobs(state: State, snapshot: Snapshot) -> float:
    ours = [run for run in state.runs.values() if _counts(run, snapshot)]
    # A job that makes a pass as it ends fills its own place, with the one kept for a successor.
    workers = [each for each in snapshot.workers.values() if each.listing.live]
    hosts = {run.job_id for run in state.runs.values() if run.status is Status.RUNNING}
    is_leaving = any(not _has_work_left(run) for run in ours) or any(
        each.listing.phase is Phase.RUNNING and not (each.is_taking or each.listing.id in hosts)
        for each in workers
    )
    jobs = len(ours) + len(workers)
    staying = jobs - is_leaving
    reserved = KEEPER_SLOTS if state.settings.keeper else 0
    room = math.inf
    if state.settings.max_queued is not None:
        room = max(1, state.settings.max_queued - reserved) - staying
    cap = state.site.max_jobs if snapshot.max_jobs is None else snapshot.max_jobs
    if cap is not None:
        # A sweep's share is at least one job, or two sweeps could block each other.
        share = max(1, cap - reserved - snapshot.other_jobs)
        free = cap - snapshot.other_jobs - jobs - bool(snapshot.keepers)
        room = min(room, share - staying, free)
    return room


def _has_work_left(run: Run) -> bool:
    """False for a job that only has its last pass to make."""
    assert run.job
    return run.job.dismissed or run.status not in (Status.DONE, Status.FAILED)


def is_crowded_out(state: State) -> bool:
    """Whether rows wait for the cap, with no job of the sweep left to make a pass when it ends."""
    runs = state.runs.values()
    waits = any(isinstance(run.hold, holds.Cap) for run in runs)
    return waits and not any(run.job and run.status not in ENDED for run in runs)


def _counts(run: Run, snapshot: Snapshot) -> bool:
    """Whether the run may be holding a place in the queue."""
    if run.job is None or run.job.pool:
        return False
    listing = snapshot.listed.get((run.job.token, run.job.task))
    return listing.live if listing else run.status is not Status.CANCELLED


class _Budget:
    """The GPU-hours that are left after what was billed, and what the submitted runs still need."""

    def __init__(self, state: State, snapshot: Snapshot) -> None:
        self._left = state.settings.budget_gpu_hours
        if self._left is None:
            return
        runs = state.runs.values()
        self._typical = typical_hours(runs)
        self._left -= billed(runs, snapshot.shared_gpu_hours)
        for run in runs:
            if run.status in (Status.QUEUED, Status.RUNNING, Status.UNKNOWN):
                self._left -= self._cost(run)

    def take(self, run: Run) -> bool:
        if self._left is None or not run.resources.gpus:
            return True
        cost = self._cost(run)
        if self._left <= 0 or cost > self._left + 1e-9:
            return False
        self._left -= cost
        return True

    def _cost(self, run: Run) -> float:
        """A run of unknown cost takes all that is left, so such runs go one at a time."""
        hours = hours_left(run, self._typical)
        if hours is None:
            return max(0, self._left or 0)
        return hours and hours * run.resources.gpus_billed / run.resources.gpus_used


def intended(submit: Submit, token: str, site: Site, now: float) -> list[Run]:
    """The runs as they are stored before the backend hears of them, so that none is sent twice."""

    def task(place: int, run: Run) -> int:
        return run.idx % site.largest_batch if run.order is None else place

    return [
        replace(
            run.becomes(Status.UNKNOWN, holds.Unconfirmed()),
            job=Job(
                token, task(place, run), now, excluded=submit.excluded, pool=run.resources.pool
            ),
            jobs_sent=run.jobs_sent + 1,
        )
        for place, run in enumerate(submit.runs)
    ]


def after_reply(submit: Submit, sent: list[Run], reply: Reply) -> list[Run]:
    """The runs once the backend has given their jobs' ids, or an error."""
    match reply:
        case dict():
            return [_queued(run, reply) for run in sent]
        case Unanswered():  # The job may exist, so the intent stands until a pass has looked.
            return sent
        case Refused() if submit.excluded:
            return list(submit.runs)
        case Refused():
            fault = Fault(Reason.ERROR, str(reply))
            return [run.dismiss(Status.FAILED, fault) for run in submit.runs]
        case _:
            hold = holds.Cap() if isinstance(reply, Full) else holds.BackendSays(str(reply))
            return [run.becomes(Status.WAITING, hold) for run in submit.runs]


def second_tries(replies: Sequence[tuple[Submit, Reply]]) -> list[Submit]:
    """What is worth sending again at once."""
    # The excluded nodes may be the only ones that meet the job's constraints.
    again = [replace(s, excluded=()) for s, r in replies if isinstance(r, Refused) and s.excluded]
    # The cap could not be read. A batch is refused whole, so half of one may fit.
    full = next((submit for submit, reply in replies if isinstance(reply, Full)), None)
    if full and len(full.runs) > 1:
        again.append(replace(full, runs=full.runs[: len(full.runs) // 2]))
    return again


def _queued(run: Run, ids: dict[int, str]) -> Run:
    assert run.job
    job = replace(run.job, id=ids[run.job.task])
    return replace(run.becomes(Status.QUEUED), job=job, job_id=job.id)
