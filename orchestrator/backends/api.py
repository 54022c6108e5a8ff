"""What a backend offers: to a command or a pass as `Scheduler`, and inside a job as `Allocation`.

A backend has to implement the abstract methods. Each of the others is an extra, whose default is to
do without. Nothing above this package can take a job's id or a request's `native` part apart.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from msgspec import Struct

from orchestrator.backends.tables import Tables
from orchestrator.model.attempt import Attempt, Fault
from orchestrator.model.errors import BackendError
from orchestrator.model.script import Request, Script
from orchestrator.model.settings import Settings
from orchestrator.model.site import Site, Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.backends.probes import Finding, TrialSpec
    from orchestrator.policy.packs import Hire, Queue

RunInside = Callable[[Sequence[str], bool], list[str]]
"""Given nodes, and whether a terminal is wanted: the words that run a command in a job there."""


class Requests(Protocol):
    """Turns a row's resources, as the user wrote them, into what the site is asked for."""

    def resolve(self, asked: Mapping[str, str], script: Script | None = None) -> Request:
        """Raises RowError. It is asked again once the row's script is known."""

    def faults(self, request: Request) -> list[str]:
        """Why the site can never grant it, each time with a value that would work."""


class InteractiveJob(Struct, frozen=True):
    """A command for the foreground, as in `sweep debug`. It is no run's, so no pass sees it."""

    name: str
    request: Request
    command: list[str]  # It runs once, on the first node.
    workdir: Path
    variables: dict[str, str]  # They override those that the job inherits from this process.
    terminal: bool


class OwnWorker(Protocol):
    keeper_id: str  # The id of the keeper that this process runs.

    def reap(self) -> Collection[str]:
        """The jobs that have ended since the last call."""

    def dispatch(self, state: State) -> None:
        """Start the queued runs that there is room for."""


class Scheduler(ABC):
    """The static methods need only a site, so they serve before a sweep exists."""

    # Other users share the backend, so jobs wait in a queue and the backend is asked sparingly.
    shared: ClassVar[bool] = True
    # One keeper makes pass after pass, and is listed as pending all the while.
    keeper_stays_on: ClassVar[bool] = False
    inherits_environment: ClassVar[bool] = True  # Jobs get the variables of the shell that submits.
    # What to do about a keeper that cannot be queued, or cannot start.
    keeper_advice: ClassVar[str] = "Leave `sweep watch` running."

    def __init__(self, paths: Paths, state: State) -> None:
        self._paths, self.state = paths, state  # A pass keeps `state` up to date.

    @staticmethod
    @abstractmethod
    def place(site: Site) -> str:
        """Where jobs go, in words."""

    @staticmethod
    @abstractmethod
    def requests(site: Site, tables: Tables, signal: str | int | None) -> Requests: ...

    @staticmethod
    @abstractmethod
    def settings(common: Settings, tables: Tables, example: Request) -> Settings:
        """With what the backend's own table says. `example` is the request of one of the rows."""

    @staticmethod
    @abstractmethod
    def examine(site: Site, spec: TrialSpec) -> list[Finding]:
        """What `sweep doctor` finds."""

    @abstractmethod
    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        """Never raises: a backend that cannot be asked gives a snapshot with an error."""

    @abstractmethod
    def submit(self, ticket: Ticket) -> dict[int, str]:
        """Queue a job for each of the ticket's tasks, and return their ids."""

    @abstractmethod
    def cancel(self, job_ids: Sequence[str]) -> None: ...

    @abstractmethod
    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        """Arrange for a pass within `delay` seconds, and return the keeper's id."""

    # Extras for a config that was written for another backend.

    @staticmethod
    def unused_keys(tables: Tables, resources: Collection[str]) -> list[str]:
        """Those of the config's keys and of the named resources that mean nothing here."""
        return []

    @staticmethod
    def folder_faults(tables: Tables, folders: Collection[Path]) -> list[str]:
        """Why jobs could not use these folders."""
        return []

    # An extra for jobs that have ended.

    def remove(self, job_ids: Sequence[str]) -> None:
        """No run needs these any more. Most backends forget them by themselves."""

    # Extras for jobs that are pending.

    def release(self, job_ids: Sequence[str]) -> None:
        """Let jobs start that the backend has held."""

    def exclude(self, job_ids: Sequence[str], request: Request, nodes: Sequence[str]) -> None:
        """Keep the jobs off these nodes."""

    def amend(self, job_ids: Sequence[str], old: Request, new: Request) -> bool:
        """Give the jobs another request, keeping their places. False if that cannot be done."""
        return False

    # Extras for jobs that hold many runs.

    def offer(self, queue: Queue) -> None:
        """Tell the workers which runs wait for them."""

    def hire(self, hire: Hire) -> None:
        raise BackendError("this backend cannot run several rows in one job")

    def own_worker(self) -> OwnWorker | None:
        """For a keeper that stays on: what it has to do between its passes."""
        return None

    # Extras for the keeper.

    def hasten_keeper(self, keeper_id: str, delay: float) -> None:
        """Have the keeper start within `delay` seconds. One that stays on needs no hastening."""

    def stop_keepers(self, keeper_ids: Sequence[str]) -> None:
        """A keeper that stays on ends by itself, when its file no longer names it."""

    def own_gpus(self) -> int:
        """How many GPUs the keeper's job holds. It is asked from inside that job."""
        return 0

    def other_sweeps(self) -> list[Path]:
        """The homes of the sweeps whose jobs count against the same cap as ours."""
        return []

    def senders(self) -> list[Mapping[str, str]]:
        """The environments from which a job or a keeper that is sent now can get its secrets."""
        return [os.environ]

    # Extras for commands.

    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        """By job id, for those of these attempts whose jobs are running."""
        return {}

    def run_interactively(self, job: InteractiveJob) -> int:
        """Wait for the job's resources, run it on our standard streams, and give its exit code."""
        raise BackendError("this backend has no interactive jobs. Use --backend local")

    def billed_gpu_hours(self) -> float | None:
        """What the site's accounting has billed. With None, the caller adds up the allocations."""
        return None


