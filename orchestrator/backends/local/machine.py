"""What this machine has, and handing out its GPUs."""

import fcntl
import os
import re
import shutil
import subprocess
from pathlib import Path

from orchestrator.records.site import Partition, Site


def local_site() -> Site:
    host = os.uname().nodename
    machine = Partition(nodes=(host,), cpus=cpu_count(), gpus=len(gpu_ids()), mem_mb=0)
    return Site("local", host, {host: machine}, default_partition=host)


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_ids() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [gpu for gpu in visible.replace(" ", "").split(",") if gpu and gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return re.findall(r"^GPU (\d+):", listing.stdout, re.MULTILINE)


def reserve_gpus(gpus: list[str], wanted: int) -> dict[str, int] | None:
    """Lock free GPUs against all of this user's sweeps, or none if there are too few.

    The locks are open files on the machine's own disk. The runner inherits them, so they last
    exactly as long as it does.
    """
    folder = Path(f"/tmp/sweep-gpus-{os.getuid()}")
    held: dict[str, int] = {}
    for gpu in gpus:
        if len(held) == wanted:
            break
        folder.mkdir(exist_ok=True)
        descriptor = os.open(folder / gpu.replace("/", "-"), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW)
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
