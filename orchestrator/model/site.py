"""What a cluster or a machine has to offer, and what it says of a sweep's jobs at one moment."""

from enum import Enum, auto

from msgspec import Struct

from orchestrator.model.attempt import Fault
from orchestrator.model.holds import AnyHold


class Partition(Struct, frozen=True, forbid_unknown_fields=True):
    nodes: tuple[str, ...]
    # Of its largest node.
    cpus: int
    gpus: int
    mem_mb: int
    max_seconds: float | None = None
    whole_nodes: bool = False  # A job gets them, and is billed for them, however little it asks.


class Site(Struct, frozen=True, forbid_unknown_fields=True):
    backend: str
    name: str  # The cluster, or the host.
    partitions: dict[str, Partition]
    default_partition: str | None = None
    largest_batch: int = 1000  # The most jobs of one submission.
    max_jobs: int | None = None  # Queued and running, for one user.
    accounting: bool = False

    def partitions_for(self, names: str | None) -> list[Partition]:
        """The known ones among `a,b`, or the default."""
        wanted = (names or self.default_partition or "").split(",")
        return [self.partitions[name] for name in wanted if name in self.partitions]


JobKey = tuple[str, int]
"""A job's token and task. Job ids are reused, so they never identify a job."""


class Phase(Enum):
    PENDING = auto()
    RUNNING = auto()
    ENDING = auto()
    ENDED = auto()
    UNFAMILIAR = auto()


class Obstacle(Enum):
    """What keeps a pending job from ever starting by itself."""

    LAUNCH_HOLD = auto()
    IMPOSSIBLE = auto()
    UNTIL_MENDED = auto()  # The job itself is sound, and starts once a person has mended its site.


class Listing(Struct, frozen=True):
    id: str
    phase: Phase
    detail: str = ""  # The backend's own words: why it is pending, or its state.
    fault: Fault | None = None  # What ended it, unless it exited by itself.
    obstacle: Obstacle | None = None
    unattributed: bool = False  # It was cancelled, and accounting has yet to say by whom.
    code: str = ""  # Its word for an obstacle, of which `detail` is the meaning.
    exit_code: int | None = None  # Of a job that has ended, if the backend tells.
    host: str | None = None  # For a packed run: the id of its worker's job.
    is_foreign: bool = False  # It is a former owner's, so only its run's permit can stop it.

    @property
    def live(self) -> bool:
        return self.phase is not Phase.ENDED


class WorkerJob(Struct, frozen=True):
    """A job that holds many runs."""

    pool: str
    listing: Listing
    restarts: int = 0
    is_taking: bool = False  # It runs, and will start further runs.
    failed_to_start: bool = False  # It ended without a word.


class Snapshot(Struct, frozen=True):
    listed: dict[JobKey, Listing] = {}
    accounted: dict[JobKey, Listing] = {}  # Accounting lags, so it only speaks for the unlisted.
    keepers: dict[str, Listing] = {}  # The live ones, by job id.
    other_jobs: int = 0  # The owner's live jobs outside this sweep.
    workers: dict[str, WorkerJob] = {}  # By job id.
    max_jobs: int | None = None  # The cap on jobs, from a backend that tells it each time.
    shared_gpu_hours: float = 0  # Allocated to workers and keepers so far, if there is a budget.
    error: str | None = None  # The backend could not be asked.
    hidden: bool = False  # The site shows nobody another user's jobs, so only the files can speak.
    elsewhere: bool = False  # Because the sweep belongs to another cluster or host.
    # By file of scripts, why its runs cannot be sent from here. None if no pass is being made.
    secret_holds: dict[str, AnyHold] | None = None
