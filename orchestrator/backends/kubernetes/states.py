"""What a Job, its pods and their events mean for a run."""

import re
import signal
from collections.abc import Callable, Sequence

from msgspec import Struct

from orchestrator.backends.kubernetes import EXIT_GIVEN_BACK
from orchestrator.backends.kubernetes.objects import Event, Job, Pod, StateDetail
from orchestrator.model.attempt import Cause, Fault, Reason
from orchestrator.model.site import Listing, Obstacle, Phase

DELETED = Fault(Reason.CANCELLED, "the Job was deleted in Kubernetes")
SUSPENDED = Fault(Reason.PREEMPTED, "the Job was suspended")
POD_STOPPED = Fault(Reason.PREEMPTED, "Kubernetes stopped a pod of the job")
NODE_LOST = Fault(Reason.NODE_FAILURE, "a node of the job stopped answering")
_GIVEN_BACK = Fault(
    Reason.UNFINISHED,
    "only some of its pods started within gang_timeout, so they gave their nodes back",
    cause=Cause.PARTLY_STARTED,
)
_OUT_OF_MEMORY = Fault(Reason.OUT_OF_MEMORY, "Kubernetes killed a pod, as its mem ran out")
_DISRUPTIONS = {
    "PreemptionByScheduler": Fault(Reason.PREEMPTED, "Kubernetes preempted a pod of the job"),
    "EvictionByEvictionAPI": Fault(Reason.PREEMPTED, "Kubernetes evicted a pod of the job"),
    "DeletionByPodGC": NODE_LOST,
}
_BY_EXIT_CODE = {
    128 + signal.SIGTERM: POD_STOPPED,
    128 + signal.SIGKILL: Fault(Reason.NODE_FAILURE, "the runner's pod was killed"),
}
_STARTING = ("", "ContainerCreating", "PodInitializing")
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_UNITS = {"m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNITS |= {f"{prefix}i": 1024 ** (n + 1) for n, prefix in enumerate("KMGT")}

Warnings = Callable[[str], Event | None]
"""The latest warning about the Job or pod of this name."""


class Wait(Struct, frozen=True):
    why: str
    needs_user: bool = False

    def listing(self, name: str) -> Listing:
        obstacle = Obstacle.UNTIL_MENDED if self.needs_user else None
        return Listing(name, Phase.PENDING, self.why, obstacle=obstacle)


def row_listing(
    name: str,
    job: Job | None,
    pods: Sequence[Pod],
    warnings: Warnings,
    runner_lives: Callable[[], bool],
) -> Listing:
    """A dead node's pod stays Running for ever. It counts only while its runner shows life."""
    lost = [pod for pod in pods if pod.is_unreachable and not runner_lives()]
    running = [pod for pod in pods if pod.is_running and pod not in lost]
    if job is None or job.is_deleted:
        return Listing(name, Phase.ENDING if running else Phase.ENDED, fault=DELETED)
    # The pods that a suspension has deleted are not counted, and the Job may go on.
    staying = [pod for pod in pods if not pod.is_deleted]
    counted = job.status.failed or job.status.succeeded or job.has("Failed", "FailureTarget")
    if lost or counted or any(pod.has_ended for pod in staying):
        if running:
            return Listing(name, Phase.ENDING)
        first = next((pod.main.state.terminated for pod in pods if pod.rank == 0), None)
        fault = NODE_LOST if lost else _fault_of_an_ended_job(pods, first)
        return Listing(name, Phase.ENDED, fault=fault, exit_code=first.exit_code if first else None)
    if len(running) == job.spec.completions or any(pod.is_deleted for pod in running):
        return Listing(name, Phase.RUNNING)
    # A kubelet takes a moment to report that a pod runs, in which its runner may have begun.
    if any(pod.spec.node_name for pod in pods) and runner_lives():
        return Listing(name, Phase.RUNNING)
    return wait_of(job, staying, warnings).listing(name)


def keeper_listing(job: Job, pods: Sequence[Pod], warnings: Warnings) -> Listing | None:
    """It is pending for as long as it goes on making passes. None if it has ended."""
    if job.is_deleted or job.has("Complete", "Failed", "SuccessCriteriaMet"):
        return None
    staying = [pod for pod in pods if not (pod.is_deleted or pod.status.phase == "Failed")]
    if any(pod.is_running for pod in staying):
        return Listing(job.name, Phase.PENDING)
    return wait_of(job, staying, warnings).listing(job.name)


def stop_cause(job: Job | None, pods: Sequence[Pod]) -> Fault | None:
    """Why the Job's pods are being stopped, as far as Kubernetes still says."""
    if job is None or job.is_deleted:
        return DELETED
    return SUSPENDED if job.spec.suspend else _disruption(pods)


def _disruption(pods: Sequence[Pod]) -> Fault | None:
    for pod in pods:
        if (target := pod.condition("DisruptionTarget")).status == "True":
            said = Fault(Reason.PREEMPTED, target.message or POD_STOPPED.message)
            return _DISRUPTIONS.get(target.reason, said)
        if (ended := pod.main.state.terminated) and ended.reason == "OOMKilled":
            return _OUT_OF_MEMORY
        if pod.status.phase == "Failed" and pod.status.reason:  # Its kubelet refused or evicted it.
            return Fault(Reason.NODE_FAILURE, f"{pod.status.reason}: {pod.status.message}")
    return None


def _fault_of_an_ended_job(pods: Sequence[Pod], first: StateDetail | None) -> Fault | None:
    ends = [pod.main.state.terminated for pod in pods if pod.main.state.terminated]
    if any(each.exit_code == EXIT_GIVEN_BACK for each in ends):
        return _GIVEN_BACK
    if fault := _disruption(pods):
        return fault
    # A runner writes to the sweep's logs, so a pod with output of its own never started one.
    for end in ends:
        if end.exit_code and (said := _last_words(end)):
            return Fault(Reason.ERROR, f"its pod could not start: {said}", cause=Cause.NO_RUNNER)
    # A pod that is preempted is deleted, and its reason with it.
    return _BY_EXIT_CODE.get(first.exit_code) if first else POD_STOPPED


def _last_words(end: StateDetail) -> str:
    return end.message.strip().rpartition("\n")[2][:300]


def wait_of(job: Job, pods: Sequence[Pod], warnings: Warnings) -> Wait:
    """Why some of the Job's pods are not running."""
    if job.spec.suspend:
        return Wait("the Job is suspended, as it is until Kueue admits it")
    waits = [_wait_of_a_pod(pod, warnings) for pod in pods if not pod.is_running]
    # A Job that may create no pod says so only in its events.
    if len(pods) < job.spec.completions and (event := warnings(job.name)):
        waits.insert(0, _refusal(event.message, job.spec.completions))
    return max(waits, key=lambda each: each.needs_user, default=Wait("its pods are starting"))


def _wait_of_a_pod(pod: Pod, warnings: Warnings) -> Wait:
    if (scheduled := pod.condition("PodScheduled")).status == "False":
        return _unschedulable(scheduled.message or scheduled.reason)
    for container in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        waiting = container.state.waiting or StateDetail()
        crash = container.state.terminated or container.last_state.terminated
        if waiting.reason in _NO_IMAGE:
            return Wait(f"the image {container.image} cannot be pulled", True)
        if crash and crash.exit_code:
            return Wait(f"its pod exits with code {crash.exit_code} {_last_words(crash)}", True)
        if waiting.reason not in _STARTING:
            return Wait(waiting.message or waiting.reason, True)
    event = warnings(pod.name)
    if event and event.reason in ("FailedMount", "FailedAttachVolume"):
        return Wait(f"a volume cannot be mounted: {event.message}", True)
    return Wait("its pods are starting")


def _unschedulable(message: str) -> Wait:
    """The scheduler says of each node whether ending other pods there would make room."""
    reasons, _, preemption = message.partition(" preemption: ")
    reasons = reasons.partition(" no new claims to deallocate")[0].rstrip("., ")
    nodes = re.match(r"0/(\d+) nodes are available: ", reasons)
    if "persistentvolumeclaim" in reasons.lower():
        return Wait(f"the claim cannot be used: {reasons[nodes.end() if nodes else 0 :]}", True)
    if nodes and re.search(rf": {nodes[1]} Preemption is not helpful", preemption):
        return Wait(
            f"no node could take its pod, even if it were idle: {reasons[nodes.end() :]}. "
            "If the nodes are too small, set `nodes`, or gpus_per_node under [kubernetes]",
            True,
        )
    return Wait(reasons)


def _refusal(message: str, pods: int) -> Wait:
    """A quota that is only in use frees itself. One that is smaller than the row does not."""
    said = message.rpartition(" is forbidden: ")[2]
    quota = re.match(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)", said)
    if not quota:
        return Wait(f"Kubernetes refuses its pods: {said}", True)
    asked, limits = (dict(re.findall(r"([^=,]+)=([^,]+)", quota[n])) for n in (2, 3))
    for resource, limit in limits.items():
        if pods * quantity(asked.get(resource, "0")) > quantity(limit):
            return Wait(f"the quota {quota[1]} allows only {limit} of {resource}", True)
    return Wait(f"the quota {quota[1]} is in use")


def quantity(text: str) -> float:
    found = re.fullmatch(r"([\d.]+)(\w*)", text)
    return float(found[1]) * _UNITS.get(found[2], 1) if found else 0
