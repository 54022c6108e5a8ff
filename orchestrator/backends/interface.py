"""What a pass may ask of a backend, and how a submission can go wrong."""

import os
import time
from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct

from orchestrator.model.attempt import Fault
from orchestrator.model.errors import SweepError
from orchestrator.model.script import Resources
from orchestrator.model.site import Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.store.paths import Paths


class BackendError(SweepError):
    """The backend did not do what was asked. Asking again later may work."""


class Unanswered(BackendError):
    """It may or may not have been done."""


class Unreachable(BackendError):
    """The site could not be surveyed, because Slurm is absent or down."""

    def __init__(self, cause: BackendError) -> None:
        super().__init__(
            f"Slurm does not answer ({cause}). Nothing was submitted.\n"
            "Try again later, or pass `--backend local` to run on this machine."
        )
        self.cause = str(cause)


class Full(BackendError):
    """The site's cap on jobs left no room."""


class Refused(BackendError):
    """The request itself is at fault, so asking again will not work."""


class Backend(Protocol):
    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        """Never raises: a backend that cannot be asked gives a snapshot with an error."""

    def submit(self, ticket: Ticket) -> str:
        """Queue the ticket's tasks, and return the array's id."""

    def cancel(self, job_ids: Sequence[str]) -> None: ...

    def release(self, job_ids: Sequence[str]) -> None: ...

    def exclude(self, array: str, nodes: Sequence[str]) -> None: ...

    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        """Arrange for a pass within `delay` seconds, and return the keeper's id."""

    def hasten_keeper(self, keeper_id: str, delay: float) -> None: ...

    def stop_keepers(self, keeper_ids: Sequence[str]) -> None: ...


def backend_of(paths: Paths, state: State) -> Backend:
    if state.site.backend == "slurm":
        from orchestrator.backends.slurm.backend import SlurmBackend

        return SlurmBackend(paths, state)
    from orchestrator.backends.local import LocalBackend

    return LocalBackend(paths, state)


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
