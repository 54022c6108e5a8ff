"""Measuring and deleting folders, without following a link.

What is to go is first renamed into a trash folder. So no half-deleted checkpoint looks whole, and
the slow part needs no lock.
"""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

TRASH = ".trash"


def lies_in(path: Path, root: Path) -> bool:
    """Whether the path exists below `root`, with no link on the way. `root` may be a link."""
    if not (path.is_relative_to(root) and os.path.lexists(path)):
        return False
    return Path(os.path.realpath(path)) == root.resolve() / path.relative_to(root)


def files_in(path: Path) -> Iterator[Path]:
    """Files and links, at any depth. What a live run deletes meanwhile is passed over."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            yield path
        else:
            for each in list(path.iterdir()):
                yield from files_in(each)


def linked_from(folders: Iterable[Path]) -> set[Path]:
    """What the links in these folders lead to, with each folder above it."""
    links = (file for folder in folders for file in files_in(folder) if file.is_symlink())
    return with_parents(Path(os.path.realpath(link)) for link in links)


def with_parents(paths: Iterable[Path]) -> set[Path]:
    return {each for path in paths for each in (path, *path.parents)}


def all_but(path: Path, spared: Collection[Path]) -> list[Path]:
    """The fewest paths that cover `path` less what is spared, which includes its parents."""
    if path not in spared:
        return [path]
    inside = path.iterdir() if path.is_dir() and not path.is_symlink() else ()
    return [part for each in sorted(inside) for part in all_but(each, spared)]


class FreedSpace:
    """Counts a file's bytes once all of its hard links are given, since only that frees them."""

    def __init__(self) -> None:
        self._links: Counter[tuple[int, int]] = Counter()

    def freed_by(self, paths: Iterable[Path]) -> int:
        freed = 0
        for file in (file for path in paths for file in files_in(path)):
            with suppress(FileNotFoundError):
                status = file.lstat()
                self._links[inode := (status.st_dev, status.st_ino)] += 1
                if self._links[inode] == status.st_nlink:
                    freed += status.st_size
        return freed


def discard(path: Path, root: Path) -> None:
    if path != root / TRASH:
        (root / TRASH).mkdir(exist_ok=True)
        path.rename(root / TRASH / f"{os.urandom(4).hex()}-{path.name}")


def empty_trash(root: Path) -> None:
    """It deletes all that it can before it raises."""
    shutil.rmtree(root / TRASH, ignore_errors=True)
    if os.path.lexists(root / TRASH):
        shutil.rmtree(root / TRASH)
