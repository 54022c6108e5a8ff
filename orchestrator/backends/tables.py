"""The config's tables for the backends."""

from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Duration = str | float


class SlurmTable(Struct, frozen=True):
    gpus_per_node: Count | None = None
    max_queued: Count | None = None
    options: tuple[str, ...] = ()
    pack: Literal["auto"] | bool = "auto"
    pack_nodes: Count | None = None
    keeper: bool = True
    keeper_every: Duration = "5m"
    keeper_partition: str | None = None
    keeper_account: str | None = None
    keeper_qos: str | None = None
    keeper_options: tuple[str, ...] = ()


class LocalTable(Struct, frozen=True):
    jobs: Count | None = None


class Tables(Protocol):
    @property
    def slurm(self) -> SlurmTable: ...
    @property
    def local(self) -> LocalTable: ...
