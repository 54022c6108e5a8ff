"""What all the rows that one command accepts run in: a folder, its code, and maybe a container."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.plan.config import SHARED_CONFIG, config_path
from orchestrator.plan.rows import Plan
from orchestrator.plan.scripts import git
from orchestrator.store.paths import Paths

if TYPE_CHECKING:  # Most sweeps have neither, and should not wait for the imports.
    from orchestrator.plan.scripts.containers import Container
    from orchestrator.plan.scripts.snapshot import CodeSnapshot


class Surroundings:
    """The code is looked at only when a row is frozen, and then once."""

    def __init__(self, plan: Plan, paths: Paths, workdir: Path, outputs: set[Path]) -> None:
        self.workdir = workdir
        self._config, self._sheet = plan.config, plan.sheet.path
        self._paths, self._outputs = paths, outputs

    @cached_property
    def commit(self) -> str | None:
        return git.commit(self.workdir, self._sheet)

    @cached_property
    def snapshot(self) -> CodeSnapshot | None:
        if not self._config.snapshot:
            return None
        from orchestrator.plan.scripts.snapshot import CodeSnapshot

        # The configs are frozen into the script, and an edit to one is no new code.
        left_out = self._outputs | {config_path(self._sheet), self._sheet.with_name(SHARED_CONFIG)}
        store, globs = self._paths.snapshots, self._config.snapshot_exclude
        return CodeSnapshot(self.workdir, store, left_out, globs)

    @cached_property
    def container(self) -> Container | None:
        if not self._config.container.is_used:
            return None
        from orchestrator.plan.scripts.containers import Container

        shared = [self.snapshot.root if self.snapshot else self.workdir, self._paths.home]
        return Container(self._config.container, self.workdir, self._config.env, shared)
