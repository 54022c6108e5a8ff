"""What a backend says of a sweep's jobs at one moment."""

from enum import Enum, auto

from msgspec import Struct

from orchestrator.records.progress import Fault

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


class Listing(Struct, frozen=True):
    array: str
    phase: Phase
    detail: str = ""  # The backend's own words: why it is pending, or its state.
    cause: Fault | None = None  # What ended it, unless it exited by itself.
    obstacle: Obstacle | None = None
    unattributed: bool = False  # It was cancelled, and accounting has yet to say by whom.

    @property
    def live(self) -> bool:
        return self.phase is not Phase.ENDED


class Snapshot(Struct, frozen=True):
    listed: dict[JobKey, Listing] = {}
    accounted: dict[JobKey, Listing] = {}  # Accounting lags, so it only speaks for the unlisted.
    keepers: dict[str, Listing] = {}  # The live ones, by job id.
    other_jobs: int = 0  # The owner's live jobs outside this sweep.
    error: str | None = None  # The backend could not be asked.
    elsewhere: bool = False  # Because the sweep belongs to another cluster or host.
