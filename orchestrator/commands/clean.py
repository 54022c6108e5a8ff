"""`clean`: finding what can go, and deleting it."""

import re
import time
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.commands.ownership import change_sweep, check_sheet
from orchestrator.model.errors import InputError
from orchestrator.model.script import BranchPoint, Script
from orchestrator.model.state import Run, State, Status
from orchestrator.passes.observe import Observation, observe
from orchestrator.passes.run_pass import Change, Role
from orchestrator.policy import cleaning
from orchestrator.results.entries import entries
from orchestrator.rows.plan import Plan
from orchestrator.store import trash
from orchestrator.store.attempts import load_script, load_ticket
from orchestrator.store.checkpoints import earlier_checkpoints
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths, own_folder
from orchestrator.store.state_file import load_state, save_state

_RUN_KEY = re.compile(r"\bidx_\d+-(?:[\w-]+?-)??run\d+(?![\w-])")
_LOGS = ("*.log", "*.out", "*.err", "*tfevents*")  # That a trainer keeps in its run folder.


class Kind(StrEnum):
    RUN = "run"
    CHECKPOINT = "checkpoint"
    PIN = "pin"
    SNAPSHOT = "snapshot"
    LEFTOVER = "leftover"  # Of a clean that was cut short.


class Item(Struct, frozen=True):
    kind: Kind
    path: str
    idx: int | None
    bytes: int  # Freed if it goes with those before it. A file that is linked elsewhere frees none.


class Cleaning(Struct):
    """What a clean deleted, or would delete."""

    sweep: str
    deleted: bool
    items: list[Item] = []
    bytes: int = 0
    warnings: list[str] = []
    errors: list[str] = []  # What could not be deleted.


class _Offer(Struct, frozen=True):
    kind: Kind
    path: Path
    idx: int | None
    root: Path  # The sweep's own folder in which it lies.
    parts: Sequence[Path]  # The path itself, or all in it but the logs and results.


def clean(paths: Paths, sheet: Path, delete: bool) -> Cleaning:
    report, roots = Cleaning(paths.name, delete), set[Path]()

    def change(seen: Observation) -> Change:
        found = _Finder(paths, seen.state, Plan.load(sheet, seen.state))
        _describe(found.offers, report)
        state = replace(found.state, unwritten_since=seen.state.unwritten_since or time.time())
        save_state(paths, state)  # First, so that no crash leaves an emptied run looking whole.
        for offer in found.offers:
            roots.add(offer.root)
            try:
                for part in offer.parts:
                    trash.discard(part, offer.root)
            except OSError as error:
                report.errors.append(f"{offer.path} cannot be deleted: {error.strerror}.")
        return Change(state)

    if delete:
        report.warnings += change_sweep(paths, sheet, change, Role.REPORT).warnings
    elif state := load_state(paths):
        check_sheet(paths, state, sheet)
        state = observe(paths, state).state
        _describe(_Finder(paths, state, Plan.load(sheet, state)).offers, report)
    else:
        raise InputError(f"{paths.name} has not been submitted yet.")
    for root in roots:
        try:
            trash.empty_trash(root)
        except OSError as error:
            report.errors.append(f"{root / trash.TRASH} cannot be emptied: {error.strerror}.")
    return report


def _describe(offers: Sequence[_Offer], report: Cleaning) -> None:
    scales = trash.Scales()
    report.items = [Item(o.kind, str(o.path), o.idx, scales.freed_by(o.parts)) for o in offers]
    report.bytes = sum(item.bytes for item in report.items)
    kinds = {offer.kind for offer in offers}
    if Kind.RUN in kinds:
        report.warnings.append("A cleaned run can no longer be brought back by undoing an edit.")
    if kinds & {Kind.CHECKPOINT, Kind.PIN}:
        report.warnings.append("No branch can start, or start afresh, from a deleted checkpoint.")


