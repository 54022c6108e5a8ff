"""Who may read a file, so that no copy is more readable than its sources."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

_ACL = "system.posix_acl_access"


class Readers(NamedTuple):
    """Those besides its owner who may read a file."""

    everyone: bool = False
    group: int | None = None
    acl: bytes = b""  # A POSIX access list. It decides whether the `group` itself may read.

    def __and__(self, other: "Readers") -> "Readers":
        if self.everyone or other.everyone:
            return other if self.everyone else self
        return self if self == other else OWNER


EVERYONE, OWNER = Readers(everyone=True), Readers()


def readers_of(first: Path, *others: Path) -> Readers:
    """Those who may read all of these files, among those who can enter the folder of the first.

    A file that does not exist keeps nobody out.
    """
    found = []
    for path in (first, *others):
        with suppress(FileNotFoundError):
            found.append(_allowed(path, stat.S_IROTH))
            if path.parent != first.parent or path.is_symlink():
                way = set(path.resolve().parents) - set((first.parent.resolve() / "_").parents)
                gates = (_allowed(folder, stat.S_IXOTH) for folder in way)
                found += (OWNER if gate.acl else gate for gate in gates)
    return reduce(Readers.__and__, found, EVERYONE)


def _allowed(path: Path, bit_for_others: int) -> Readers:
    status = path.stat()
    if not status.st_mode & bit_for_others << 3:
        return OWNER
    if status.st_mode & bit_for_others:
        return EVERYONE
    try:
        return Readers(group=status.st_gid, acl=os.getxattr(path, _ACL))
    except (OSError, AttributeError):  # It has no access list. On macOS, Python has no getxattr.
        return Readers(group=status.st_gid)


def open_for(path: Path, flags: int, readers: Readers) -> int:
    """Create a file that only `readers` can ever have opened. Returns its descriptor."""
    descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666 if readers.everyone else 0o600)
    if readers.group is not None:
        _admit_group(path, readers)
    return descriptor


def _admit_group(path: Path, readers: Readers) -> None:
    """The file stays its owner's alone if it cannot be given to that group."""
    assert readers.group is not None
    with suppress(OSError, AttributeError):
        os.removexattr(path, _ACL)  # A new file inherits its folder's default list.
    with suppress(OSError):
        own = path.stat().st_mode & stat.S_IRWXU
        os.chown(path, -1, readers.group)
        if readers.acl:
            os.setxattr(path, _ACL, readers.acl)
        path.chmod(own | (path.stat().st_mode & stat.S_IRWXG if readers.acl else stat.S_IRGRP))


def restrict(path: Path, readers: Readers) -> bool:
    """Shut out those of a file's readers who are not among `readers`. True if there were any."""
    if readers.everyone:
        return False
    with suppress(FileNotFoundError, PermissionError):  # A colleague's file is theirs to close.
        now = _allowed(path, stat.S_IROTH)
        if (wanted := now & readers) != now:
            path.chmod(path.stat().st_mode & stat.S_IRWXU)
            if wanted.group is not None:
                _admit_group(path, wanted)
            return True
    return False


@contextmanager
def written_for(path: Path, readers: Readers) -> Iterator[None]:
    """For a file that the block writes in place. It is closed to others before it has content."""
    is_new = not (readers.everyone or os.path.lexists(path))
    if is_new:
        os.close(open_for(path, os.O_WRONLY, readers))
    elif path.is_file():
        restrict(path, readers)
    try:
        yield
    except BaseException:
        if is_new:
            path.unlink(missing_ok=True)
        raise
