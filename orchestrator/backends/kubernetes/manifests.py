"""The Jobs that sweep creates: a row's, the keeper's, and those of `debug` and `doctor`."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.backends.api import InteractiveJob
from orchestrator.backends.kubernetes import JOB_VARIABLE
from orchestrator.backends.kubernetes.objects import CONTAINER, JOB_LABEL, SWEEP_LABEL
from orchestrator.backends.tables import KubernetesTable
from orchestrator.model.script import Request
from orchestrator.model.state import State, Ticket
from orchestrator.model.units import parse_duration
from orchestrator.store.paths import Paths, job_log

Manifest = dict[str, Any]

KEEPER = "keeper"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KEPT_FOR = 7 * 24 * 3600  # Seconds after which Kubernetes removes a Job that no pass has.
_SMALL = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "2Gi"}}


def preamble(python: str) -> str:
    """The Python that submitted is used where the pod has it, and otherwise the image's own."""
    return (
        f"SWEEP_PYTHON=$(command -v {shlex.quote(python)} || command -v python3) ||\n"
        '{ echo "it has no Python" >&2; exit 127; }\n'
        "export SWEEP_PYTHON PATH=${SWEEP_PYTHON%/*}:$PATH\n"
        "[[ -w $HOME ]] || export HOME=/tmp\n"
    )


def job_name(paths: Paths, state: State, token: str) -> str:
    """Short enough for its pods' host names, which add their ranks."""
    words = re.findall(r"[a-z0-9]+", paths.name[:24].lower())
    return "-".join([*(words or ["sweep"]), state.id, token])


def token_in(job_name: str) -> str:
    return job_name.rpartition("-")[2]


def row_job(paths: Paths, state: State, ticket: Ticket, table: KubernetesTable) -> Manifest:
    name, request = job_name(paths, state, ticket.token), ticket.resources
    runner = shlex.join(["-P", "-m", "orchestrator.runner", state.home, ticket.token, name])
    log = shlex.quote(str(job_log(paths.located(ticket.logs), name)))
    script = _as_a_member(paths.gangs / name, gang_timeout(table))
    script += f'exec "$SWEEP_PYTHON" {runner} >>{log} 2>&1'
    script = f"cd {shlex.quote(str(paths.located(state.workdir)))} || exit\n{script}"
    pod = _pod(table, state.python, name, script, resources_of(request, table))
    grace = request.warned_in_time(ticket.settings.retry).warn_before
    pod = {"terminationGracePeriodSeconds": round(grace)} | pod
    pod = merged(pod, {"affinity": _preferences(name, request, ticket.excluded)})
    labels = {SWEEP_LABEL: state.id, "sweep-row": str(ticket.tasks[0].idx)}
    return _job(name, labels, table.queue, _indexed(request.nodes, KEPT_FOR), pod)


def interactive_job(
    name: str, job: InteractiveJob, lease: Path, table: KubernetesTable
) -> Manifest:
    """Its first pod idles while the lease is renewed, so a lost terminal frees its GPUs."""
    script = _as_a_member(lease.parent, gang_timeout(table))
    script += f"while [[ $(find {shlex.quote(str(lease))} -mmin -3) ]]; do sleep 5; done; exit 1"
    pod = _pod(table, sys.executable, name, script, resources_of(job.request, table))
    pod = merged(pod, {"containers": [{"workingDir": str(job.workdir)}]})
    pod = merged(pod, {"affinity": _preferences(name, job.request, ())})
    if job.request.seconds:
        pod["activeDeadlineSeconds"] = round(job.request.seconds)
    return _job(name, {}, table.queue, _indexed(job.request.nodes, 60), pod)


def gang_timeout(table: KubernetesTable) -> float:
    return parse_duration(str(table.gang_timeout)) or 0


def _as_a_member(folder: Path, patience: float) -> str:
    """The lines after which only a Job's first pod goes on. The others serve that one."""
    member = ["-P", "-m", "orchestrator.backends.kubernetes.member", str(folder), str(patience)]
    return f'((JOB_COMPLETION_INDEX == 0)) || exec "$SWEEP_PYTHON" {shlex.join(member)}\n'


def _indexed(pods: int, kept_for: int) -> Manifest:
    """Kubernetes never retries such a Job."""
    return {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": 0,
        # A Job that is resumed must not start a pod while the old one is still saving.
        "podReplacementPolicy": "Failed",
        "ttlSecondsAfterFinished": kept_for,
    }


def keeper_job(paths: Paths, state: State, name: str, table: KubernetesTable) -> Manifest:
    """Kubernetes does restart this one. It is in no queue, where it would wait behind the rows."""
    script = (
        f'exec "$SWEEP_PYTHON" -P -m orchestrator.keeper {shlex.quote(state.home)} '
        f">>{shlex.quote(str(paths.keeper_log))} 2>&1"
    )
    pod = _pod(table, state.python, name, script, _SMALL, "OnFailure")
    pod["containers"][0]["resources"] = _SMALL  # The keeper needs none of the rows' resources.
    # The first toleration that matches counts, so a dead node loses the keeper within a minute.
    leaving = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 20}
    taints = (f"node.kubernetes.io/{each}" for each in ("unreachable", "not-ready"))
    pod = merged({"tolerations": [leaving | {"key": key} for key in taints]}, pod)
    spec = {"backoffLimit": 10_000, "ttlSecondsAfterFinished": 0}
    return _job(name, {SWEEP_LABEL: state.id}, None, spec, pod)


