"""The records of jobs that hold GPUs and are no run's own: workers, and keepers on GPU nodes."""

from contextlib import suppress

import msgspec

from orchestrator.store.files import names_in, read_file, replace_file
from orchestrator.store.paths import Paths


class AllocationRecord(msgspec.Struct, frozen=True):
    gpus: int
    started: float
    updated: float
    ended: bool = False
    is_taking: bool = False  # It is a worker, and will start further runs.


def save_allocation(paths: Paths, name: str, record: AllocationRecord) -> None:
    """Errors are ignored, since a full disk must not stop a worker."""
    with suppress(OSError):
        replace_file(paths.allocations / name, msgspec.json.encode(record), durable=False)


def load_allocation(paths: Paths, name: str) -> AllocationRecord | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(read_file(paths.allocations / name), type=AllocationRecord)
    return None


def allocated_gpu_hours(paths: Paths) -> float:
    records = (load_allocation(paths, name) for name in names_in(paths.allocations))
    return sum(each.gpus * (each.updated - each.started) for each in records if each) / 3600
