"""This machine's CPUs and GPUs, and the locks by which sweeps share the GPUs."""

import fcntl
import os
from functools import cache
from pathlib import Path

from orchestrator.backends.nvidia import device_with, devices, visible_ids
from orchestrator.model.site import Partition, Site


def local_site() -> Site:
    host = os.uname().nodename
    machine = Partition(nodes=(host,), cpus=cpu_count(), gpus=len(gpu_ids()), mem_mb=0)
    return Site("local", host, {host: machine}, default_partition=host)


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_ids() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := visible_ids()) is not None:
        return visible
    listed = devices()
    # CUDA may number unlike GPUs in another order than nvidia-smi, so those go by their UUIDs.
    are_alike = len({device.name for device in listed}) == 1
    return [device.number if are_alike and device.number else device.uuid for device in listed]


@cache
def _lock_name(gpu: str) -> str:
    """One name for a GPU, since one sweep may know it by its index and another by its UUID."""
    device = device_with(gpu, devices()) if gpu.startswith(("GPU-", "MIG-")) else None
    name = (device.number or device.uuid) if device else gpu
    return name.replace("/", "-")


def _locks_of(uid: int) -> Path:
    return Path(f"/tmp/sweep-gpus-{uid}")


def is_used_by(uid: int, gpu: str) -> bool:
    """Whether that user's sweeps have the GPU. A lock that cannot be read counts as held."""
    try:
        with (_locks_of(uid) / _lock_name(gpu)).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def reserve_gpus(gpus: list[str], wanted: int) -> dict[str, int] | None:
    """Lock free GPUs against all of this user's sweeps, or none if there are too few.

    The locks are open files on the machine's own disk. The runner inherits them, so they last
    exactly as long as it does.
    """
    folder = _locks_of(os.getuid())
    held: dict[str, int] = {}
    for gpu in gpus:
        if len(held) == wanted:
            break
        folder.mkdir(exist_ok=True)
        descriptor = os.open(folder / _lock_name(gpu), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held[gpu] = descriptor
        except BlockingIOError:
            os.close(descriptor)
    if len(held) == wanted:
        return held
    for descriptor in held.values():
        os.close(descriptor)
    return None
