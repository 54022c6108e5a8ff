"""Which of a sweep's run folders and pins a recorded path may lead into."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from glob import has_magic
from pathlib import Path, PurePath

from orchestrator.model.state import State
from orchestrator.store.paths import Paths


class RunReferences:
    """It answers with the keys of runs, and the paths of pins as the state keeps them."""

    def __init__(self, paths: Paths, state: State) -> None:
        pins = {run.branch.pin for run in state.runs.values() if run.branch and run.branch.pin}
        stored = {key: run.folder for key, run in state.runs.items()} | {pin: pin for pin in pins}
        folders = {owner: paths.located(folder) for owner, folder in stored.items()}
        self._by_real_path = {folder.resolve(): owner for owner, folder in folders.items()}
        self._owners: dict[Path, dict[str, str]] = {}  # By the folder above, and then by name.
        for owner, folder in folders.items():
            self._owners.setdefault(folder.parent, {})[folder.name] = owner
        self._roots = {root.resolve() for root in {folders[key].parent for key in state.runs}}
        self._of_path = cache(self._find)
        self.everything = frozenset(stored)

    def of(self, named: Iterable[str], workdir: Path) -> set[str]:
        """For a script that starts in `workdir`."""
        return set().union(*(self._of_path(path, workdir) for path in named))

    def names_the_root(self, named: Iterable[str], workdir: Path) -> bool:
        """Whether the script was given the folder that holds all the runs."""
        names = {root.name for root in self._roots}
        likely = (path for path in named if PurePath(path).name in names)
        return any(_real(path, workdir) in self._roots for path in likely)

    def _find(self, path: str, workdir: Path) -> set[str]:
        real = _real(path, workdir)
        found = {self._by_real_path[p] for p in (real, *real.parents) if p in self._by_real_path}
        return found.union(self._by_spelling(PurePath(path).parts))

    def _by_spelling(self, parts: tuple[str, ...]) -> Iterator[str]:
        """For a path that follows a `cd`, lies in a container, or has parts that are not known."""
        for place, part in enumerate(parts):
            top, above = ("*" if p in ("/", "..") else p for p in ("*", "*", *parts)[place:][:2])
            for root, owners in self._owners.items():
                # A name with a space in it is recorded from its last word.
                if not (fnmatchcase(root.name, above) or root.name.endswith(f" {above}")):
                    continue
                if part in owners:
                    yield owners[part]
                # A path such as $DIR/$FILE says nothing of where it lies.
                elif has_magic(part) and (
                    part.startswith("idx_") or above != "*" or top == root.parent.name
                ):
                    yield from (owners[name] for name in owners if fnmatchcase(name, part))


def _real(path: str, workdir: Path) -> Path:
    # Unlike Path's methods, os.path does not raise on an unknown ~user or a loop of links.
    return Path(os.path.realpath(workdir / os.path.expanduser(path)))  # noqa: PTH111
