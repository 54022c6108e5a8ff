"""Rendering a node's script and request, and gathering the scripts that one command freezes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.model.errors import InputError, RowError
from orchestrator.model.script import Request, Script, ScriptRef
from orchestrator.model.state import Run, State, run_key
from orchestrator.plan.code import Project
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match
from orchestrator.render.script import Folders, RenderedRow, Renderer
from orchestrator.store.attempts import ScriptFile, load_script
from orchestrator.store.paths import Paths, own_folder

if TYPE_CHECKING:
    from orchestrator.render.branches import Branching
    from orchestrator.render.stages import StageRenderer


class Freezer:
    """It reads the disk, and writes nothing. The command saves its `scripts` and `project`."""

    def __init__(self, paths: Paths, state: State, plan: Plan, scratch: Path | None = None) -> None:
        """With `scratch`, a branch finds its pin there, and a container mounts that folder."""
        self._paths, self._state, self._plan = paths, state, plan
        workdir = paths.located(state.workdir)
        self.root = own_folder(workdir / _run_root(plan), paths.name, state.id)
        self._stored_root = paths.stored(self.root)
        self._folders = Folders(workdir, self.root, paths.located(state.logs), scratch)
        self._site = state.site
        self._renderer = Renderer(plan, self._site, paths, self._folders, plan.config)
        self._stage_renderer = cache(self._new_stage_renderer)
        self.scripts = ScriptFile()
        self._known: dict[ScriptRef, Script] = {}

    @cached_property
    def project(self) -> Project:
        outputs = self._folders.runs.parent, self._folders.logs
        return Project(self._paths, self._state, self._plan, outputs)

    def freeze(self, script: Script) -> ScriptRef:
        self._known[ref := self.scripts.add(script)] = script
        return ref

    def script_of(self, run: Run) -> Script:
        if run.script not in self._known:
            self._known[run.script] = load_script(self._paths, run.script)
        return self._known[run.script]

    def folder(self, idx: int, number: int, stage: str) -> str:
        """As the state keeps it."""
        return f"{self._stored_root}/{run_key(idx, number, stage)}"

    def render(
        self, match: Match, folder: str, run: Run | None, halved: Mapping[str, int] = {}
    ) -> RenderedRow:
        """The node as it would be frozen now, for `run` or else for a new run."""
        folder = self._paths.located_text(folder)
        try:
            if match.node.stage:
                return self._render_stage(match, folder)
            return self._renderer.render(
                match.node.row, folder, self._branching(match, run), halved
            )
        except RowError as error:
            return RenderedRow(None, Request(), [str(error)])

    def _branching(self, match: Match, run: Run | None) -> Branching | None:
        plan, row = self._plan, match.node.row
        if not plan.config.branch.is_used:
            return None
        from orchestrator.render.branches import Branching, Origin

        origin = None
        for parent in match.followed:
            theirs = _current_run(parent)
            if theirs.imported:
                raise RowError(f"its parent, row {theirs.idx}, was imported and has no checkpoint.")
            origin = Origin(parent.node.row, theirs, self.script_of(theirs))
        branches = plan.branches.get(row.idx)
        asked = (each.inputs.get("branch.step", "") for each in branches or ())
        steps = tuple({int(each) for each in asked if each.isdecimal()}) if branches else None
        # A template may choose the schedule and the saves by these, so they stay once it has begun.
        if run and run.attempts:
            steps = self.script_of(run).branch_steps
        return Branching(plan, self._paths, row, origin, steps)

    def _render_stage(self, match: Match, folder: str) -> RenderedRow:
        folders, followed = {}, list(match.followed)
        for each in followed:
            folders[each.node.stage] = self._paths.located_text(_current_run(each).folder)
            followed += each.followed if each.node.stage else ()
        parent = next((each.node.row for each in match.followed[0].followed), None)
        renderer = self._stage_renderer(match.node.stage)
        return renderer.render_stage(match.node.row, parent, folders, folder)

    def _new_stage_renderer(self, name: str) -> StageRenderer:
        from orchestrator.render.stages import StageRenderer

        plan, site = self._plan, self._site
        return StageRenderer(plan.stages[name], plan, site, self._paths, self._folders)


def _current_run(followed: Match) -> Run:
    idx, stage = followed.node.id
    name = f"the stage {stage}" if stage else f"row {idx}"
    if followed.run is None:
        raise RowError(f"it follows {name}, which has not been submitted. Choose that too.")
    if followed.stale:
        raise RowError(f"it follows {name}, which is stale. Submit that with --stale or --keep.")
    return followed.run


def _run_root(plan: Plan) -> Path:
    root = os.path.expandvars(plan.config.run_root)
    if unset := re.search(r"\$\{?\w+\}?", root):
        raise InputError(f"{plan.config_name}: run_root has {unset[0]}, which is not set here.")
    return Path(root).expanduser()
