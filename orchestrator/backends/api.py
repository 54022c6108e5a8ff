"""What a backend offers: to a command or a pass as `Backend`, and inside a job as `Allocation`."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from msgspec import Struct

from orchestrator.model.attempt import Attempt, Fault
from orchestrator.model.script import Resources
from orchestrator.model.settings import Settings
from orchestrator.model.site import Site, Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.backends.probes import Checkup, Finding

RunInside = Callable[[Sequence[str], bool], list[str]]
"""Given nodes, and whether a terminal is wanted: the words that run a command in a job there."""


class OwnQueue(Protocol):
    def reap(self) -> int:
        """How many jobs have ended since the last call."""

    def dispatch(self, state: State) -> None:
        """Start the queued runs that there is room for."""


class Backend(ABC):
    """The static methods need only a site, so they serve before a sweep exists."""

    shared: ClassVar[bool]  # With other users: jobs wait in its queue, and it is asked sparingly.
    has_steps: ClassVar[bool]  # A job can start steps of its own with srun.
    keeper_starts_jobs: ClassVar[bool]  # So a queued job gets its secrets only as it starts.

    def __init__(self, paths: Paths, state: State) -> None:
        self._paths, self._state = paths, state

    def follow(self, state: State) -> None:
        """Send later jobs as this state says, such as with the Python of a moved installation."""
        self._state = state

    @staticmethod
    @abstractmethod
    def place(site: Site) -> str:
        """Where jobs go, in words."""

    @staticmethod
    @abstractmethod
    def beyond_limits(asked: Resources, site: Site) -> list[str]:
        """Why the site can never grant a request, each time with a value that would work."""

    @staticmethod
    @abstractmethod
    def node_gpus(site: Site, partition: str | None, configured: int | None) -> int | None:
        """The most GPUs to ask of one node. None puts all of a row's GPUs on one."""

    @staticmethod
    def default_gpus(site: Site) -> int:
        """For a row that names none."""
        return 0

    @staticmethod
    def usable(settings: Settings) -> Settings:
        """The settings, less those that mean nothing here."""
        return settings

    @staticmethod
    @abstractmethod
    def examine(site: Site, checkup: Checkup) -> list[Finding]:
        """What `sweep doctor` finds."""

    @abstractmethod
    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        """Never raises: a backend that cannot be asked gives a snapshot with an error."""

    @abstractmethod
    def submit(self, ticket: Ticket) -> str:
        """Queue the ticket's tasks, and return the array's id."""

    @abstractmethod
    def cancel(self, job_ids: Sequence[str]) -> None: ...

    @abstractmethod
    def release(self, job_ids: Sequence[str]) -> None:
        """Let jobs start that the backend has held."""

    @abstractmethod
    def exclude(self, array: str, nodes: Sequence[str]) -> None:
        """Keep an array's pending jobs off these nodes."""

    @abstractmethod
    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        """By job id, for those of these attempts whose jobs are running."""

    @abstractmethod
    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        """Arrange for a pass within `delay` seconds, and return the keeper's id."""

    @abstractmethod
    def hasten_keeper(self, keeper_id: str, delay: float) -> None: ...

    @abstractmethod
    def stop_keepers(self, keeper_ids: Sequence[str]) -> None: ...

    def amend(self, job_ids: Sequence[str], old: Resources, new: Resources) -> bool:
        """Give pending jobs another request, keeping their places. False if that cannot be done."""
        return False

    def other_sweeps(self) -> list[Path]:
        """The homes of the sweeps whose jobs count against the same cap as ours."""
        return []

    def senders(self) -> list[Mapping[str, str]]:
        """The environments from which a job or a keeper that is sent now can get its secrets."""
        return [os.environ]

    def own_queue(self) -> OwnQueue | None:
        """The queue that the keeper has to run, if the backend has no scheduler."""
        return None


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
    makes_a_pass: bool  # As the job ends, since a keeper might first have to wait for a node.
    has_sbatch: bool  # The script can submit jobs of its own.

    def on_each_node(self) -> list[str]:
        """The words that make a command run once on each node."""

    def variables_of_one_task(self) -> dict[str, str]:
        """What a script that runs on this node alone would have had as a step's only task."""

    def standing(self) -> Standing: ...

    def had_memory_kill(self) -> bool:
        """Whether the kernel has killed a process of the job on this node for its memory."""

    def jobs_submitted_since(self, moment: float) -> dict[str, bool]:
        """The script's own jobs that have not completed, and whether each has a dependency."""

    def cancel_job(self, job_id: str) -> None:
        """Cancel a job that the script submitted."""

    def requeue(self) -> bool: ...

    def wake_keeper(self) -> None: ...