class JobStatus(Struct, frozen=True):
    """How the backend sees the job just now. The default is that nothing is known."""

    cause: Fault | None = None  # Why it is being stopped.
    requeued: bool = False  # The backend is starting it again.
    may_requeue: bool = False
    ends_at: float | None = None
    time_limit: float | None = None

    @property
    def is_ending(self) -> bool:
        return self.cause is not None and not self.may_requeue


class Allocation(ABC):
    """The place in which a runner finds itself."""

    job_id: str
    task: int  # Its place in the ticket.
    nodes: tuple[str, ...]
    master_addr = "127.0.0.1"
    shared_job = ""  # The id of the job that it shares with other runs, if it does.
    gpu_ids = ""  # Its GPUs as that job sees them.
    billed_gpus: int | None = None  # If the site bills other GPUs for it than it asked for.

    gives_notice = False  # SIGTERM means that the job will be killed soon, so the trainer saves.
    # The backend sends SIGUSR2 before the time limit. Otherwise the runner keeps the time itself.
    enforces_time = False
    # The runner makes a pass as it ends, since a keeper might first have to wait for a node.
    makes_passes = False

    @abstractmethod
    def job_status(self) -> JobStatus: ...

    def on_each_node(self) -> list[str]:
        """The words that make a command run once on each node, with our standard input."""
        return []

    def script_variables(self, script: Script, file: Path, *, is_spread: bool) -> dict[str, str]:
        """What the row's script gets from the backend. It `is_spread` if it runs on each node."""
        return {}

    def had_memory_kill(self) -> bool:
        """Whether the kernel has killed a process of the run on this node for its memory."""
        return False

    def jobs_submitted_since(self, moment: float) -> dict[str, bool]:
        """The script's own jobs that have not completed, and whether each has a dependency."""
        return {}

    def cancel_job(self, job_id: str) -> None:
        """Cancel a job that the script submitted."""

    def requeue(self) -> bool:
        return False

    def wake_keeper(self) -> None:
        """Bring the next pass forward."""
