"""A job that holds many runs: it takes its pool's slots for as long as it may, and then ends."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from threading import Thread

from msgspec.structs import replace

from orchestrator.backends.api import JobStatus
from orchestrator.backends.slurm.allocation import SlurmJob
from orchestrator.backends.slurm.slots import Slots
from orchestrator.backends.slurm.steps import StepLauncher
from orchestrator.backends.worker import Worker
from orchestrator.model.script import Request
from orchestrator.model.state import Ticket
from orchestrator.policy.packs import Queue, Slot, has_time_for
from orchestrator.store.allocations import AllocationRecord, save_allocation
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths

TICK = 0.1  # Seconds. What is done in each tick does not touch the shared disk.
LOOK_EVERY = 5.0  # Seconds between looks for new slots.
HEARTBEAT = 30.0
PASS_EVERY = 10.0  # The least time between two passes, while runs end.
KILL_AFTER = 120.0  # Seconds. A dismissed run's runner normally stops by itself long before.

Kind = tuple[str, Request]
"""A stage and a request. Runs of one kind are expected to take about as long."""


class Pack:
    def __init__(self, paths: Paths, pool: str) -> None:
        self._paths, self._pool, self._job, self._slots = paths, pool, SlurmJob(paths), Slots(paths)
        self._signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._began = self._job.started
        self._record = AllocationRecord(self._job.gpus_here, self._began, 0, is_taking=True)
        self._launcher = StepLauncher(paths, self._job)
        self._worker = Worker(paths, self._launcher, {})
        self._started: dict[str, tuple[Kind, float]] = {}
        self._longest: dict[Kind, float] = {}
        self._dismissed_at: dict[str, float] = {}
        self._takes_all = True  # It has turned down no run that it had room for.

    def work(self, make_a_pass: Callable[[bool], None]) -> int:
        """`make_a_pass` is told whether it may leave the pass to a job that waits to make one."""
        passing, passed_at, has_news = Thread(), 0.0, False
        self._look()
        looked_at = time.monotonic()
        while self._worker.running or self._last_look(passing, make_a_pass):
            time.sleep(TICK)
            if not self._heed_signals():
                return 1
            ended, now = self._reap(), time.monotonic()
            has_news |= ended
            if ended or now - looked_at > LOOK_EVERY:
                self._look()
                looked_at = now
            is_due = has_news and self._worker.running and now - passed_at > PASS_EVERY
            if is_due and not (passing.is_alive() or self._job_status.cause):
                (passing := Thread(target=make_a_pass, args=[True], daemon=True)).start()
                passed_at, has_news = now, False
        self._save(ended=True)
        self._job.wake_keeper()
        if self._job_status.cause and self._job_status.may_requeue:
            self._job.requeue()  # It keeps its place in the queue.
        return 0

    def _last_look(self, passing: Thread, make_a_pass: Callable[[bool], None]) -> bool:
        """Once nothing runs, make a pass. True if that gave this worker more runs to start."""
        if passing.is_alive():
            passing.join()
        self._forget_job_status()
        if self._job_status.cause:  # The job is being stopped, and could die holding the lock.
            return False
        self._save(is_taking=(was_taking := self._takes_all))
        make_a_pass(False)
        self._save(is_taking=False)
        self._look()
        if was_taking and not self._worker.running and self._waiting(self._slots.queue()):
            make_a_pass(False)  # That pass counted on this worker for what it cannot take.
        return bool(self._worker.running)

    def _look(self) -> None:
        self._forget_job_status()
        names_in(self._paths.home)  # This refreshes the NFS cache, which may hold the old queue.
        queue = self._slots.queue()
        try:
            if self._job.nodes[0] in queue.avoided:
                self._takes_all = False
            else:
                self._worker.fill(self._waiting(queue), self._may_start)
        except OSError as error:  # As on a full disk. The next look tries again.
            with suppress(OSError):  # If the worker died of its full log, its rows would die too.
                os.write(2, os.fsencode(f"sweep: no row could be started: {error}\n"))
        self._kill_overdue_steps(queue)
        is_taking = bool(self._worker.running) and self._takes_all
        if is_taking != self._record.is_taking or time.time() - self._record.updated > HEARTBEAT:
            self._save(is_taking=is_taking)

    def _waiting(self, queue: Queue) -> list[Slot]:
        if queue.uid != os.getuid():
            return []
        return [slot for slot in queue.waiting if slot.pool == self._pool]

    def _may_start(self, slot: Slot, ticket: Ticket) -> bool:
        """A step that starts after a notice would get none, so Slurm is asked each time."""
        job_status, now = self._job_status, time.time()
        kind = ticket.tasks[slot.task].stage, ticket.resources
        left = None if job_status.ends_at is None else job_status.ends_at - now
        limit, longest = ticket.resources.seconds, self._longest.get(kind)
        if job_status.cause or not has_time_for(
            slot, limit, longest, age=now - self._began, left=left
        ):
            self._takes_all = False
            return False
        self._started[slot.id] = kind, now
        return True

    def _reap(self) -> bool:
        ended = self._worker.reap()
        for kind, began in map(self._started.pop, ended):
            self._longest[kind] = max(self._longest.get(kind, 0), time.time() - began)
        return bool(ended)

    def _heed_signals(self) -> bool:
        """Gives False after SIGTERM, which Slurm has sent to the runners too."""
        while self._signals:
            if self._signals.pop() == signal.SIGTERM:
                self._save(is_taking=False)
                self._job.wake_keeper()
                return False
            self._launcher.warn_runners()
        return True

    def _kill_overdue_steps(self, queue: Queue) -> None:
        for job_id in self._worker.running.keys() & set(queue.dismissed):
            if time.time() - self._dismissed_at.setdefault(job_id, time.time()) > KILL_AFTER:
                self._launcher.kill(job_id)

    @cached_property
    def _job_status(self) -> JobStatus:
        return self._job.job_status()

    def _forget_job_status(self) -> None:
        vars(self).pop("_job_status", None)

    def _save(self, **changes: bool) -> None:
        self._record = replace(self._record, updated=time.time(), **changes)
        save_allocation(self._paths, self._job.incarnation, self._record)
