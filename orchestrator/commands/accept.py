"""Accepting rows: checking all of them, then freezing each into a run."""

import os
import re
import sys
from pathlib import Path

from msgspec.structs import replace

from orchestrator.backends.interface import backend_for
from orchestrator.config.file import settings_of
from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.errors import InputError, refusal
from orchestrator.model.state import Run, State, Status, run_key
from orchestrator.render.script import RenderedRow, Renderer
from orchestrator.render.script_warnings import ScriptWarnings
from orchestrator.render.templates import Recipe
from orchestrator.results.view import Entry
from orchestrator.rows.plan import Plan, Row
from orchestrator.store.attempts import ScriptFile
from orchestrator.store.paths import Paths, claim_folder, own_folder

SUPERSEDED = Fault(Reason.CANCELLED, "a later run took its place")


class Acceptor:
    """Gathers runs and faults. Nothing reaches the disk before `save`."""

    def __init__(self, paths: Paths, state: State, plan: Plan) -> None:
        self.accepted: list[Run] = []
        self.warnings = ScriptWarnings(plan)
        self._paths, self._state, self._plan = paths, state, plan
        workdir = paths.located(state.workdir)
        root = workdir / _run_root(plan)
        self._root = own_folder(root, paths.name, state.id)
        self._stored_root = paths.stored(self._root)
        outputs = {root, paths.located(state.logs)}
        # A dry run that cannot reach Slurm knows no partitions, and so checks no limits.
        site = state.site if state.site.partitions else None
        self._renderer = Renderer(plan, site, paths, workdir, outputs)
        self._scripts = ScriptFile()
        self._superseded: list[Run] = []
        self._faults: dict[int, list[str]] = {}

    def preview(self, entry: Entry, run: Run | None = None) -> RenderedRow:
        """The row as it would be frozen now, for `run` or else for its next run."""
        assert entry.row
        return self._renderer.render(entry.row, self._paths.located_text(self._folder(entry, run)))

    def would_change(self, entry: Entry, run: Run) -> bool:
        """Whether the run would get other values, another script or another request today."""
        assert entry.row
        if run.inputs != entry.row.inputs or run.recipe != recipe_digest(entry.row):
            return True
        frozen = self.preview(entry, run)  # [slurm] and #SBATCH lines show in the request alone.
        return not frozen.faults and frozen.resources != run.resources

    def start(self, entry: Entry) -> None:
        """A new run, in a new folder. It waits for a job that the row still has."""
        self._accept(entry, None)
        waiting = [run for run in entry.runs if run.status is Status.WAITING]
        self._superseded += [run.dismiss(Status.CANCELLED, SUPERSEDED) for run in waiting]

    def renew(self, entry: Entry, run: Run, *, forgive: bool) -> None:
        """The same run with the row's present values. `forgive` gives it its retries back."""
        run = run.dismiss(Status.WAITING)
        self._accept(
            entry, replace(run, forgiven=len(run.attempts), false_starts=0) if forgive else run
        )

    def result(self) -> State:
        """The state with all that was accepted. Raises InputError if any row has a fault."""
        if self._faults:
            raise refusal(self._plan.sheet.path.name, self._faults, "Nothing was submitted.")
        state = self._state.with_runs([*self._superseded, *self.accepted])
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
        return (
            run.folder if run else f"{self._stored_root}/{run_key(entry.idx, _next_number(entry))}"
        )

    def _accept(self, entry: Entry, run: Run | None) -> None:
        row, frozen = entry.row, self.preview(entry, run)
        assert row
        if frozen.faults or frozen.script is None:
            self._faults[row.idx] = frozen.faults
            return
        self.warnings.note(row, frozen.script.text)
        inputs, script, digest = row.inputs, self._scripts.add(frozen.script), recipe_digest(row)
        if run:
            run = replace(
                run, inputs=inputs, script=script, recipe=digest, resources=frozen.resources
            )
        else:
            folder = self._folder(entry, None)
            run = Run(
                row.idx, _next_number(entry), folder, inputs, script, digest, frozen.resources
            )
        self.accepted.append(run)


def _run_root(plan: Plan) -> Path:
    root = os.path.expandvars(plan.config.run_root)
    if unset := re.search(r"\$\{?\w+\}?", root):
        raise InputError(f"{plan.config_name}: run_root has {unset[0]}, which is not set here.")
    return Path(root).expanduser()


def recipe_digest(row: Row) -> str:
    return row.recipe.digest if isinstance(row.recipe, Recipe) else ""


def _next_number(entry: Entry) -> int:
    return entry.runs[-1].number + 1 if entry.runs else 1
