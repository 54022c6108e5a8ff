"""The lock that a pass holds: safe on NFS, and taken over from a dead holder.

The lock is a folder of numbered symbolic links, and the highest says who holds it. To take it
is to create the next number, which only one process can do. A link and its target are created
in one step, so no crash or full disk can leave an empty lock, as it can with a lock file.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.model.errors import SweepError
from orchestrator.store.files import names_in

FREE = "free"
LEASE = 60.0  # A holder on another host counts as dead this long after its last heartbeat.


class Busy(SweepError):
    """Another process has the lock."""


class Lease:
    def __init__(self, link: Path) -> None:
        self._link = link

    def confirm(self) -> None:
        """Raise if the lock was taken over, as happens to a process suspended past its lease."""
        if _highest(self._link.parent) != int(self._link.name):
            raise Busy("Another process took over this sweep's lock. Run the command again.")


@contextmanager
def locked(folder: Path, patience: float = 5 * LEASE) -> Iterator[Lease]:
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience
    while (link := _take(folder)) is None:
        if time.monotonic() > deadline:
            raise Busy(f"Another process still holds the lock {folder}. Try again later.")
        time.sleep(0.05)
    released = threading.Event()
    heartbeat = threading.Thread(target=_beat, args=(link, released), daemon=True)
    heartbeat.start()
    try:
        yield Lease(link)
    finally:
        released.set()
        heartbeat.join()
        _release(link)


def _take(folder: Path) -> Path | None:
    top = _highest(folder)
    link = folder / str(top + 1)
    try:
        if top and _is_held(folder / str(top)):
            return None
        link.symlink_to(f"{os.uname().nodename}:{os.getpid()}")
    except (FileExistsError, FileNotFoundError):
        return None
    if _highest(folder) != top + 1:  # Others used and removed this number in the meantime.
        return None
    for name in names_in(folder):
        if int(name) <= top:
            (folder / name).unlink(missing_ok=True)
    return link


def _release(link: Path) -> None:
    try:
        link.with_name(str(int(link.name) + 1)).symlink_to(FREE)
    except OSError:  # On a full disk no link can be made, so expire the lease by backdating it.
        with suppress(OSError):
            os.utime(link, (0, 0), follow_symlinks=False)


def _highest(folder: Path) -> int:
    return max(map(int, names_in(folder)), default=0)


def _is_held(link: Path) -> bool:
    host, _, pid = str(link.readlink()).rpartition(":")
    if pid == FREE or time.time() - link.lstat().st_mtime > LEASE:
        return False
    return host != os.uname().nodename or _is_alive(int(pid))


def _is_alive(pid: int) -> bool:
    import psutil  # Only needed when the lock is contended.

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _beat(link: Path, released: threading.Event) -> None:
    while not released.wait(LEASE / 12):
        with suppress(OSError):
            os.utime(link, follow_symlinks=False)
