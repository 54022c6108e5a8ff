"""Accepting rows: checking all of them, then freezing each into a run."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Undefined
from msgspec.structs import replace

from orchestrator.backends.interface import backend_for
from orchestrator.config.expressions import Blank, why_undefined
from orchestrator.config.file import settings_of
from orchestrator.config.values import ORDER
from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.model.errors import InputError, RowError, refusal
from orchestrator.model.script import Resources, Script
from orchestrator.model.state import ENDED, Halving, Inputs, Run, State, Status, run_key
from orchestrator.policy.admit import out_of_turn
from orchestrator.policy.edits import given_another_try, withdrawn
from orchestrator.render.script import Folders, RenderedRow, Renderer
from orchestrator.render.script_warnings import ScriptWarnings
from orchestrator.render.templates import Recipe
from orchestrator.results.contests import with_contests
from orchestrator.results.entries import entries
from orchestrator.results.view import Entry
from orchestrator.rows.fingerprint import differences
from orchestrator.rows.plan import Plan, Row
from orchestrator.store.attempts import ScriptFile, load_script
from orchestrator.store.paths import Paths, claim_folder, own_folder

if TYPE_CHECKING:
    from orchestrator.render.branches import Branching
    from orchestrator.render.stages import StageRenderer

SUPERSEDED = Fault(Reason.CANCELLED, "a later run took its place")
_RENEWED = ("inputs", "script", "recipe", "resources", "awaits", "branch", "beaten_by", "halving")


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

    def preview(
        self, entry: Entry, run: Run | None = None, halved: Mapping[str, int] = {}
    ) -> RenderedRow:
        """The row as it would be frozen now, for `run` or else for its next run."""
        assert entry.row
        folder = self._paths.located_text(self._folder(entry, run))
        try:
            if entry.stage:
                return self._render_stage(entry, entry.row, folder)
            return self._renderer.render(
                entry.row, folder, self._branching(entry, entry.row, run), halved
            )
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
        if not entry.stage and bool(run.halving) != bool(self._plan.values.halved):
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
        self._accept(entry, given_another_try(run) if forgive else withdrawn(run))

    def update(self, entry: Entry, run: Run) -> None:
        """A live run takes the row's present values. If it has a job, a pass sees to that."""
        assert entry.row
        if run.job is None or run.job.dismissed or run.blocked:
            return self.renew(entry, run, forgive=False)
        run, frozen = replace(run, job=replace(run.job, outdated=True)), self.preview(entry, run)
        read = self._plan.values.reach(self._plan.reads_of(entry.row.recipe))
        edited = {name.partition(" (")[0] for name in differences(run.inputs, self.inputs(entry))}
        old, new = run.resources, frozen.resources
        is_same_script = (old.gpus, old.nodes) == (new.gpus, new.nodes) and edited.isdisjoint(read)
        if frozen.faults or entry.stage or old == new or not is_same_script:
            return self._accept(entry, run)
        # It keeps its frozen script, and with that the code and the variables of its submit.
        self.accepted.append(run := replace(run, inputs=self.inputs(entry), resources=new))
        self._current[entry.idx, entry.stage] = run
        return None

    def adopt(self, entry: Entry, results: Progress) -> None:
        """A run that is done without a job. Any that the row had waiting are called off."""
        runs = (run for each in entry.with_stages for run in each.runs if run.status not in ENDED)
        self._superseded += [run.dismiss(Status.CANCELLED, SUPERSEDED) for run in runs]
        number = entry.run.number if entry.run and entry.run.imported else _next_number(entry)
        self._current[entry.idx, ""] = Run(
            idx=entry.idx,
            number=number,
            folder=f"{self._stored_root}/{run_key(entry.idx, number)}",
            inputs=self.inputs(entry),
            script=self._scripts.add(Script("")),
            recipe="",
            resources=Resources(),
            status=Status.DONE,
            imported=results,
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
        if run.status in ENDED or (stage.report.stale and run.attempts):
            return False
        if self.would_change(stage, run):
            self.update(stage, run)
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
        state = self._ordered(state)
        sent = (run for run in state.runs.values() if not run.imported)
        some = next(iter(self.accepted or sent), None)
        settings = settings_of(
            self._plan.config, some.resources.option("account") if some else None
        )
        return replace(
            state, settings=backend_for(state.site).usable(settings), python=sys.executable
        )

    def _ordered(self, state: State) -> State:
        """Each run that has not started takes its row's `order`, and the queue follows suit."""
        unstarted = [run for run in state.runs.values() if run.active and not run.attempts]
        rows = {idx: entry.row for idx, entry in self._entries.items() if entry.row}
        turns = ((run, self._order_of(rows[run.idx])) for run in unstarted if run.idx in rows)
        changed = [replace(run, order=order) for run, order in turns if order != run.order]
        state = state.with_runs(changed)
        return state.with_runs(out_of_turn(state)) if changed else state

    def _order_of(self, row: Row) -> float | None:
        order = row.scope.get(ORDER)
        if order is None or isinstance(order, Blank):
            return None
        if isinstance(order, int | float) and abs(order) < 1e300:
            return float(order)
        why = why_undefined(order) if isinstance(order, Undefined) else f"order is {order!r}."
        faults = {row.idx: [f"{why} `order` must be a number, or empty."]}
        raise refusal(self._plan.sheet.path.name, faults, "Nothing was submitted.")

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
            pause=next((r.pause for r in self._entries[entry.idx].runs if r.active), None),
        )
        if self._plan.values.halved and not entry.stage:
            new = self._with_halving(entry, run, new)
        run = replace(run, **{name: getattr(new, name) for name in _RENEWED}) if run else new
        self.accepted.append(run)
        self._current[entry.idx, entry.stage], self._frozen[run.key] = run, frozen.script

    def _with_halving(self, entry: Entry, old: Run | None, run: Run) -> Run:
        """Only divisors keep the global batch whole, so 12 gives 6, 3 and 1, and 5 gives 1."""
        name = self._plan.values.halved
        assert name and entry.row
        value, bare = entry.row.scope.get(name), name.removeprefix("args.")
        if not isinstance(value, int) or not 0 < value < 1 << 24:
            fault = f"halve_on_oom needs a whole number, 1 or more, for {bare}. Give it one."
            self._faults.setdefault(entry.idx, []).append(fault)
            return run
        scripts = {int(value): run.script}
        while value > 1:
            value //= next((n for n in range(2, math.isqrt(value) + 1) if value % n == 0), value)
            smaller = self.preview(entry, old, {name: value})
            if smaller.script and not smaller.faults:
                scripts[value] = self._scripts.add(smaller.script)
        run = replace(run, halving=Halving(bare, scripts))
        is_same_size = old and old.resources.gpus == run.resources.gpus
        if old and old.halving and is_same_size and old.halving.scripts.keys() == scripts.keys():
            return replace(run, script=scripts[old.halving.value_of(old.script)])
        return run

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
            if (theirs := self._run_of(parent)) and theirs.imported:
                raise RowError(f"its parent, row {parent.idx}, was imported and has no checkpoint.")
            if not (parent.row and theirs):
                raise RowError(_unready(parent))
            origin = Origin(parent.row, theirs, self.script(theirs))
        branches = (self._entries[idx].row for idx in entry.branches)
        asked = (each.inputs.get("branch.step", "") for each in branches if each)
        steps = tuple({int(each) for each in asked if each.isdecimal()}) if entry.branches else None
        # A template may choose the schedule and the saves by these, so they stay once it has begun.
        if run and run.attempts:
            steps = self.script(run).branch_steps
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
