"""A frozen copy of the code, in which jobs start in place of the working folder.

Only code is copied. Every other name is a link to the real thing, so relative paths still work.
"""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from orchestrator.plan.scripts.code_files import CROWDED, CodeFinder
from orchestrator.plan.scripts.git import ignored_folders, repository
from orchestrator.store.paths import STATE_FOLDER

LEVELS_ABOVE = 2  # So that ../data and ../../data lead where they did.

_UNLINKED = {"__pycache__", STATE_FOLDER}


class CodeSnapshot:
    """The code as it is now, held in memory so that what is saved is what was hashed."""

    def __init__(
        self, workdir: Path, store: Path, left_out: set[Path], globs: Sequence[str]
    ) -> None:
        self._workdir = workdir
        self.root = repository(workdir) or workdir
        files = CodeFinder(self.root, left_out | ignored_folders(self.root), globs).find()
        self._files = {path: (path.read_bytes(), os.access(path, os.X_OK)) for path in files}
        self._top = (self.root, *self.root.parents)[: LEVELS_ABOVE + 1][-1]
        self._folder = store / self._digest()

    @property
    def start(self) -> Path:
        """The working folder's counterpart."""
        return self._in(self._folder, self._workdir)

    @property
    def imports(self) -> Path | None:
        """Where the packages lie, if the code is a project that may be installed."""
        if not self._files.keys() & {self.root / "pyproject.toml", self.root / "setup.py"}:
            return None
        source = self.root / "src"
        has_source = any(source in path.parents for path in self._files)
        return self._in(self._folder, source if has_source else self.root)

    def save(self) -> None:
        """Code that was saved before only gains links, to the data that has appeared since."""
        if not self._folder.exists():
            draft = self._folder.with_name(".draft")  # The sweep's lock is held.
            shutil.rmtree(draft, ignore_errors=True)
            self._copy(draft)
            draft.rename(self._folder)
        leaves = {self._workdir, *(path.parent for path in self._files)}
        for folder in {each for leaf in leaves for each in (leaf, *leaf.parents)}:
            if folder.is_relative_to(self._top):
                self._link(folder)

    def _copy(self, draft: Path) -> None:
        self._in(draft, self._workdir).mkdir(parents=True)
        for path, (content, executable) in self._files.items():
            copy = self._in(draft, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            if executable:
                shutil.copymode(path, copy)

    def _link(self, folder: Path) -> None:
        mirror = self._in(self._folder, folder)
        most = None if folder.is_relative_to(self.root) else CROWDED  # Above it may be /home.
        with suppress(PermissionError), os.scandir(folder) as entries:
            names = {entry.name for entry in islice(entries, most)} - _UNLINKED
            for name in names - {path.name for path in mirror.iterdir()}:
                (mirror / name).symlink_to(folder / name)

    def _in(self, copy: Path, path: Path) -> Path:
        return copy / path.relative_to(self._top)

    def _digest(self) -> str:
        digest = hashlib.sha256(os.fsencode(self._workdir))
        for path, (content, executable) in sorted(self._files.items()):
            digest.update(b"\0%s\0%d\0%d\0" % (os.fsencode(path), executable, len(content)))
            digest.update(content)
        return digest.hexdigest()[:12]
