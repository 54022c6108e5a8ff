"""What a pass finds of packed runs: their workers in Slurm's queue, and their slots in files."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from orchestrator.backends.slurm.commands import slurm, table
from orchestrator.backends.slurm.slots import Slots
from orchestrator.backends.slurm.states import listing
from orchestrator.model.attempt import Cause, Reason
from orchestrator.model.errors import BackendError
from orchestrator.model.site import Phase, Snapshot, WorkerJob
from orchestrator.model.state import Job, State
from orchestrator.policy.packs import listing_of, slot_id
from orchestrator.store.allocations import load_allocation
from orchestrator.store.paths import Paths, job_log
from orchestrator.trainer_logs.tail import last_lines


def with_slots(paths: Paths, state: State, snapshot: Snapshot, jobs: Collection[Job]) -> Snapshot:
    packed = {slot_id(job.token, job.task): job for job in jobs if job.pool}
    taken = Slots(paths).taken(packed)
    hosts = {each.worker for each in taken.values()}
    workers = {
        job_id: _attributed(state, each) if job_id in hosts else each
        for job_id, listed in snapshot.workers.items()
        for each in [_by_its_record(paths, state, listed)]
    }
    listed = {
        (job.token, job.task): listing_of(slot, job.pool, taken.get(slot), workers)
        for slot, job in packed.items()
    }
    return replace(snapshot, listed=snapshot.listed | listed, workers=workers)


def _by_its_record(paths: Paths, state: State, worker: WorkerJob) -> WorkerJob:
    job = worker.listing
    is_unlaunched = job.fault is not None and job.fault.cause is Cause.NO_RUNNER
    if job.phase is not Phase.RUNNING and not (job.exit_code or is_unlaunched):
        return worker
    record = load_allocation(paths, f"{job.id}.{worker.restarts}")
    if job.phase is Phase.RUNNING:  # One that has no record yet is just starting.
        return replace(worker, is_taking=record is None or record.is_taking)
    if record or (job.fault and not is_unlaunched):
        return worker
    cause = job.fault.message if job.fault else _last_words(paths, state, job.id) or job.detail
    return replace(worker, listing=replace(job, detail=cause), failed_to_start=True)


def _last_words(paths: Paths, state: State, job_id: str) -> str:
    with suppress(OSError):
        return "".join(last_lines(job_log(paths.located(state.logs), job_id), 1)[0])
    return ""


def _attributed(state: State, worker: WorkerJob) -> WorkerJob:
    """Only accounting says who cancelled a job."""
    job = worker.listing
    if not (job.fault and job.fault.reason is Reason.CANCELLED and state.site.accounting):
        return worker
    with suppress(BackendError):
        for _, words in table(slurm("sacct", "-XnP", "-j", job.id, "-o", "JobID,State"), 2):
            if words.startswith("CANCELLED"):
                return replace(worker, listing=listing(job.id, words, "", state.uid))
    return replace(worker, listing=replace(job, unattributed=True))
