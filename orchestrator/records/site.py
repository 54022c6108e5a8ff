"""What a cluster or a machine has to offer."""

from msgspec import Struct


class Partition(Struct, frozen=True, forbid_unknown_fields=True):
    nodes: tuple[str, ...]
    # Of its largest node.
    cpus: int
    gpus: int
    mem_mb: int
    max_seconds: float | None = None


class Site(Struct, frozen=True, forbid_unknown_fields=True):
    backend: str
    name: str  # The cluster, or the host.
    partitions: dict[str, Partition]
    default_partition: str | None = None
    max_array: int = 1000
    max_jobs: int | None = None  # Queued and running, for one user.
    accounting: bool = False

    def partitions_for(self, names: str | None) -> list[Partition]:
        """The known ones among `a,b`, or the default."""
        wanted = (names or self.default_partition or "").split(",")
        return [self.partitions[name] for name in wanted if name in self.partitions]
