"""Rendering a branch: what its template is told, and what it must share with its parent."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from jinja2 import Undefined
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.config.expressions import Scope, SweepPath
from orchestrator.config.parents import NO_PARENT, UNKNOWN_STEP, Parent, filled, whole_number
from orchestrator.model.attempt import latest_progress
from orchestrator.model.errors import RowError
from orchestrator.model.script import LAST_STEP, BranchPoint, Saves, Script
from orchestrator.model.state import Run, Status
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.render.study import Row, Study

SHAPE = (
    *("num_layers", "hidden_size", "num_heads", "kv_heads", "kv_channels", "ffn_hidden_size"),
    *("layers", "width", "depth", "heads", "d_model", "n_layer", "n_layers", "n_head", "n_heads"),
    *("n_embd", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size"),
)
"""The values that a branch must share with its parent, unless `[branch] same` names others."""

# If a checkpoint's name depends on the step, then adding this many steps changes the name.
_MANY_STEPS = 10**9 + 7


class Origin(Struct, frozen=True):
    """The parent of a branch, with the run and the script that it has or is being given."""

    row: Row
    run: Run
    script: Script

    @property
    def declared_end(self) -> int | None:
        return self.script.last_step

    @property
    def reached_end(self) -> int | None:
        """The last step of a parent that is done, unless its log leaves that open."""
        progress = latest_progress(self.run.attempts)
        is_exact = self.run.status is Status.DONE and progress.step == progress.total_steps
        return progress.step if is_exact else None


class Branching:
    """`sweep.branch` in a template, for each row of a sweep that has `[branch]`.

    Users' templates may use the public attributes, so their names must not change.
    """

    def __init__(
        self,
        study: Study,
        paths: Paths,
        row: Row,
        origin: Origin | None,
        steps: Collection[int] | None,
    ) -> None:
        self.is_branch = origin is not None
        self.cooldown = whole_number(row.scope, "branch.cooldown")
        self.is_trunk = steps is not None  # Whether other rows branch from it.
        self.steps = sorted(steps or ())  # The steps at which they do, other than its end.
        self.parent = (origin and origin.script.saves) or Saves()
        self._study, self._paths, self._row, self._origin = study, paths, row, origin
        self._asked = whole_number(row.scope, "branch.step") if origin else None
        self._point: BranchPoint | None = None
        self._copy = ""  # The folder of the branch's own copy, for `parent.checkpoint`.
        self._name_is_of_step = True
        self.start = self._asked  # The step that it starts from, if that is known yet.
        if origin and self._asked is None:
            self.start = origin.declared_end or origin.reached_end

    def placed(self, place: Scope, root: str) -> Scope:
        """The row's values, with `parent`. Pins go into a folder of `root`."""
        row, origin, values = self._row, self._origin, self._study.values
        if origin is None:
            return values.placed(row.scope, row.cells, place | {"parent": NO_PARENT})
        known = {
            "idx": origin.row.idx,
            "step": UNKNOWN_STEP if self.start is None else self.start,
            "run_dir": SweepPath(self._paths.located_text(origin.run.folder)),
        }

        def with_parent(**more: object) -> Scope:
            parent = Parent(origin.row.scope, **known | more)
            return values.placed(row.scope, row.cells, place | {"parent": parent})

        name = _checkpoint_name(with_parent())
        if (
            name
            and self._asked is not None
            and not re.search(rf"(?<!\d)0*{self._asked}(?!\d)", name)
        ):
            much_later = with_parent(step=self._asked + _MANY_STEPS)["branch.checkpoint"]
            follows = isinstance(much_later, Undefined) or PurePath(str(much_later)) != Path(name)
            self._name_is_of_step = follows or self._name_reads_the_steps_columns()
        own_folder = not name and self.parent.folder
        step = "end" if self._asked is None else f"step{self._asked}"
        variant = f"-{zlib.crc32(name.encode()):08x}" if name else ""
        point = self._point = BranchPoint(
            idx=origin.row.idx,
            step=self._asked,
            folder=own_folder or origin.run.folder,
            pin=f"{root}/pins/{origin.run.key}-{step}{variant}",
            name=name,
        )
        self._copy = f"{point.pin}/{PurePath(str(place['run_dir'])).name}"
        copy = f"{self._paths.located_text(self._copy)}/{point.pinned_name}"
        return with_parent(checkpoint=SweepPath(copy))

    def described(self, script: Script) -> Script:
        """Records in the script the steps of its branches, and the checkpoint copy it names."""
        script = replace(script, branch_steps=tuple(self.steps) if self.is_trunk else None)
        if not (self._copy and self._paths.located_text(self._copy) in script.text):
            return script
        return replace(script, saves=replace(script.saves or Saves(), start_copy=self._copy))

    def point(self, script: Script, run_dir: str) -> BranchPoint | None:
        """Where the branch starts.

        If its script names neither the pin nor the parent's folder, the checkpoint is put into the
        branch's own folder, from which the trainer then resumes.
        """
        point, origin = self._point, self._origin
        if not (point and origin):
            return None
        if script.saves and script.saves.start_copy:
            return point
        if origin.run.key in re.findall(r"idx_\d+-run\d+\b", script.text):
            return point if point.name or point.step is not None else replace(point, pin="")
        own_folder = not point.name and script.saves and script.saves.folder
        return replace(point, into=own_folder or self._paths.stored(Path(run_dir)))

    def faults(self, script: Script) -> Iterator[str]:
        origin, step, point = self._origin, self._asked, self._point
        if not (origin and point):
            return
        parent = f"row {origin.row.idx}"
        yield from self._other_shape(origin)
        if (end := script.last_step) and self.start and end <= self.start:
            yield (
                f"it ends at step {end}, but starts at step {self.start} of {parent}. "
                "A branch's steps continue its parent's, so give it the length of both."
            )
        if step is None:
            return
        last = origin.declared_end or latest_progress(origin.run.attempts).total_steps
        every = self.parent.every
        first = origin.run.branch and origin.run.branch.step
        if last is not None and step > last:
            yield f"step {step} is past the end of {parent}. Use {last} or less."
        elif first and step < first:
            yield f"step {step} is before {parent} began. Use {first} or more, or its parent."
        elif every and step not in (last, first) and (step % every or not step):
            nearest = min(last or step + every, max(1, round(step / every)) * every)
            yield f"{parent} saves every {every} steps, so not at step {step}. Use {nearest}."
        if not self._name_is_of_step:
            yield (
                f"the checkpoint {point.name} is not named for step {step}, so a later save "
                "could take its place. Put {{ parent.step }} in it, or leave the step empty."
            )

    def _name_reads_the_steps_columns(self) -> bool:
        """This holds when the step is `epoch * 100`, and the checkpoint is named for `epoch`."""
        values = self._study.values
        columns = set(filter(values.reads_cell, values.reach(["branch.step"]) - {"parent"}))
        return bool(columns) and columns <= values.reach(["branch.checkpoint"])

    def _other_shape(self, origin: Origin) -> Iterator[str]:
        row, same = self._row, self._study.config.branch.same
        for name in SHAPE if same is None else same:
            ours, theirs = row.inputs.get(name), origin.row.inputs.get(name)
            if None not in (ours, theirs) and ours != theirs:
                cure = "" if same else " Or name what must match under [branch], as `same`."
                yield (
                    f"{name} is {ours}, but its parent, row {origin.row.idx}, has {theirs}. A "
                    f"branch loads its parent's weights, so use {theirs}.{cure}"
                )


def _checkpoint_name(scope: Scope) -> str:
    name = filled(scope.get("branch.checkpoint"))
    path = PurePath(str(name or ""))
    if path.is_absolute() or ".." in path.parts or (name and not path.parts):
        shown = str(name).replace(LAST_STEP, "…")
        raise RowError(f"checkpoint is {shown}. Give a path inside the parent's run folder.")
    return str(path) if name else ""
