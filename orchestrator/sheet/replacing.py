"""Putting new bytes in place of a file that somebody else may be using."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.sheet.records import Delayed


def check_writable(path: Path) -> None:
    """Raises Delayed if a spreadsheet program has the file open, or it is read-only."""
    for name in {path, path.resolve()}:
        for lock in (f"~${name.name}", f".~lock.{name.name}#"):
            if name.with_name(lock).exists():
                program = "Excel" if lock.startswith("~") else "LibreOffice"
                raise Delayed(f"{path} is open in {program}. If it is not, delete {lock}.")
    # A rename would get past the file's own permissions, and root gets past os.access.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise Delayed(f"{path} is read-only.")


def replace_if_unchanged(path: Path, before: bytes, after: bytes) -> bool:
    """Replaces the content of `path`, unless it is no longer `before`."""
    target = path.resolve()
    if not _survives_a_rename(target):
        return _overwrite_if_unchanged(target, before, after)
    with _staged(target, after, like=target) as staged:
        check_writable(path)
        if target.read_bytes() != before:
            return False
        staged.replace(target)
    return True


def write_atomically(path: Path, data: bytes, *, like: Path) -> None:
    """Writes a file that is no more widely readable than `like`."""
    with _staged(path, data, like) as staged:
        staged.replace(path)


def _survives_a_rename(path: Path) -> bool:
    """Whether a new file could take this one's place with its links, owner and group."""
    status = path.stat()
    return status.st_nlink == 1 and _can_give_away(status) and os.access(path.parent, os.W_OK)


def _can_give_away(status: os.stat_result) -> bool:
    groups = {os.getegid(), *os.getgroups()}
    return os.geteuid() == 0 or (status.st_uid == os.geteuid() and status.st_gid in groups)


@contextmanager
def _staged(path: Path, data: bytes, like: Path) -> Iterator[Path]:
    staged = path.with_name(f".sweep-{os.urandom(6).hex()}.tmp")
    try:
        with staged.open("xb") as file:
            if _can_give_away(status := like.stat()):
                os.chown(staged, status.st_uid, status.st_gid)
            shutil.copystat(like, staged)  # Before the write, which must move the file's time.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _overwrite_if_unchanged(path: Path, before: bytes, after: bytes) -> bool:
    with path.open("r+b") as file:
        if file.read() != before:
            return False
        try:
            # Growing first means that a full disk shows before any old byte is touched.
            _write_at(file.fileno(), after[len(before) :], len(before))
        except OSError:
            file.truncate(len(before))
            raise
        _write_at(file.fileno(), after[: len(before)], 0)
        file.truncate(len(after))
    return True


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)
    os.fsync(descriptor)
