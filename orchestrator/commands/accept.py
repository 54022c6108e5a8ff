"""Accepting rows: checking all of them, then freezing each into a run."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.backends.interface import backend_for
from orchestrator.config.file import settings_of
from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.errors import InputError, RowError, refusal
from orchestrator.model.script import Resources, Script
from orchestrator.model.state import ENDED, Inputs, Run, State, Status, run_key
from orchestrator.render.script import Folders, RenderedRow, Renderer
from orchestrator.render.script_warnings import ScriptWarnings
from orchestrator.render.templates import Recipe
from orchestrator.results.contests import with_contests
from orchestrator.results.entries import entries
from orchestrator.results.view import Entry
from orchestrator.rows.plan import Plan, Row
from orchestrator.store.attempts import ScriptFile, load_script
from orchestrator.store.paths import Paths, claim_folder, own_folder

if TYPE_CHECKING:
    from orchestrator.render.branches import Branching
    from orchestrator.render.stages import StageRenderer

SUPERSEDED = Fault(Reason.CANCELLED, "a later run took its place")
_RENEWED = ("inputs", "script", "recipe", "resources", "awaits", "branch", "beaten_by")


class Acceptor:
    """Gathers runs and faults. Nothing reaches the disk before `save`.

    It takes rows and stages alike. Each must come after what it follows.
    """

    def __init__(self, paths: Paths, state: State, plan: Plan) -> None:
        self.accepted: list[Run] = []
        self.warnings = ScriptWarnings(plan)
        self._paths, self._state, self._plan = paths, state, plan
        self._entries = {entry.idx: entry for entry in entries(paths, state, plan)}
        workdir = paths.located(state.workdir)
        self._root = own_folder(workdir / _run_root(plan), paths.name, state.id)
        self._stored_root = paths.stored(self._root)
        self._folders = Folders(workdir, self._root, paths.located(state.logs))
        # A dry run that cannot reach Slurm knows no partitions, and so checks no limits.
        self._site = state.site if state.site.partitions else None
        self._renderer = Renderer(plan, self._site, paths, self._folders, plan.config)
        self._stage_renderer = cache(self._new_stage_renderer)
        self._scripts = ScriptFile()
        self._frozen: dict[str, Script] = {}
        self._current: dict[tuple[int, str], Run] = {}  # By row and stage, what was taken in.
        self._superseded: list[Run] = []
        self._faults: dict[int, list[str]] = {}

    @property
    def entries(self) -> list[Entry]:
        """The rows, as they stood before any was accepted."""
        return list(self._entries.values())

    def parents_first(self, chosen: Iterable[Entry]) -> list[Entry]:
        places = {row.idx: place for place, row in enumerate(self._plan.parents_first)}
        in_order = self._plan.config.branch.is_used
        return sorted(chosen, key=lambda e: places.get(e.idx, -1)) if in_order else list(chosen)

    def preview(self, entry: Entry, run: Run | None = None) -> RenderedRow:
        """The row as it would be frozen now, for `run` or else for its next run."""
        assert entry.row
        folder = self._paths.located_text(self._folder(entry, run))
        try:
            if entry.stage:
                return self._render_stage(entry, entry.row, folder)
            return self._renderer.render(entry.row, folder, self._branching(entry, entry.row, run))
        except RowError as error:
            return RenderedRow(None, Resources(), [str(error)])

    def would_change(self, entry: Entry, run: Run) -> bool:
        """Whether the run would get other values, another script or another request today."""
        if (run.inputs, run.recipe) != (self.inputs(entry), self.digest(entry)):
            return True
        frozen = self.preview(entry, run)  # [slurm] and #SBATCH lines show in the request alone.
        if frozen.faults or frozen.script is None:
            return False
        if self._plan.config.branch.is_used and (
            frozen.branch != (run.branch and run.branch.as_asked)
            or frozen.script.branch_steps != self.script(run).branch_steps
        ):
            return True
        return frozen.resources != run.resources or run.awaits != self.awaits(entry)

    def inputs(self, entry: Entry) -> Inputs:
        assert entry.row
        return self._plan.stages[entry.stage].inputs(entry.row) if entry.stage else entry.row.inputs

    def digest(self, entry: Entry) -> str:
        assert entry.row
        recipe = self._plan.stages[entry.stage].recipe if entry.stage else entry.row.recipe
        return recipe.digest if isinstance(recipe, Recipe) else ""

    def awaits(self, entry: Entry) -> tuple[str, ...] | None:
        """The runs that the entry would follow now. None if one of them is missing or stale."""
        runs = [self._run_of(each) for each in self._followed(entry)]
        return tuple(run.key for run in runs if run) if all(runs) else None

    def start(self, entry: Entry) -> None:
        """A new run, in a new folder. It waits for a job that the row still has."""
        self._accept(entry, None)
        runs = (run for each in entry.with_stages for run in each.runs)
        waiting = [run for run in runs if run.status is Status.WAITING]
        self._superseded += [run.dismiss(Status.CANCELLED, SUPERSEDED) for run in waiting]

    def renew(self, entry: Entry, run: Run, *, forgive: bool) -> None:
        """The same run with the row's present values. `forgive` gives it its retries back."""
        run = run.dismiss(Status.WAITING)
        self._accept(
            entry, replace(run, forgiven=len(run.attempts), false_starts=0) if forgive else run
        )

    def keep(self, entry: Entry, run: Run) -> None:
        """The same run and script, under the row's present values."""
        self._current[entry.idx, entry.stage] = run.kept_as(self.inputs(entry))

    def follow_through(self, stage: Entry) -> bool:
        """Start a stage whose row has a new run, and renew one that waits. True if it started."""
        run, awaits = stage.run, self.awaits(stage)
        if stage.report.removed or awaits is None or (stage.idx, stage.stage) in self._current:
            return False
        if run is None or run.awaits[0] != awaits[0]:
            self.start(stage)
            return True
        has_no_place = run.status is Status.WAITING or (run.blocked and run.status not in ENDED)
        if has_no_place and not run.attempts and self.would_change(stage, run):
            self.renew(stage, run, forgive=False)
        return False

    def start_forerunners(self, entry: Entry) -> None:
        """Start what the entry follows, where that is new or stale, to preview the entry."""
        chain = self._followed(entry)
        for each in chain:
            chain += self._followed(each)
        for each in reversed(chain):
            if self._run_of(each) is None:
                self.start(each)

    def has_taken(self, entry: Entry) -> bool:
        return (entry.idx, entry.stage) in self._current

    def result(self) -> State:
        """The state with all that was accepted. Raises InputError if any row has a fault."""
        if faults := {idx: said for idx, said in self._faults.items() if said}:
            raise refusal(self._plan.sheet.path.name, faults, "Nothing was submitted.")
        state = self._state.with_runs([*self._superseded, *self._current.values()])
        state = with_contests(self._paths, state, self._plan)
        some = next(iter(self.accepted or state.runs.values()), None)
        settings = settings_of(
            self._plan.config, some.resources.option("account") if some else None
        )
        return replace(
            state, settings=backend_for(state.site).usable(settings), python=sys.executable
        )

    def save(self) -> None:
        self._scripts.save(self._paths)
        try:
            claim_folder(self._paths.located(self._state.logs), self._state.id)
            if self.accepted:
                claim_folder(self._root, self._state.id)
        except PermissionError as error:
            raise InputError(
                f"{error.filename} cannot be written. Logs and runs go below the folder of the "
                "first submit, and run_root moves the runs."
            ) from None
        if self.accepted and (snapshot := self._renderer.snapshot):
            snapshot.save()

    def _folder(self, entry: Entry, run: Run | None) -> str:
        """As the state keeps it."""
        if run:
            return run.folder
        return f"{self._stored_root}/{run_key(entry.idx, _next_number(entry), entry.stage)}"

    def _accept(self, entry: Entry, run: Run | None) -> None:
        assert entry.row
        if any(each.idx in self._faults for each in self._followed(entry)):
            self._faults.setdefault(entry.idx, [])  # Its fault is that of what it follows.
            return
        frozen, awaits = self.preview(entry, run), self.awaits(entry)
        if frozen.faults or frozen.script is None or awaits is None:
            self._faults.setdefault(entry.idx, []).extend(frozen.faults)
            return
        if not entry.stage:
            self.warnings.note(entry.row, frozen.script.text)
        branch = frozen.branch
        if run and run.progressed and run.branch and run.branch.as_asked == branch:
            branch = run.branch  # It has no more need of the pin, which may be gone.
        same = run or (None if entry.report.stale else entry.run)  # Also under `retry --fresh`.
        new = Run(
            idx=entry.idx,
            number=_next_number(entry),
            folder=self._folder(entry, run),
            inputs=self.inputs(entry),
            script=self._scripts.add(frozen.script),
            recipe=self.digest(entry),
            resources=frozen.resources,
            stage=entry.stage,
            awaits=awaits,
            branch=branch,
            beaten_by=same.beaten_by if same else None,
        )
        run = replace(run, **{name: getattr(new, name) for name in _RENEWED}) if run else new
        self.accepted.append(run)
        self._current[entry.idx, entry.stage], self._frozen[run.key] = run, frozen.script

    def _followed(self, entry: Entry) -> list[Entry]:
        """A branch's parent; or a stage's training, and the stages that it needs."""
        assert entry.row
        if entry.stage:
            row = self._entries[entry.idx]
            return [row, *(row.stages[name] for name in self._plan.stages[entry.stage].needs)]
        parent = entry.row.parent
        return [] if parent is None else [self._entries[parent]]

    def _run_of(self, entry: Entry) -> Run | None:
        """Its run once all this is accepted, unless that is stale."""
        if run := self._current.get((entry.idx, entry.stage)):
            return run
        followed = self._followed(entry)
        replaced = (self._current.get((each.idx, each.stage)) for each in followed)
        is_outdated = any(run and run.key not in entry.awaits for run in replaced)
        return None if entry.report.stale or is_outdated else entry.run

    def script(self, run: Run) -> Script:
        if run.key not in self._frozen:
            self._frozen[run.key] = load_script(self._paths, run.script)
        return self._frozen[run.key]

    def _branching(self, entry: Entry, row: Row, run: Run | None) -> Branching | None:
        if not self._plan.config.branch.is_used:
            return None
        from orchestrator.render.branches import Branching, Origin

        origin = None
        for parent in self._followed(entry):
            if not (parent.row and (theirs := self._run_of(parent))):
                raise RowError(_unready(parent))
            origin = Origin(parent.row, theirs, self.script(theirs))
        branches = (self._entries[idx].row for idx in entry.branches)
        asked = (each.inputs.get("branch.step", "") for each in branches if each)
        steps = {int(step) for step in asked if step.isdecimal()} if entry.branches else None
        # A template may choose the schedule by this, which must not change once training has begun.
        if run and run.attempts:
            then = self.script(run).branch_steps
            steps = None if then is None else {*then, *(steps or ())}
        return Branching(self._plan, self._paths, row, origin, steps)

    def _render_stage(self, entry: Entry, row: Row, folder: str) -> RenderedRow:
        stage, whole = self._plan.stages[entry.stage], self._entries[entry.idx]
        folders = {}
        for each in (whole, *(whole.stages[name] for name in stage.follows)):
            if not (run := self._run_of(each)):
                raise RowError(_unready(each))
            folders[each.stage] = self._paths.located_text(run.folder)
        parent = None if row.parent is None else self._entries[row.parent].row
        return self._stage_renderer(entry.stage).render_stage(row, parent, folders, folder)

    def _new_stage_renderer(self, name: str) -> StageRenderer:
        from orchestrator.render.stages import StageRenderer

        plan, site = self._plan, self._site
        return StageRenderer(
            plan.stages[name], self._renderer, plan, site, self._paths, self._folders
        )


def _unready(followed: Entry) -> str:
    name = f"the stage {followed.stage}" if followed.stage else f"row {followed.idx}"
    if followed.run is None:
        return f"it follows {name}, which has not been submitted. Choose that too."
    return f"it follows {name}, which is stale. Submit that with --stale or --keep."


def _run_root(plan: Plan) -> Path:
    root = os.path.expandvars(plan.config.run_root)
    if unset := re.search(r"\$\{?\w+\}?", root):
        raise InputError(f"{plan.config_name}: run_root has {unset[0]}, which is not set here.")
    return Path(root).expanduser()


def _next_number(entry: Entry) -> int:
    return entry.runs[-1].number + 1 if entry.runs else 1
