"""A row's resources on Kubernetes, with all of `[kubernetes]` that shapes its pods."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from orchestrator.backends.kubernetes.manifests import merged, mounts_of
from orchestrator.backends.slurm.options import parse_signal
from orchestrator.backends.slurm.requests import amounts_in
from orchestrator.backends.tables import KubernetesTable, SlurmTable, Tables
from orchestrator.model.errors import InputError, RowError
from orchestrator.model.script import Request, Script

_REQUIRED = ("image", "claim", "mount")
_OF_THE_SWEEP = ("namespace", "max_queued", "gpus_per_node", "gpu_type_label")
_OF_SLURM = ("partition", "account", "qos", "constraint")


def spelt(table: KubernetesTable) -> tuple[str, ...]:
    """The keys that shape a pod, as a request and the keeper's options store them."""
    defaults = asdict(KubernetesTable())
    keys = (item for item in asdict(table).items() if item[0] not in _OF_THE_SWEEP)
    return tuple(f"{key}={json.dumps(value)}" for key, value in keys if value != defaults[key])


def table_in(words: Sequence[str]) -> KubernetesTable:
    keys = {key: json.loads(value) for key, _, value in (word.partition("=") for word in words)}
    return msgspec.convert(keys, KubernetesTable)


def check_table(table: KubernetesTable) -> None:
    if missing := [key for key in _REQUIRED if not getattr(table, key)]:
        raise InputError(
            f"[kubernetes] lacks {', '.join(missing)}. It needs the pods' `image`, a ReadWriteMany "
            "`claim` that holds this folder, and the `mount` at which pods and this machine see it."
        )
    if not Path(table.mount).is_absolute():
        raise InputError(f"[kubernetes] mount is {table.mount!r}. Write an absolute path.")
    if table.pod:
        _check_pod(table.pod)


def _check_pod(pod: Mapping[str, object]) -> None:
    """The API would drop a misspelt field without a word, and a misspelt limit with it."""
    from lightkube.models.core_v1 import PodSpec

    try:
        whole = merged({"containers": [{"name": "main"}]}, json.loads(json.dumps(pod)))
        known = PodSpec.from_dict(whole).to_dict()
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"[kubernetes] pod is not a pod's spec: {error}.") from None
    if field := next(_dropped(whole, known, "pod"), None):
        raise InputError(f"[kubernetes] {field} is not a field of a pod's spec. Correct it.")


def _dropped(given: object, kept: object, place: str) -> Iterator[str]:
    if isinstance(given, dict) and isinstance(kept, dict):
        for key, value in given.items():
            if key in kept:
                yield from _dropped(value, kept[key], f"{place}.{key}")
            else:
                yield f"{place}.{key}"
    elif isinstance(given, list) and isinstance(kept, list):
        for pair in zip(given, kept, strict=True):
            yield from _dropped(*pair, place)


def unused_keys(tables: Tables, resources: Collection[str]) -> list[str]:
    defaults = asdict(SlurmTable())
    keys = [f"slurm.{key}" for key, value in asdict(tables.slurm).items() if value != defaults[key]]
    return [*keys, *(name for name in _OF_SLURM if name in resources)]


def unshared_folders(table: KubernetesTable, folders: Collection[Path]) -> list[str]:
    """What a pod wrote outside its volumes would be lost with it."""
    mounts = mounts_of(table)
    for folder in folders:
        for path in (folder, Path(os.path.realpath(folder))):
            if not any(path.is_relative_to(mount) for mount in mounts):
                return [
                    f"pods cannot see {path}, since it is outside their mount {table.mount}. "
                    "Keep the sheet, the working folder and run_root below that."
                ]
    return []


class KubernetesRequests:
    def __init__(self, table: KubernetesTable, signal: str | int | None) -> None:
        self._table, self._signal = table, signal
        self._cached = cache(self._resolve)

    def resolve(self, asked: Mapping[str, str], script: Script | None = None) -> Request:
        if script and script.own:
            raise RowError(
                f"{script.template or 'its template'} is an sbatch script, which needs Slurm. "
                "Use `command`, or a built-in template such as torchrun."
            )
        if script and script.enter:
            raise RowError(
                "[container] starts a container inside a job, but a pod already is one. "
                'Set image = "" there, and name the image under [kubernetes].'
            )
        return self._cached(tuple(asked.items()))

    def faults(self, request: Request) -> list[str]:
        """Only an administrator may list nodes, so one that is too small shows later."""
        if request.gpu_share < 1:
            return [f"gpus is {request.gpus_used:g}, but a pod gets only whole GPUs. Use gpus 1."]
        return []

    def _resolve(self, pairs: tuple[tuple[str, str], ...]) -> Request:
        asked, table = dict(pairs), self._table
        request = amounts_in(asked, table.gpus_per_node)
        if request.gpus and "gpu_type" in asked:
            selector = {"nodeSelector": {table.gpu_type_label: asked["gpu_type"]}}
            table = replace(table, pod=merged(table.pod, selector))
        amounts = ("nodes", "gpus", "cpus", "mem_mb", "seconds")
        sizes = (f"{name}={value:.0f}" for name in amounts if (value := getattr(request, name)))
        return replace(
            request,
            queue=table.queue,
            native=(*sizes, *spelt(table)),
            signal=None if self._signal is None else parse_signal(str(self._signal)),
        )
