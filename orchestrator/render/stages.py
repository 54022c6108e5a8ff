"""Rendering a stage: its own command and resources, with its row's values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.config.expressions import Blank, Scope, SweepPath
from orchestrator.config.parents import NO_PARENT, Parent
from orchestrator.model.site import Site
from orchestrator.render.script import Folders, RenderedRow, Renderer, as_texts
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.render.study import Row, Stage, Study

# A stage inherits where its row runs and its time limit, but not its GPUs, CPUs or memory.
_INHERITED = ("partition", "account", "qos", "constraint", "gpu_type", "time")
_SIZES = ("gpus", "nodes", "gpus_per_node")  # In a stage's command, these are the stage's.


class StageRenderer(Renderer):
    def __init__(
        self, stage: Stage, study: Study, site: Site, paths: Paths, folders: Folders
    ) -> None:
        self._stage = stage
        super().__init__(study, site, paths, folders, stage.config)
        self._library = stage.library

    def render_stage(
        self, row: Row, parent: Row | None, folders: Mapping[str, str], stage_dir: str
    ) -> RenderedRow:
        """`folders` has the folder of each stage that it follows, and the training's under ""."""
        place: Scope = {"idx": row.idx, "run_dir": SweepPath(folders[""])}
        if self._config.branch.is_used:
            known = {"idx": row.parent, "step": row.scope.get("branch.step")}
            place["parent"] = Parent(parent.scope, **known) if parent else NO_PARENT
        stages = {
            name: {"dir": SweepPath(folders[name]) if name in folders else _not_followed(name)}
            for name in self._config.after
        }
        scope = self._study.values.placed(row.scope, row.cells, place)
        scope = {name: value for name, value in scope.items() if name not in _SIZES}
        scope |= {"stage_dir": SweepPath(stage_dir), "stages": stages}
        rendered = self._render(row, self._stage.recipe, scope)
        own = {"results": self._stage.table.results, "configured_last_step": None}
        return replace(
            rendered,
            script=rendered.script and replace(rendered.script, **own),
            faults=[f"in the stage {self._stage.name}, {fault}" for fault in rendered.faults],
        )

    def _variables(self, scope: Scope) -> Scope:
        ours = {"SWEEP_RUN_DIR": scope["run_dir"], "SWEEP_STAGE_DIR": scope["stage_dir"]}
        return ours | super()._variables(scope)

    def _requested(self, row: Row, scope: Scope) -> dict[str, str]:
        scope = row.scope | scope
        asked = {k: v for k, v in super()._requested(row, scope).items() if k in _INHERITED}
        with self._budget:
            own = {name: each.evaluate(scope) for name, each in self._stage.resources.items()}
        return asked | as_texts(own)


def _not_followed(name: str) -> Blank:
    return Blank(hint=f'{name} may not have run yet. Add needs = "{name}".')
