"""The parts of Kubernetes's objects that sweep reads, under the API's own names."""

from datetime import datetime
from typing import ClassVar

from msgspec import Struct

SWEEP_LABEL, JOB_LABEL = "sweep-id", "sweep-job"
CONTAINER = "main"


class Record(Struct, frozen=True, rename="camel"):
    pass


class Metadata(Record, frozen=True):
    name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None  # When the grace period ends.


class Resource(Record, frozen=True):
    group: ClassVar[str] = ""

    metadata: Metadata = Metadata()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def is_deleted(self) -> bool:
        return self.metadata.deletion_timestamp is not None


class Condition(Record, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class JobSpec(Record, frozen=True):
    completions: int = 1
    suspend: bool = False


class JobStatus(Record, frozen=True):
    succeeded: int = 0
    failed: int = 0
    conditions: list[Condition] = []


class Job(Resource, frozen=True):
    group = "batch"

    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()

    def has(self, *conditions: str) -> bool:
        return any(c.type in conditions and c.status == "True" for c in self.status.conditions)


class StateDetail(Record, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(Record, frozen=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Record, frozen=True):
    name: str = ""
    image: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class PodSpec(Record, frozen=True):
    node_name: str = ""


class PodStatus(Record, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: list[Condition] = []
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class Pod(Resource, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def rank(self) -> int:
        return int(self.metadata.annotations.get("batch.kubernetes.io/job-completion-index", 0))

    @property
    def main(self) -> ContainerStatus:
        ours = (each for each in self.status.container_statuses if each.name == CONTAINER)
        return next(ours, ContainerStatus())

    @property
    def has_ended(self) -> bool:
        """A sidecar may keep the pod running after our container has exited."""
        return self.status.phase in ("Succeeded", "Failed") or bool(self.main.state.terminated)

    @property
    def is_running(self) -> bool:
        return self.main.state.running is not None and not self.has_ended

    @property
    def is_unreachable(self) -> bool:
        """When a node falls silent, its pods become unready though their containers do not."""
        ready, containers = self.condition("Ready"), self.condition("ContainersReady")
        return (ready.status, containers.status) == ("False", "True") and not self.has_ended

    def condition(self, kind: str) -> Condition:
        return next((each for each in self.status.conditions if each.type == kind), Condition())


class Event(Resource, frozen=True):
    involved_object: Metadata = Metadata()
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None


class QuotaStatus(Record, frozen=True):
    hard: dict[str, str] = {}
    used: dict[str, str] = {}


class ResourceQuota(Resource, frozen=True):
    status: QuotaStatus = QuotaStatus()


class ConfigMap(Resource, frozen=True):
    data: dict[str, str] = {}


class ClaimStatus(Record, frozen=True):
    phase: str = ""
    access_modes: list[str] = []


class PersistentVolumeClaim(Resource, frozen=True):
    status: ClaimStatus = ClaimStatus()


class ServiceAccount(Resource, frozen=True):
    pass
