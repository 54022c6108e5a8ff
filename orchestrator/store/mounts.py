"""Refusing a mount on which one machine does not see what another has written."""

import errno
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

# The lock, the claims and the state rely on NFS asking its server whenever a file is opened.
UNSAFE_OPTION = "nocto"
CURE = (
    "Keep the sheet on another file system, or ask the administrators to mount this one without "
    f"{UNSAFE_OPTION}"
)


class UnsafeMount(OSError):
    def __str__(self) -> str:
        return str(self.strerror)


def refuse_unsafe_mount(folder: Path) -> None:
    point, kind, options = _mount_of(folder)
    if kind.startswith("nfs") and UNSAFE_OPTION in options:
        raise UnsafeMount(
            errno.ESTALE,
            f"{point} is mounted with the NFS option {UNSAFE_OPTION} on {os.uname().nodename}, "
            f"which hides other machines' writes, so a row could run twice. {CURE}",
        )


@cache
def _mount_of(folder: Path) -> tuple[Path, str, list[str]]:
    """The mount point, the type of its file system and its options. Only Linux lists them."""
    found, folder = (Path("/"), "", list[str]()), folder.resolve()
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
            _, spelt, kind, options, *_ = line.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), spelt)
            is_above = f"{folder}/".startswith(f"{point.rstrip('/')}/")
            if is_above and len(point) >= len(str(found[0])):
                found = Path(point), kind, options.split(",")
    return found
