"""Keeping a sweep's files out of git, and from those who may not read its sheet and config."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.model.state import State
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths, ignore_claimed_folder, ignore_in_git, sources_of
from orchestrator.store.readers import Readers, readers_of, restrict


def keep_private(paths: Paths, state: State | None) -> None:
    """Also mends a sweep of an earlier release, or one whose config is no longer public."""
    if state and state.uid != os.getuid():
        return
    ignore_in_git(paths.home.parent)
    if state:
        with suppress(OSError):  # A sweep on a read-only disk can still be looked at.
            _keep_copies_private(paths, state)


def _keep_copies_private(paths: Paths, state: State) -> None:
    roots = {run.folder.rpartition("/")[0] for run in state.runs.values()}
    for folder in (state.logs, *roots):
        ignore_claimed_folder(paths.located(folder))
    readers = readers_of(*sources_of(paths.located(state.sheet)))
    if not readers.everyone:
        made_from_it = paths.history, paths.google, paths.remote, paths.settled_rows
        for copy in (*paths.home.glob("state.*"), *made_from_it):
            restrict(copy, readers)
        restrict(paths.backup(Path(state.sheet)), readers_of(paths.located(state.sheet)))
        _restrict_scripts(paths, readers)


def follow_sources(paths: Paths, sheet: Path, templates: Sequence[Path]) -> Readers:
    """Who may read the scripts that are frozen now.

    The state is opened to those who have been let into the sheet and config since its last write.
    Older scripts are never opened, since they may hold what was removed before the others came in.
    """
    of_state = readers_of(*sources_of(sheet))
    if readers_of(paths.state) & of_state != of_state:
        replace_file(paths.state, paths.state.read_bytes(), of_state)
    of_scripts = readers_of(*sources_of(sheet), *templates)
    _restrict_scripts(paths, of_scripts)
    return of_scripts


def _restrict_scripts(paths: Paths, readers: Readers) -> None:
    """Tickets, scripts and marks are many, so they are listed only if a `.jsonl` was too open."""
    were_too_open = [restrict(file, readers) for file in paths.scripts.glob("*.jsonl")]
    if any(were_too_open):
        for pattern in ("tickets/*", "attempts/*/*.sh", "attempts/*/*.marks"):
            for file in paths.home.glob(pattern):
                restrict(file, readers)
