"""The loop that gives each freed place on a machine to the next job that waits.

The local keeper is one such worker, and so is each Slurm job that holds many runs.
"""

import os
from collections.abc import Callable, Collection, Iterable
from typing import Generic, Protocol, TypeVar

from orchestrator.model.script import Request
from orchestrator.model.state import Ticket
from orchestrator.policy.packs import Slot
from orchestrator.store.attempts import load_ticket
from orchestrator.store.environment import load_digests, missing_secrets
from orchestrator.store.paths import Paths

Gpu = TypeVar("Gpu")


class Launcher(Protocol):
    backfills: bool  # A later job may start while an earlier one waits for more room.

    def has_room(self, wanted: Request, running: Collection[Request]) -> bool: ...

    def launch(self, slot: Slot, ticket: Ticket) -> bool | None:
        """False if it must wait after all, and None if another has taken or cancelled it."""

    def has_ended(self, job_id: str) -> bool:
        """Whether the job has ended. If so, the launcher also frees what the job held."""


class Worker:
    def __init__(self, paths: Paths, launcher: Launcher, running: dict[str, Request]) -> None:
        """`running` are the jobs that it takes over from a worker that died."""
        self.running, self._paths, self._launcher = running, paths, launcher
        self._settled = set(running)
        self._tickets: dict[str, Ticket] = {}

    def reap(self) -> dict[str, Request]:
        """The jobs that have ended since the last call."""
        ended = [job_id for job_id in self.running if self._launcher.has_ended(job_id)]
        return {job_id: self.running.pop(job_id) for job_id in ended}

    def startable(self, waiting: Iterable[Slot]) -> Iterable[tuple[Slot, Ticket]]:
        """The slots that nobody is known to have taken, and whose secrets this process has."""
        usable: dict[str, bool] = {}
        for slot in (each for each in waiting if each.id not in self._settled):
            if slot.token not in self._tickets:
                self._tickets[slot.token] = load_ticket(self._paths, slot.token)
            ticket = self._tickets[slot.token]
            if (scripts := ticket.tasks[slot.task].script.file) not in usable:
                digests = load_digests(self._paths, scripts)
                usable[scripts] = not missing_secrets(scripts, digests, [os.environ])
            if usable[scripts]:
                yield slot, ticket

    def fill(
        self, waiting: Iterable[Slot], may_start: Callable[[Slot, Ticket], bool] = lambda *_: True
    ) -> list[str]:
        """Start jobs in their turn. Returns those that it started."""
        started, too_large = [], set[Request]()
        for slot, ticket in self.startable(waiting):
            request = ticket.resources
            if request in too_large:
                continue
            launched: bool | None = False
            if self._launcher.has_room(request, self.running.values()):
                if not may_start(slot, ticket):
                    continue
                launched = self._launcher.launch(slot, ticket)
            if launched is False and not self._launcher.backfills:
                break
            if launched is False:
                too_large.add(request)
                continue
            self._settled.add(slot.id)
            if launched:
                self.running[slot.id] = request
                started.append(slot.id)
        return started

    def forget(self, job_id: str) -> None:
        """Have `fill` try a job again that could not be started after all, as on a full disk."""
        self._settled.discard(job_id)


class SharedGpus(Generic[Gpu]):
    """The GPUs that a worker holds for jobs which each use a part of one."""

    def __init__(self, reserve: Callable[[], Gpu | None], release: Callable[[Gpu], None]) -> None:
        self._reserve, self._release = reserve, release
        self._held: list[tuple[Gpu, dict[str, float]]] = []

    def __len__(self) -> int:
        return len(self._held)

    def has_room(self, share: float) -> bool:
        return self._fullest_with_room(share) is not None

    def place(self, job_id: str, share: float) -> Gpu | None:
        """None if it needs a further GPU, and none is free."""
        if (found := self._fullest_with_room(share)) is None:
            if (gpu := self._reserve()) is None:
                return None
            self._held.append(found := (gpu, {}))
        found[1][job_id] = share
        return found[0]

    def leave(self, job_id: str) -> None:
        for gpu, shares in list(self._held):
            if shares.pop(job_id, None) and not shares:
                self._held.remove((gpu, shares))
                self._release(gpu)

    def _fullest_with_room(self, share: float) -> tuple[Gpu, dict[str, float]] | None:
        roomy = (each for each in self._held if sum(each[1].values()) + share < 1 + 1e-9)
        return max(roomy, key=lambda each: sum(each[1].values()), default=None)
