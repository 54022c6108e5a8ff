"""Listing, linking and copying a file or a folder of files that another program may be writing."""

import errno
import os
import shutil
import stat
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

_TAIL = 4096  # Bytes.
_SECOND = 10**9  # Nanoseconds.
_FILES_AT_ONCE = 8  # One stream does not fill the link to a parallel file system.
_TEMPORARY = ".copy-"
_NO_HARD_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP)


class Stamp(Struct, frozen=True, array_like=True):
    """What tells one version of a file from another, without reading all of it."""

    size: int
    mtime_ns: int
    tail: int  # The checksum of its last bytes.

    def has_time_of(self, other: "Stamp") -> bool:
        """A copy on Lustre keeps only the whole seconds of its original's time."""
        earlier, later = sorted((self.mtime_ns, other.mtime_ns))
        return earlier in (later, later - later % _SECOND)

    def matches(self, other: "Stamp | None") -> bool:
        if other is None:
            return False
        return (self.size, self.tail) == (other.size, other.tail) and self.has_time_of(other)


class Tree(Struct, frozen=True):
    """A listing, by relative path. The top is named ".", whether it is a folder or a file."""

    files: dict[str, Stamp] = {}
    folders: list[str] = []
    changed_at: float = 0  # When a file was last written, added or removed.

    def lacking_in(self, other: "Tree") -> list[str]:
        """The files that the other tree does not have in the same version."""
        return [
            name for name, each in self.files.items() if not each.matches(other.files.get(name))
        ]


def scan(top: Path) -> Tree:
    """Symbolic links are followed. What is deleted meanwhile, or never existed, is left out."""
    files, folders, times = {}, [], [0.0]
    names = ["."]
    for name in names:
        with suppress(FileNotFoundError):
            # NFS asks its server for a file's size when the file is opened, but not for a stat.
            descriptor = os.open(top / name, os.O_RDONLY | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if stat.S_ISDIR(status.st_mode):
                    inside = os.listdir(descriptor)  # noqa: PTH208 (it is open already)
                    names += (str(Path(name, each)) for each in inside)
                    folders.append(name)
                elif stat.S_ISREG(status.st_mode):
                    tail = _tail(descriptor, status.st_size)
                    files[name] = Stamp(status.st_size, status.st_mtime_ns, tail)
                times.append(status.st_mtime)
            finally:
                os.close(descriptor)
    return Tree(files, folders, max(times))


def was_appended_to(file: Path, before: Stamp) -> bool:
    """Whether the file is longer than it was, and still has its former end in the same place."""
    with file.open("rb") as opened:
        is_longer = os.fstat(opened.fileno()).st_size > before.size
        return is_longer and _tail(opened.fileno(), before.size) == before.tail


def link_tree(source: Path, target: Path, tree: Tree) -> None:
    """Make `target` hold exactly the tree, as hard links, or as copies where there can be none."""
    _mirror(source, target, tree, _link)


def copy_tree(source: Path, target: Path, tree: Tree) -> None:
    """Make `target` hold exactly the tree, as copies. An interrupted call is resumed."""
    _mirror(source, target, tree, _copy)
    replace_links(target, tree)


def replace_links(top: Path, tree: Tree) -> None:
    """Put a copy in the place of each file that has another hard link."""
    linked = [name for name in tree.files if (top / name).stat().st_nlink > 1]
    if not linked:
        return
    for leftover in top.parent.glob(f"{_TEMPORARY}*"):
        leftover.unlink(missing_ok=True)
    for name in linked:
        _place(top / name, top / name, tree.files[name], _copy, top.parent)


_Duplicate = Callable[[Path, Path, Stamp], None]


def _mirror(source: Path, target: Path, tree: Tree, duplicate: _Duplicate) -> None:
    def place(name: str) -> None:
        _place(source / name, target / name, tree.files[name], duplicate, target.parent)

    present = scan(target)
    for name in present.files.keys() - tree.files.keys():
        (target / name).unlink(missing_ok=True)
    for name in set(present.folders) - set(tree.folders):
        shutil.rmtree(target / name, ignore_errors=True)
    for folder in (target.parent, *(target / name for name in tree.folders)):
        folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(place, tree.lacking_in(present)))


def _place(source: Path, target: Path, stamp: Stamp, duplicate: _Duplicate, beside: Path) -> None:
    """The file appears whole or not at all, so several processes may do this at once."""
    temporary = beside / f"{_TEMPORARY}{os.urandom(4).hex()}"
    try:
        duplicate(source, temporary, stamp)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _link(source: Path, target: Path, stamp: Stamp) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        _copy(source, target, stamp)


def _copy(source: Path, target: Path, stamp: Stamp) -> None:
    """Raises OSError unless the source is the stamp's version from the first byte to the last."""
    _require_version(source, stamp)
    with source.open("rb", buffering=0) as reading, target.open("xb") as writing:
        # The kernel makes this a reflink, or a copy within the NFS server, where it can. Where it
        # refuses, or macOS lacks the call, the rest goes through this process.
        with suppress(OSError, AttributeError):
            while os.copy_file_range(reading.fileno(), writing.fileno(), 1 << 30):
                pass
        shutil.copyfileobj(reading, writing, 1 << 20)
        writing.flush()
        os.fsync(writing.fileno())
    shutil.copymode(source, target)
    os.utime(target, ns=(stamp.mtime_ns, stamp.mtime_ns))
    _require_version(source, stamp)


def _require_version(file: Path, stamp: Stamp) -> None:
    if not stamp.matches(scan(file).files.get(".")):
        raise OSError(errno.ESTALE, "it changed while it was being copied", str(file))


def _tail(descriptor: int, size: int) -> int:
    return zlib.crc32(os.pread(descriptor, min(size, _TAIL), max(0, size - _TAIL)))
