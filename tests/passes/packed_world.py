"""The simulated cluster, with rows that share their jobs beside rows that have their own."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.errors import Full, Unanswered
from orchestrator.model.script import Request
from orchestrator.model.site import Listing, Partition, Phase, WorkerJob
from orchestrator.policy.packs import Queue, Taken, listing_of, slot_id
from tests.passes.world import SimulatedJob, World

PLACES = 2  # On a node.


@dataclass
class SimulatedWorker:
    id: str
    phase: Phase = Phase.PENDING
    restarts: int = 0
    cause: Reason | None = None
    forgotten_at: float = float("inf")
    steps: list[SimulatedJob] = field(default_factory=list)


class PackedWorld(World):
    def __init__(self, random):
        super().__init__(random, rows=5)
        node = Partition(("n1", "n2"), 8, PLACES, 0, whole_nodes=True)
        site = replace(self.state.site, partitions={"whole": node})
        runs = [replace(run, resources=self._a_request()) for run in self.state.runs.values()]
        self.state = replace(self.state.with_runs(runs), site=site)
        self.workers, self.taken, self.keys, self.queues = [], {}, {}, [Queue()]

    def _a_request(self):
        pool = "pool" * (self.random.random() < 0.8)
        return Request(gpus=1, seconds=self.random.choice([60, 90]), queue="whole", pool=pool)

    def tick(self):
        for worker in self.workers:
            worker.steps = [step for step in worker.steps if step.live]
            if worker.phase is Phase.PENDING and self.random.random() < 0.3:
                worker.phase = Phase.RUNNING
            if worker.phase is Phase.RUNNING:
                self._work(worker)
        super().tick()

    # The workers

    def _work(self, worker):
        if self.chance(0.08):
            mishaps = [self._preempt, self._preempt, self._kill_worker, self._lose_node]
            return self.random.choice(mishaps)(worker)
        if self.chance(0.005):
            return self._scancel_worker(worker)
        # NFS may still show a list that a pass has replaced.
        queue = self.random.choice(self.queues[-3:]) if self.chance(0.3) else self.queues[-1]
        for slot in queue.waiting:
            if len(worker.steps) < PLACES and slot.id not in self.taken:
                self.taken[slot.id] = Taken(worker.id, worker.restarts, is_heard_from=True)
                step = SimulatedJob(slot.token, slot.task, self.keys[slot.id])
                self.jobs.append(step)
                worker.steps.append(step)
                self._start(step)
        if not worker.steps:
            self._end_worker(worker)
        return None

    def _preempt(self, worker):
        for step in worker.steps:
            self._outcome(step, Reason.PREEMPTED)
            self._end(step)
        self._requeue_or_end(worker, Reason.PREEMPTED)

    def _kill_worker(self, worker):
        """Its job ends, and Slurm kills the steps, whose runners may still write why."""
        for step in worker.steps:
            if self.random.random() < 0.5:
                self._outcome(step, Reason.UNFINISHED)
        self._end_worker(worker)

    def _lose_node(self, worker):
        self._requeue_or_end(worker, Reason.NODE_FAILURE)

    def _scancel_worker(self, worker):
        held = (slot for slot, taken in self.taken.items() if taken.worker == worker.id)
        self.maybe_cancelled.update(self.keys[slot] for slot in held)
        for step in worker.steps:
            super()._scancel(step)
        self._end_worker(worker, Reason.CANCELLED)

    def _requeue_or_end(self, worker, cause):
        self._end_worker(worker, cause)
        if self.random.random() < 0.5:
            worker.phase, worker.cause, worker.restarts = Phase.PENDING, None, worker.restarts + 1
            worker.forgotten_at = float("inf")

    def _end_worker(self, worker, cause=None):
        for step in worker.steps:
            super()._end(step)
        for slot, taken in self.taken.items():
            if taken.worker == worker.id:
                self.taken[slot] = replace(taken, is_heard_from=False)
        super()._end(worker, cause)

    # The runners of packed runs

    def _is_a_step(self, job):
        return slot_id(job.token, job.task) in self.taken

    def _may_requeue(self, job):
        return not self._is_a_step(job)

    def _killed(self, job):
        return self._end(job, exit_code=137) if self._is_a_step(job) else super()._killed(job)

    def _node_dies(self, job):
        return None if self._is_a_step(job) else super()._node_dies(job)

    def _scancel(self, job):
        return None if self._is_a_step(job) else super()._scancel(job)

    def _end(self, job, cause=None, exit_code=0):
        super()._end(job, cause)
        if (slot := slot_id(job.token, job.task)) in self.taken:
            self.taken[slot] = replace(self.taken[slot], exit_code=exit_code)

    # The backend

    def snapshot(self, jobs):
        snapshot = super().snapshot(jobs)
        if snapshot.error:
            return snapshot
        known = [w for w in self.workers if self.now < w.forgotten_at and self.squeue != "empty"]
        workers = {each.id: self._as_listed(each) for each in known}
        slots = {(job.token, job.task): slot_id(job.token, job.task) for job in jobs if job.pool}
        listed = {k: listing_of(v, "pool", self.taken.get(v), workers) for k, v in slots.items()}
        accounted = {key: each for key, each in snapshot.accounted.items() if key not in slots}
        return replace(
            snapshot, listed=snapshot.listed | listed, accounted=accounted, workers=workers
        )

    def _as_listed(self, worker):
        phase = Phase.UNFAMILIAR if self.squeue == "unfamiliar" else worker.phase
        listing = Listing(worker.id, phase, fault=worker.cause and Fault(worker.cause))
        return WorkerJob("pool", listing, worker.restarts, is_taking=phase is Phase.RUNNING)

    def submit(self, ticket):
        if not ticket.resources.pool:
            return super().submit(ticket)
        self._may_crash()
        return {task: slot_id(ticket.token, task) for task in ticket.tasks}

    def offer(self, queue):
        self._may_crash()
        self.queues.append(queue)

    def hire(self, hire):
        self._may_crash()
        if self.chance(0.05):
            raise Full("the site's cap")
        answered = not self.chance(0.3)
        if answered or self.random.random() < 0.5:
            first = len(self.workers)
            self.workers += [SimulatedWorker(f"worker_{first + n}") for n in range(hire.count)]
        if not answered:
            raise Unanswered("no reply")

    def cancel(self, job_ids):
        super().cancel(job_ids)
        for slot in self.keys.keys() & set(job_ids):
            self.taken.setdefault(slot, Taken(None))
        for worker in self.workers:
            if worker.id in job_ids and worker.phase is Phase.PENDING:
                self._end_worker(worker, Reason.CANCELLED)

    def save_ticket(self, ticket):
        self.keys |= {slot_id(ticket.token, n): task.key for n, task in ticket.tasks.items()}
