"""The NVIDIA GPUs of this machine, and how CUDA_VISIBLE_DEVICES names them."""

import os
import re
import subprocess
from itertools import takewhile
from typing import NamedTuple

_TIMEOUT = 30  # Seconds. A broken driver can make nvidia-smi hang.
_GPU = r"GPU (\d+): (.+) \(UUID: (\S+)\)"
_MIG = r" +MIG (\S+) +Device +\d+: \(UUID: (\S+)\)"


class Device(NamedTuple):
    """A whole GPU, or one MIG instance of a GPU."""

    name: str
    uuid: str
    number: str | None  # nvidia-smi's index. A MIG instance has none of its own.


def devices() -> list[Device]:
    """What nvidia-smi lists. It ignores CUDA_VISIBLE_DEVICES, but cgroups hide GPUs from it."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_TIMEOUT, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    found: list[Device] = []
    card = None
    for line in map(str.rstrip, listing.splitlines()):
        if gpu := re.fullmatch(_GPU, line):
            card = Device(gpu[2], gpu[3], gpu[1])
            found.append(card)
        elif card and (mig := re.fullmatch(_MIG, line)):
            if card in found:  # A GPU that is split can be used only through its instances.
                found.remove(card)
            found.append(Device(f"{card.name} MIG {mig[1]}", mig[2], None))
    return found


def visible_ids() -> list[str] | None:
    """The indexes or UUIDs in CUDA_VISIBLE_DEVICES, or None if it is not set."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return None
    ids = filter(None, visible.replace(" ", "").split(","))
    return list(takewhile(lambda each: each != "-1", ids))  # CUDA reads no further than a -1.


def device_with(gpu_id: str, among: list[Device]) -> Device | None:
    """The device with this index or UUID. CUDA also takes the unique beginning of a UUID."""
    found = [each for each in among if each.number == gpu_id or each.uuid.startswith(gpu_id)]
    return found[0] if len(found) == 1 else None
