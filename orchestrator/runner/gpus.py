"""Which kind of GPU this job has, on a node that may hold several kinds."""

import os

from orchestrator.backends.nvidia import device_with, devices, visible_ids


def gpu_name() -> str | None:
    """The name of the job's GPUs on this node. None if they differ, or if that cannot be told.

    It waits for nvidia-smi, which can take seconds.
    """
    listed, ids = devices(), visible_ids()
    names: set[str | None] = {device.name for device in listed}
    if ids == []:
        return None
    if ids and len(names) > 1:
        # By default CUDA numbers unlike GPUs by their speed, and nvidia-smi by their bus.
        numbered_alike = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if not numbered_alike and any(each.isdecimal() for each in ids):
            return None
        own = (device_with(each, listed) for each in ids)
        names = {device.name if device else None for device in own}
    return names.pop() if len(names) == 1 else None
