"""Packing: runs that are smaller than a node share the jobs of their pool's workers.

Such a run's job is a slot, which exists only in the sweep's files. To the rest of the policy it is
a job like any other: pending until a worker takes it, and then as alive as that worker. Workers
belong to no run, so one too many costs a moment of a node, and never doubles a row.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import (
    EXIT_CANNOT_START,
    EXIT_OUTCOME_UNWRITTEN,
    REQUEUED,
    Fault,
    Reason,
)
from orchestrator.model.script import Request
from orchestrator.model.site import Listing, Obstacle, Partition, Phase, Site, Snapshot, WorkerJob
from orchestrator.model.state import Run, State, Status
from orchestrator.policy.nodes import excluded_for
from orchestrator.policy.spend import seconds_left

# A node stays full until its last wave of runs, so the more waves, the less of it stands idle.
MOST_WAVES = 8
# More nodes are taken if the waves would last longer than this. Runs of one length leave no gaps.
PATIENCE, PATIENCE_IF_ALIKE = 24 * 3600, 4 * 3600
FIRST_WAVE = 60  # Seconds after a worker's start in which it takes any run.
MOST_FALSE_STARTS = 3  # Once the backend lists so many of a pool's workers, the user is told.

_SLOT = "slot-"
_RUNNERS_OWN_CODES = (0, 1, EXIT_CANNOT_START, EXIT_OUTCOME_UNWRITTEN)
_KILLED = Fault(Reason.UNFINISHED, "its runner was killed")
_WORKER_ENDED = Fault(Reason.UNFINISHED, "the job that it shared with other rows ended")


class Slot(Struct, frozen=True, array_like=True):
    """A job that waits for a worker."""

    id: str
    token: str
    task: int
    pool: str
    needs_its_whole_time: bool = False  # It has run out of time before.


class Queue(Struct, frozen=True):
    """What a pass tells the workers."""

    waiting: list[Slot] = []  # In their turn.
    dismissed: list[str] = []  # Slots that were taken, and must end.
    avoided: list[str] = []  # Nodes on which no more runs are to start.
    uid: int | None = None  # The sweep's owner. A former owner's workers start nothing.


class Taken(Struct, frozen=True):
    """What the files say of a slot that is no longer pending."""

    worker: str | None  # None if it was cancelled first.
    restarts: int = 0  # Of that worker's job, when it took the slot.
    exit_code: int | None = None  # Of its runner.
    is_heard_from: bool = False  # The worker has lately written that it is alive.


class Hire(Struct, frozen=True):
    """Submit workers for these runs."""

    pool: str
    count: int
    runs: tuple[Run, ...]
    waves: int
    excluded: tuple[str, ...] = ()


def slot_id(token: str, task: int) -> str:
    return f"{_SLOT}{token}_{task}"


def is_a_slot(job_id: str) -> bool:
    return job_id.startswith(_SLOT)


def listing_of(
    slot: str, pool: str, taken: Taken | None, workers: Mapping[str, WorkerJob]
) -> Listing:
    if taken is None:
        return _pending(slot, [each for each in workers.values() if each.pool == pool])
    if taken.worker is None:
        return Listing(slot, Phase.ENDED, fault=Fault(Reason.CANCELLED))
    worker, fault = workers.get(taken.worker), None
    if taken.exit_code in _RUNNERS_OWN_CODES:
        phase = Phase.ENDED
    elif worker is None:  # The backend has forgotten it, or has wrongly listed nothing.
        is_alive = taken.is_heard_from and taken.exit_code is None
        phase, fault = (Phase.RUNNING, None) if is_alive else (Phase.ENDED, _WORKER_ENDED)
    elif worker.listing.phase in (Phase.ENDING, Phase.UNFAMILIAR):
        phase = worker.listing.phase
    elif worker.listing.phase is Phase.ENDED:
        phase, fault = Phase.ENDED, worker.listing.fault or _WORKER_ENDED
    elif worker.restarts != taken.restarts or worker.listing.phase is Phase.PENDING:
        phase, fault = Phase.ENDED, REQUEUED
    else:
        phase, fault = (Phase.RUNNING, None) if taken.exit_code is None else (Phase.ENDED, _KILLED)
    is_unattributed = bool(worker and fault and worker.listing.unattributed)
    detail = worker.listing.detail if worker else ""
    return Listing(
        slot,
        phase,
        detail,
        fault,
        None,
        is_unattributed,
        exit_code=taken.exit_code,
        host=taken.worker,
    )


def _pending(slot: str, workers: Sequence[WorkerJob]) -> Listing:
    if any(each.listing.phase is Phase.RUNNING and each.is_taking for each in workers):
        return Listing(slot, Phase.PENDING, "a free place on a shared node")
    if failed := _false_starts(workers):
        why = f"the jobs that it would share end as they start: {failed[-1].listing.detail}"
        return Listing(slot, Phase.PENDING, why, obstacle=Obstacle.IMPOSSIBLE)
    pending = (each.listing for each in workers if each.listing.phase is Phase.PENDING)
    if first := next(pending, None):
        obstacle = first.obstacle if first.obstacle is Obstacle.IMPOSSIBLE else None
        return Listing(slot, Phase.PENDING, first.detail, obstacle=obstacle, code=first.code)
    return Listing(slot, Phase.PENDING)


def _false_starts(workers: Collection[WorkerJob]) -> list[WorkerJob]:
    failed = [each for each in workers if each.failed_to_start]
    return failed if len(failed) >= MOST_FALSE_STARTS else []


def queue_of(state: State, bad_nodes: Sequence[str]) -> Queue:
    """Runs that have started come first, as they do for any job."""
    packed = [run for run in state.runs.values() if run.job and run.job.pool]
    waiting, dismissed = [], []
    for run in sorted(packed, key=lambda run: (not run.attempts, run.turn)):
        assert run.job
        slot = slot_id(run.job.token, run.job.task)
        if run.job.dismissed and run.job.saves_until is None:
            dismissed.append(slot)
        elif run.status is Status.QUEUED and not run.job.dismissed:
            timed_out = any(a.fault and a.fault.reason is Reason.TIMEOUT for a in run.attempts)
            waiting.append(Slot(slot, run.job.token, run.job.task, run.job.pool, timed_out))
    requests = {run.resources for run in packed} if bad_nodes else ()
    avoided = {node for each in requests for node in excluded_for(each, bad_nodes, state.site)}
    return Queue(waiting, dismissed, sorted(avoided), state.uid)


def staffing(
    state: State, snapshot: Snapshot, room: float, bad_nodes: Sequence[str]
) -> tuple[list[Hire], list[str]]:
    """The workers to submit within the `room` under the caps, and the pending ones to cancel."""
    pools: dict[str, list[Run]] = {each.pool: [] for each in snapshot.workers.values()}
    for run in state.runs.values():
        if run.resources.pool:
            pools.setdefault(run.resources.pool, []).append(run)
    hires, surplus = [], []
    for pool, runs in pools.items():
        workers = [each for each in snapshot.workers.values() if each.pool == pool]
        live = [run for run in runs if run.job and run.job.pool and not run.job.dismissed]
        queued = [run for run in live if run.status is Status.QUEUED]
        pending = [each.listing.id for each in workers if each.listing.phase is Phase.PENDING]
        taking = {w.listing.id for w in workers if w.listing.phase is Phase.RUNNING and w.is_taking}
        served = [*queued, *(r for r in live if r.status is Status.RUNNING and r.job_id in taking)]
        wanted, waves = nodes_for(served, runs, state) if queued else (0, 0)
        lacking = min(wanted - len(taking), math.ceil(_nodes_filled(queued, state.site) - 1e-9))
        surplus += pending[max(0, lacking) :]
        # After false starts, one worker at a time finds out whether their cause has passed.
        most = min(lacking, 1) if _false_starts(workers) else lacking
        count = int(min(most - len(pending), room))
        sendable = [run for run in queued if run.script.file not in (snapshot.secret_holds or ())]
        if count > 0 and sendable:
            excluded = excluded_for(sendable[0].resources, bad_nodes, state.site)
            hires.append(Hire(pool, count, tuple(sendable), waves, excluded))
            room -= count
    return hires, surplus


def refused(run: Run, error: Exception) -> Run:
    """No worker can be had for it. Like any run that was refused, the next `submit` tries again."""
    return replace(run.dismiss(Status.FAILED, Fault(Reason.ERROR, str(error))), job_id=None)


def nodes_for(runs: Sequence[Run], alike: Sequence[Run], state: State) -> tuple[int, int]:
    """How many nodes the runs should have, and in how many waves they then run.

    It begins with few nodes, and takes more once the `alike` runs show that they are long.
    """
    filled, waves = _nodes_filled(runs, state.site), float(MOST_WAVES)
    if lengths := list(_lengths(alike)):
        are_alike = len(lengths) > 1 and max(lengths) < 1.2 * min(lengths)
        mean = sum(lengths) / len(lengths)
        waves = (PATIENCE_IF_ALIKE if are_alike else PATIENCE) / max(1, mean)
    most = math.ceil(filled - 1e-9)
    nodes = state.settings.pack_nodes or (
        most if waves <= 1 else round(filled / min(waves, MOST_WAVES))
    )
    nodes = max(1, min(nodes, most))
    return nodes, math.ceil(most / nodes)


def _lengths(runs: Sequence[Run]) -> Iterator[float]:
    """The seconds that trainings took, or will take by their pace, or have taken so far."""
    for run in runs:
        if run.attempts and not run.stage and run.status in (Status.DONE, Status.RUNNING):
            spent = sum(each.updated - each.started for each in run.attempts)
            yield spent + (0 if run.status is Status.DONE else seconds_left(run) or 0)


def _nodes_filled(runs: Collection[Run], site: Site) -> float:
    return sum(share_of(run.resources, node_for(run.resources, site)) for run in runs)


def node_for(request: Request, site: Site) -> Partition:
    """If the site hides its nodes, one is taken to hold just this request."""
    unknown = Partition((), request.cpus or 1, request.gpus, 0)
    return max(site.partitions_for(request.queue), key=lambda each: each.gpus, default=unknown)


def share_of(request: Request, node: Partition) -> float:
    """Of a node, by what the request needs most of."""
    shares = [
        request.gpus_used / (node.gpus or 1),
        (request.cpus or (not request.gpus)) / node.cpus,
    ]
    if node.mem_mb > 1:
        shares.append((request.mem_mb or 0) / node.mem_mb)
    return min(1, max(shares))


def has_time_for(
    slot: Slot, limit: float | None, longest: float | None, *, age: float, left: float | None
) -> bool:
    """Whether a worker of this `age` may start a run. `longest` is of the like runs that it ran."""
    if left is None or age < FIRST_WAVE or (limit is not None and limit <= left):
        return True
    if longest is not None and not slot.needs_its_whole_time:
        return 1.5 * longest < left
    return limit is None and left > age
