"""What a pass may ask of a backend, and how a submission can go wrong."""

from collections.abc import Collection, Sequence
from typing import Protocol

from orchestrator.records.errors import SweepError
from orchestrator.records.snapshot import Snapshot
from orchestrator.records.state import Job
from orchestrator.records.ticket import Ticket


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
