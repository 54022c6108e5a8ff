"""The ordinary users that tests act as, and the mounts that they need.

Every mount is made in a mount namespace of this process and its children. So the rest of the
machine sees none, no permission changes on disk, and a test run that is killed leaves none behind.
"""

import ctypes
import errno
import functools
import os
import pwd
import stat
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

# `install-packages` creates both, in one group.
USER = "sweep-user"
COLLEAGUE = "sweep-colleague"
CLONE_NEWNS = 0x20000  # From <sched.h>. Python has `os.unshare` only from 3.12.


def obstacle() -> str | None:
    """Why tests cannot act as these users here, if they cannot."""
    if not {USER, COLLEAGUE} <= {account.pw_name for account in pwd.getpwall()}:
        return f"there is no {USER} or no {COLLEAGUE}, which `make test` creates"
    return mount_obstacle()


def as_user(name: str | None) -> dict[str, Any]:
    """The arguments that make `subprocess.Popen` run its command as this user."""
    if name is None or name == "root":
        return {}
    return {"user": name, "group": pwd.getpwnam(name).pw_gid, "extra_groups": []}


def hand_over(folder: Path, name: str = USER) -> None:
    """Give the user whatever root has made in the folder, as if the user had made it."""
    account = pwd.getpwnam(name)
    if folder.stat().st_uid == 0:
        folder.chmod(folder.stat().st_mode | 0o055)  # pytest's folders are closed to a colleague.
    inside = (Path(top, entry) for top, dirs, files in os.walk(folder) for entry in dirs + files)
    for path in [folder, *inside]:
        with suppress(OSError):  # A job may have removed it, or its disk may be read-only.
            if path.lstat().st_uid == 0:
                os.lchown(path, account.pw_uid, account.pw_gid)


def closed_above(path: Path) -> list[Path]:
    """The folders on the way to the path that an ordinary user cannot enter, outermost first."""
    folders = filter(Path.exists, reversed(path.parents))
    return [folder for folder in folders if not folder.stat().st_mode & stat.S_IXOTH]


@functools.cache
def mount_obstacle() -> str | None:
    """Move this process to a mount namespace of its own, or say why that cannot be done."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS):
        return f"mounting is not allowed here ({os.strerror(ctypes.get_errno())})"
    _mount("--make-rslave", "/")
    return None


@contextmanager
def reachable(paths: Iterable[Path]) -> Iterator[None]:
    """Let ordinary users reach these paths, though they lie in a closed folder such as /root."""
    wanted = {form for path in paths for form in (path, path.resolve())}
    with ExitStack() as stack:
        for folder in sorted({folder for path in wanted for folder in closed_above(path)}):
            below = (path.relative_to(folder) for path in wanted if folder in path.parents)
            _cover(folder, {path.parts[0] for path in below})
            stack.callback(_unmount, folder)
        yield


def _cover(folder: Path, shown: set[str]) -> None:
    """Mount an open folder over a closed one. Only root can follow the entries not `shown`."""
    # Not a TemporaryDirectory: after an error, its clean-up would delete through the mounts.
    cover = Path(tempfile.mkdtemp(dir="/tmp"))
    _mount("-t", "tmpfs", "-o", "mode=755", "cover", cover)
    (cover / ".closed").mkdir()
    _mount("--rbind", folder, cover / ".closed")
    for entry in folder.iterdir():
        stand_in = cover / entry.name
        if entry.name in shown:
            stand_in.mkdir() if entry.is_dir() else stand_in.touch()
            _mount("--rbind", entry, stand_in)
        else:
            stand_in.symlink_to(Path(".closed", entry.name))
    _mount("--move", cover, folder)
    cover.rmdir()


class SmallDisk:
    """An empty file system in memory, mounted on `folder`, which a test can fill."""

    def __init__(self, folder: Path, megabytes: int = 8, inodes: int = 2000) -> None:
        self.folder = folder
        self._filler = folder / ".filler"
        folder.mkdir(parents=True, exist_ok=True)
        _mount("-t", "tmpfs", "-o", f"size={megabytes}m,nr_inodes={inodes}", "small", folder)

    def fill(self) -> None:
        """Take all the space. A file can still grow to the end of its last page."""
        self._filler.mkdir(exist_ok=True)
        with _until_full(), (self._filler / "space").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(65536))

    def use_up_inodes(self) -> None:
        with _until_full():
            self._filler.mkdir(exist_ok=True)
            while True:
                os.close(tempfile.mkstemp(dir=self._filler)[0])

    def free(self) -> None:
        for file in self._filler.iterdir():
            file.unlink()

    def close(self) -> None:
        _unmount(self.folder)


@contextmanager
def _until_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def _mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def _unmount(folder: Path) -> None:
    subprocess.run(["umount", "--no-mtab", "--lazy", folder], check=True)
