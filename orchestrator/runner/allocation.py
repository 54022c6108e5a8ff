"""What a runner needs from the backend that it runs under."""

import os
import time
from typing import Protocol

from msgspec import Struct

from orchestrator.records.progress import Fault
from orchestrator.records.script import Resources


class Standing(Struct, frozen=True):
    """How the backend sees the job just now. The default is that nothing is known."""

    cause: Fault | None = None  # Why it is being stopped.
    requeued: bool = False  # The backend is starting it again.
    may_requeue: bool = False
    ends_at: float | None = None
    time_limit: float | None = None

    @property
    def is_ending(self) -> bool:
        return self.cause is not None and not self.may_requeue


class Allocation(Protocol):
    array: str
    task: int
    nodes: tuple[str, ...]
    master_addr: str
    enforces_time: bool

    def on_each_node(self) -> list[str]:
        """The words that make a command run once on each node."""

    def standing(self) -> Standing: ...

    def step_may_have_failed(self) -> bool:
        """False if the backend knows that no step of the job has failed."""

    def stop_steps(self) -> None:
        """Send SIGTERM to what the user's own script started on other nodes."""

    def requeue(self) -> bool: ...

    def wake_keeper(self) -> None: ...


class LocalAllocation:
    """The keeper sees at once that a runner has ended, and starts the next attempt itself."""

    master_addr = "127.0.0.1"
    enforces_time = False

    def __init__(self, job_id: str, resources: Resources) -> None:
        self.array, _, task = job_id.partition("_")
        self.task = int(task)
        self.nodes: tuple[str, ...] = (os.uname().nodename,)
        limit = resources.seconds
        self._standing = Standing(ends_at=limit and time.time() + limit, time_limit=limit)

    def on_each_node(self) -> list[str]:
        return []

    def standing(self) -> Standing:
        return self._standing

    def step_may_have_failed(self) -> bool:
        return False

    def stop_steps(self) -> None:
        pass

    def requeue(self) -> bool:
        return False

    def wake_keeper(self) -> None:
        pass
