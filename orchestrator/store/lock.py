"""The lock that a pass holds: safe on NFS, and taken over from a dead holder.

The lock is a folder of numbered symbolic links, and the highest says who holds it. To take it
is to create the next number, which only one process can do. A link and its target are created
in one step, so no crash or full disk can leave an empty lock, as it can with a lock file.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.model.errors import SweepError
from orchestrator.store.files import names_in
from orchestrator.store.mounts import refuse_unsafe_mount

FREE = "free"
HEARTBEAT = 5.0  # Seconds between a holder's touches of its link.
LEASE = 60.0  # A holder that shows no heartbeat for this long counts as dead.
# A link's date may come from a wrong clock. So where the date is over a lease away from now, the
# link is still watched for this long, in which a live holder would touch it.
WATCH = 4 * HEARTBEAT
QUIET_WAIT = 3.0  # Seconds of waiting after which the user is told why.
_RELEASED = 0  # The date of a link whose holder could not make the next one.


class Busy(SweepError):
    """Another process has the lock."""


class Lease:
    def __init__(self, link: Path) -> None:
        self._link = link

    def confirm(self) -> None:
        """Raise if the lock was taken over, as happens to a process suspended past its lease."""
        if _highest(self._link.parent) != int(self._link.name):
            raise Busy("Another process took over this sweep's lock. Run the command again.")


class _Waiter:
    """Takes a holder on another host for dead once its link's date has stopped changing.

    Clocks need not agree. The date itself only decides how long the silence must last: `WATCH` if
    the date is over a lease away from this host's time, and otherwise `LEASE`.
    """

    def __init__(self) -> None:
        self.holder = "another process"
        self._heartbeat: tuple[Path, float] | None = None
        self._heard_at = 0.0

    def is_held(self, link: Path) -> bool:
        host, _, pid = str(link.readlink()).rpartition(":")
        if pid == FREE or (date := link.lstat().st_mtime) == _RELEASED:
            return False
        if host == os.uname().nodename and not _is_alive(int(pid)):
            return False
        self.holder = f"process {pid} on {host}"
        if self._heartbeat != (link, date):
            self._heartbeat, self._heard_at = (link, date), time.monotonic()
        silence = time.monotonic() - self._heard_at
        return silence < (WATCH if abs(time.time() - date) > LEASE else LEASE)


@contextmanager
def locked(folder: Path, patience: float = 5 * LEASE) -> Iterator[Lease]:
    refuse_unsafe_mount(folder)
    folder.mkdir(parents=True, exist_ok=True)
    link = _wait_for(folder, patience)
    released = threading.Event()
    heartbeat = threading.Thread(target=_beat, args=(link, released), daemon=True)
    heartbeat.start()
    try:
        yield Lease(link)
    finally:
        released.set()
        heartbeat.join()
        _release(link)


def _wait_for(folder: Path, patience: float) -> Path:
    waiter, began, told = _Waiter(), time.monotonic(), False
    while (link := _take(folder, waiter)) is None:
        waited = time.monotonic() - began
        if waited > patience:
            raise Busy(f"{folder}: {waiter.holder} still holds this lock. Try again later.")
        if waited > QUIET_WAIT and not told:
            told = True
            print(
                f"sweep: waiting for {waiter.holder}, which holds the lock {folder}. "
                f"If it has died, the lock is taken over within {LEASE:.0f} s.",
                file=sys.stderr,
            )
        time.sleep(0.05)
    return link


def _take(folder: Path, waiter: _Waiter) -> Path | None:
    top = _highest(folder)
    link = folder / str(top + 1)
    try:
        if top and waiter.is_held(folder / str(top)):
            return None
        link.symlink_to(f"{os.uname().nodename}:{os.getpid()}")
    except (FileExistsError, FileNotFoundError):
        return None
    except OSError as error:  # Python would name the link's target, which is no file.
        raise OSError(error.errno, error.strerror, str(folder)) from None
    if _highest(folder) != top + 1:  # Others used and removed this number in the meantime.
        return None
    for number in _numbers(folder):
        if number <= top:
            (folder / str(number)).unlink(missing_ok=True)
    return link


def _release(link: Path) -> None:
    try:
        link.with_name(str(int(link.name) + 1)).symlink_to(FREE)
    except OSError:  # On a full disk no link can be made, so expire the lease by backdating it.
        with suppress(OSError):
            os.utime(link, (_RELEASED, _RELEASED), follow_symlinks=False)


def _highest(folder: Path) -> int:
    return max(_numbers(folder), default=0)


def _numbers(folder: Path) -> list[int]:
    return [int(name) for name in names_in(folder) if name.isdecimal()]


def _is_alive(pid: int) -> bool:
    import psutil  # Only needed when the lock is contended.

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _beat(link: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT):
        with suppress(OSError):
            os.utime(link, follow_symlinks=False)