def trial_job(
    name: str, python: str, script: str, request: Request, table: KubernetesTable, seconds: float
) -> Manifest:
    """Its output is its termination message, which needs neither the claim nor a further right."""
    script = f"exec >/dev/termination-log 2>&1\n{script}"
    pod = _pod(table, python, name, script, resources_of(request, table))
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": round(seconds),
        "ttlSecondsAfterFinished": 600,
    }
    return _job(name, {}, table.queue, spec, pod)


def resources_of(request: Request, table: KubernetesTable) -> Manifest:
    amounts = {
        table.gpu_resource: request.gpus_per_node and str(request.gpus_per_node),
        "cpu": request.cpus and str(request.cpus),
        "memory": request.mem_mb and f"{request.mem_mb}Mi",
    }
    named = {name: amount for name, amount in amounts.items() if amount}
    return {"requests": named, "limits": named}


def mounts_of(table: KubernetesTable) -> list[Path]:
    """The claim's, and those that `pod` adds to our container."""
    pod = merged({"containers": [{"name": CONTAINER}]}, table.pod)
    added = (each["mountPath"] for each in pod["containers"][0].get("volumeMounts", ()))
    return [Path(each) for each in (table.mount, *added)]


def merged(ours: Any, theirs: Any, field: str = "") -> Any:
    """Tables are merged, and so are the entries of lists that have one name. Others are added."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merged(ours.get(key), value, key) for key, value in theirs.items()}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    key, default = ("mountPath", None) if field == "volumeMounts" else ("name", None)
    if field == "containers":  # A container without a name is ours.
        default = CONTAINER
    entries = list(ours)
    for entry in theirs:
        name = entry.get(key, default) if isinstance(entry, dict) else None
        place = next((n for n, each in enumerate(ours) if name and each.get(key) == name), None)
        if place is None:
            entries.append(entry)
        else:  # A volume has one source, and a variable one value.
            entries[place] = merged(ours[place], entry) if field == "containers" else entry
    return entries


def _job(
    name: str, labels: dict[str, str], queue: str | None, spec: Manifest, pod: Manifest
) -> Manifest:
    labels = labels | {JOB_LABEL: name, "app.kubernetes.io/managed-by": "sweep"}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels | ({QUEUE_LABEL: queue} if queue else {})},
        "spec": spec | {"template": {"metadata": {"labels": labels}, "spec": pod}},
    }


def _pod(
    table: KubernetesTable,
    python: str,
    name: str,
    script: str,
    resources: Manifest,
    restart: str = "Never",
) -> Manifest:
    script = preamble(python) + script
    uid = os.getuid()
    # PyTorch asks for the user's name, and an image seldom has their account.
    variables = {JOB_VARIABLE: name, "USER": os.environ.get("USER") or str(uid)}
    if table.gpu_resource not in resources["limits"]:  # CUDA's images would show it every GPU.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    fields = {"SWEEP_POD_NODE": "spec.nodeName", "SWEEP_POD_IP": "status.podIP"}
    container = {
        "name": CONTAINER,
        "image": table.image,
        "command": ["bash", "-c", script.replace("$", "$$")],  # Kubernetes would expand $(NAME).
        "env": [
            *({"name": key, "value": value} for key, value in variables.items()),
            *({"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()),
        ],
        "envFrom": [{"secretRef": {"name": secret}} for secret in table.secrets],
        "resources": resources,
        "volumeMounts": [
            {"name": "sweep", "mountPath": table.mount},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # Files on the claim must be their owner's. The rest meets the standard `restricted`.
    account = {"runAsUser": uid, "runAsGroup": os.getgid(), "supplementalGroups": os.getgroups()}
    if uid:
        container["securityContext"] = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    pod = {
        "serviceAccountName": table.service_account,
        "securityContext": account,
        "shareProcessNamespace": True,  # As process 1, Python would ignore an early SIGTERM.
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": [
            {"name": "sweep", "persistentVolumeClaim": {"claimName": table.claim}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # The default holds only 64 MB.
        ],
    }
    return {**merged(pod, table.pod), "restartPolicy": restart}


def _preferences(name: str, request: Request, excluded: Sequence[str]) -> Manifest:
    """A node for each pod, and none that is bad. They are not required, since nodes may be few."""
    preferred = "preferredDuringSchedulingIgnoredDuringExecution"
    affinity: Manifest = {}
    if request.nodes > 1:
        siblings = {"matchLabels": {JOB_LABEL: name}}
        term = {"labelSelector": siblings, "topologyKey": "kubernetes.io/hostname"}
        affinity["podAntiAffinity"] = {preferred: [{"weight": 50, "podAffinityTerm": term}]}
    if excluded:
        others = [{"key": "metadata.name", "operator": "NotIn", "values": [n]} for n in excluded]
        avoiding = {"weight": 100, "preference": {"matchFields": others}}
        affinity["nodeAffinity"] = {preferred: [avoiding]}
    return affinity
