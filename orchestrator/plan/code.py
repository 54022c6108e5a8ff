"""Today's code, as a command freezes it."""

import hashlib
import os
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from orchestrator.config.file import SHARED_CONFIG
from orchestrator.model.script import Code
from orchestrator.model.state import State
from orchestrator.plan.code_files import (
    SETTINGS,
    SETTINGS_FOLDERS,
    SOURCE,
    CodeFinder,
    TooLargeError,
)
from orchestrator.plan.rows import Plan
from orchestrator.store import git
from orchestrator.store.paths import Paths
from orchestrator.store.snapshots import CodeFile, files_of, save_snapshot


class Project:
    """The files are held in memory, so that what is saved is what was hashed."""

    def __init__(self, paths: Paths, state: State, plan: Plan, outputs: Collection[Path]) -> None:
        self._paths, self._state, self._plan, self._outputs = paths, state, plan, outputs
        workdir = paths.located(state.workdir)
        repository = git.repository(workdir)
        self._root = repository or workdir
        self._commit = git.head(repository) if repository else None
        self.warning: str | None = None

    @cached_property
    def code(self) -> Code | None:
        """None if it is not frozen. A project that is too large runs as it is, with a warning."""
        config = self._plan.config
        if config.snapshot is False:
            return None
        try:
            digest = _digest(self.files)
        except TooLargeError as error:
            if config.snapshot:
                raise
            self.warning = f"{error} Until then, an edit reaches queued rows."
            return None
        version = [self._commit, None if self._is_as_committed else digest]
        root = os.path.relpath(self._root, self._paths.base)
        return Code("+".join(filter(None, version)), digest, root, bool(config.snapshot))

    def save(self) -> None:
        if self.code:
            save_snapshot(self._paths, self.code.digest, self._root, self.files)

    @cached_property
    def files(self) -> dict[str, CodeFile]:
        """By their paths below the root."""
        beside = self._plan.sheet.path.parent
        rendered = {beside / name for name in (SHARED_CONFIG, *self._plan.library.files)}
        left_out = {*rendered, *self._outputs, *git.ignored_folders(self._root)}
        found = CodeFinder(self._root, left_out, self._plan.config.snapshot_exclude).find()
        files = {}
        for path in sorted(found):
            with suppress(OSError):  # A job could not read it either.
                facts = path.stat()
                if not self._is_an_output(path, facts.st_mtime):
                    file = CodeFile(path.read_bytes(), stat.S_IMODE(facts.st_mode), facts.st_mtime)
                    files[str(path.relative_to(self._root))] = file
        return files

    def _is_an_output(self, path: Path, mtime: float) -> bool:
        """A row may write JSON or YAML too. Frozen, it would later be served in its old state.

        So a file of that kind that has appeared since the first attempt began needs some sign of
        being settings: git has it, or it lies in a folder for settings, or the sweep names it.
        """
        if path.suffix.lower() not in SETTINGS or mtime < self._first_attempt_at:
            return False
        relative = path.relative_to(self._root)
        is_known = path in self._committed or str(relative) in self._frozen_before
        return not (is_known or SETTINGS_FOLDERS & {*relative.parts} or path.name in self._words)

    @cached_property
    def _first_attempt_at(self) -> float:
        runs = self._state.runs.values()
        return min((run.attempts[0].started for run in runs if run.attempts), default=float("inf"))

    @cached_property
    def _frozen_before(self) -> set[str]:
        latest = next((run.code for run in reversed(self._state.runs.values()) if run.code), None)
        with suppress(OSError):
            return {name for name, _ in files_of(self._paths, latest.digest)} if latest else set()
        return set()

    @cached_property
    def _words(self) -> str:
        """All that the sheet, the config and the user's templates say."""
        plan = self._plan
        cells = {cell.text for row in plan.rows for cell in row.cells.values()}
        templates = map(plan.library.source, plan.library.files)
        return "\n".join([repr(plan.config), *cells, *templates])

    @cached_property
    def _committed(self) -> dict[Path, str]:
        return git.committed_files(self._root, self._commit) if self._commit else {}

    @property
    def _is_as_committed(self) -> bool:
        committed = self._committed
        sources = (path for path in committed if path.suffix.lower() in SOURCE)
        frozen = {self._root / name: file.content for name, file in self.files.items()}
        return (
            bool(self._commit)
            and all(path in frozen or path.exists() for path in sources)
            and all(
                path in committed and git.has_id(content, committed[path])
                for path, content in frozen.items()
            )
        )


def _digest(files: Mapping[str, CodeFile]) -> str:
    digest = hashlib.sha256()
    for name, file in files.items():
        is_executable = bool(file.mode & stat.S_IXUSR)
        digest.update(b"\0%s\0%d\0%d\0" % (os.fsencode(name), is_executable, len(file.content)))
        digest.update(file.content)
    return digest.hexdigest()[:12]