class _Finder:
    """Finds the `offers`. In its `state`, the runs that they would empty are marked as cleaned."""

    def __init__(self, paths: Paths, state: State, plan: Plan) -> None:
        self._paths, self._plan, self.state = paths, plan, state
        self._scripts = {key: list(self._scripts_of(run)) for key, run in state.runs.items()}
        self._roots = {root for root in map(self._root, state.runs.values()) if self._is_ours(root)}
        needs = self._needs()
        old = {run.key: run for run in cleaning.superseded(state.runs, needs)}
        self._linked = trash.linked_from(
            paths.located(run.folder) for key, run in state.runs.items() if key not in old
        )
        folders = {key: offer for key, run in old.items() for offer in self._folder(run)}
        gone = cleaning.with_followers(folders, old.values())
        self.state = state.with_runs(replace(old[key], cleaned=True) for key in gone)
        runs = self.state.runs
        self.offers = [
            *folders.values(),
            *self._checkpoints(cleaning.finished(runs, needs)),
            *self._pins(cleaning.idle_pins(runs, needs)),
            *self._snapshots(),
        ]
        for root in sorted({*self._roots, paths.home}):
            self.offers += self._offer(Kind.LEFTOVER, root / trash.TRASH, None, root)

    def _scripts_of(self, run: Run) -> Iterator[Script]:
        """A job that was running when its row was edited still has the script of its ticket."""
        yield load_script(self._paths, run.script)
        if run.job and (task := load_ticket(self._paths, run.job.token).tasks.get(run.job.task)):
            yield load_script(self._paths, task.script)

    def _text(self, run: Run) -> str:
        return "\n".join(script.text + script.enter for script in self._scripts[run.key])

    def _root(self, run: Run) -> Path:
        return self._paths.located(run.folder).parent

    def _is_ours(self, root: Path) -> bool:
        """In a copy of a sweep's folder, `runs` may be a link to the runs of the original."""
        was_copied = self.state.home != str(self._paths.home) and Path(self.state.home).exists()
        is_claimed = own_folder(root.parent, root.name, self.state.id) == root and not was_copied
        return is_claimed or root.resolve().is_relative_to(self._paths.base)

    def _needs(self) -> cleaning.Needs:
        current, undecided, wanted = list[str](), set[str](), set[str]()
        for row in entries(self._paths, self.state, self._plan):
            for entry in row.with_stages:
                report = entry.report
                if report.stale or report.removed:
                    undecided.update(run.key for run in entry.runs)
                elif entry.run:
                    current.append(entry.run.key)
                if report.stale or entry.run is None:
                    wanted.update(entry.awaits)
                if entry.row and (report.stale or report.status is not Status.DONE):
                    wanted.update(_RUN_KEY.findall(" ".join(entry.row.inputs.values())))
        runs = self.state.runs
        named = {key: set(_RUN_KEY.findall(self._text(run))) - {key} for key, run in runs.items()}
        asked = {run.branch.pin for run in runs.values() if run.branch and run.branch.pin}
        pins = {pin for pin in asked if self._paths.located(pin).exists()}
        return cleaning.Needs(current, undecided, wanted, named, pins)

    def _offer(
        self, kind: Kind, path: Path, idx: int | None, root: Path, spared: set[Path] | None = None
    ) -> Iterator[_Offer]:
        """Nothing that lies behind a link, nor what a link in a run which stays leads to."""
        is_ours = root in self._roots or root == self._paths.home
        if is_ours and trash.lies_in(path, root) and path.resolve() not in self._linked:
            parts = trash.all_but(path, spared or ())
            if parts:
                yield _Offer(kind, path, idx, root, parts)

    def _results(self, run: Run) -> set[Path]:
        """The run's logs, metric files and scores, with the folders that hold them."""
        folder, scores = self._paths.located(run.folder), self._scripts[run.key][0].results
        globs = {*self.state.settings.metric_files, *self._plan.config.logs.files, scores}
        found = [file for pattern in globs if pattern for file in folder.glob(pattern)]
        found += (file for file in trash.files_in(folder) if any(map(file.match, _LOGS)))
        return trash.with_parents(file for each in found for file in trash.files_in(each))

    def _folder(self, run: Run) -> Iterator[_Offer]:
        folder = self._paths.located(run.folder)
        return self._offer(Kind.RUN, folder, run.idx, folder.parent, self._results(run))

    def _checkpoints(self, finished: Sequence[Run]) -> Iterator[_Offer]:
        # `[branch] checkpoint` also names those of other rows that ran the parent's command.
        named: dict[str, dict[str, BranchPoint]] = {}
        for run in self.state.runs.values():
            if (point := run.branch) and point.name and (run.awaits[0] in self.state.runs):
                alike = named.setdefault(self.state.runs[run.awaits[0]].recipe, {})
                alike[re.sub(r"\d+", "", point.name)] = point
        for run in finished:
            points = named.get(run.recipe, {}).values()
            earlier = earlier_checkpoints(self._paths, run.folder, points)
            results = self._results(run) if earlier else ()
            for path in (path for path in earlier if path not in results):
                yield from self._offer(Kind.CHECKPOINT, path, run.idx, self._root(run))

    def _pins(self, idle: dict[str, int]) -> Iterator[_Offer]:
        for pin, idx in idle.items():
            path = self._paths.located(pin)
            yield from self._offer(Kind.PIN, path, idx, path.parent.parent)

    def _snapshots(self) -> Iterator[_Offer]:
        for name in sorted(names_in(self._paths.snapshots)):
            users = [run for run in self.state.runs.values() if name in self._text(run)]
            folder = self._paths.snapshots / name
            if not (any(map(cleaning.is_unfinished, users)) or _was_written_to(folder)):
                yield from self._offer(Kind.SNAPSHOT, folder, None, self._paths.home)


def _was_written_to(snapshot: Path) -> bool:
    """Jobs start in their snapshot, so what they save under a relative path lands there.

    A snapshot's links are made after its copies of the code, and so before any file of a job.
    """
    files = [file for file in trash.files_in(snapshot) if "__pycache__" not in file.parts]
    made = min((file.lstat().st_mtime_ns for file in files if file.is_symlink()), default=0)
    return any(file.lstat().st_mtime_ns > made for file in files if not file.is_symlink())
