"""The config's tables for the backends."""

from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

BackendName = Literal["auto", "slurm", "local", "kubernetes"]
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


class KubernetesTable(Struct, frozen=True):
    image: str = ""
    claim: str = ""
    mount: str = ""
    namespace: str | None = None
    queue: str | None = None
    service_account: str = "default"
    secrets: tuple[str, ...] = ()
    pod: dict[str, Any] = {}
    gpus_per_node: Count | None = None
    gpu_resource: str = "nvidia.com/gpu"
    gpu_type_label: str = "nvidia.com/gpu.product"
    gang_timeout: Duration = "10m"
    max_queued: Count = 200


class Tables(Protocol):
    @property
    def slurm(self) -> SlurmTable: ...
    @property
    def local(self) -> LocalTable: ...
    @property
    def kubernetes(self) -> KubernetesTable: ...
