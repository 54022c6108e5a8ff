"""What a decision asks a pass to do."""

from msgspec import Struct

from orchestrator.records.state import Run


class Submit(Struct, frozen=True):
    """Send runs of equal resources as one array."""

    runs: tuple[Run, ...]
    excluded: tuple[str, ...] = ()


class Revoke(Struct, frozen=True):
    """Write a run's cancel marker, which holds even if the backend never hears the Cancel."""

    run_key: str


class Cancel(Struct, frozen=True):
    job_ids: tuple[str, ...]


class Release(Struct, frozen=True):
    job_ids: tuple[str, ...]


class Exclude(Struct, frozen=True):
    """Change the nodes that an array's pending jobs avoid."""

    array: str
    nodes: tuple[str, ...]


class Notify(Struct, frozen=True):
    event: str
    message: str


Action = Submit | Revoke | Cancel | Release | Exclude | Notify
