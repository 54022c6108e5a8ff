"""`clean`: finding what can go, and deleting it."""

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.commands.awaited import awaited_by_other_sweeps, paths_of_unsubmitted, scripts_of
from orchestrator.commands.ownership import changing, check_sheet, ours_to_change, submitted_state
from orchestrator.frameworks.checkpoints import LAYOUTS
from orchestrator.model.errors import InputError
from orchestrator.model.script import BranchPoint
from orchestrator.model.state import Run, State
from orchestrator.model.units import name_rows
from orchestrator.passes.observe import observe
from orchestrator.passes.run_pass import Change, Role
from orchestrator.plan.rows import Plan
from orchestrator.policy import cleaning
from orchestrator.results.entries import entries
from orchestrator.store import trash
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths, own_folder
from orchestrator.store.pins import RECORD, Pin
from orchestrator.store.run_references import RunReferences

_LOGS = ("*.log", "*.out", "*.err", "*tfevents*")  # A trainer's own logs, which stay.
_SNAPSHOT = re.compile(r"[0-9a-f]+(\.tar)?")


class Kind(StrEnum):
    RUN = "run"
    CHECKPOINT = "checkpoint"
    PIN = "pin"
    SNAPSHOT = "snapshot"
    LEFTOVER = "leftover"  # The trash of an earlier clean that was cut short.


class Item(Struct, frozen=True):
    kind: Kind
    path: str
    idx: int | None
    # The space that it frees after the items before it. A file with another link frees none.
    bytes: int


class Cleaning(Struct):
    """What a clean deleted, or would delete."""

    sweep: str
    deleted: bool
    items: list[Item] = []
    bytes: int = 0
    warnings: list[str] = []
    errors: list[str] = []  # What could not be deleted.


class _Candidate(Struct, frozen=True):
    """A folder or file that may be deleted, if it is still unused once the lock is held."""

    kind: Kind
    owner: str  # What the state knows it by: a run's key, a pin's path or a snapshot's name.
    path: Path
    idx: int | None
    root: Path  # The sweep's own folder in which it lies.
    parts: Sequence[Path]  # The path itself, or all in it but the logs and results.


def clean(paths: Paths, sheet: Path, delete: bool) -> Cleaning:
    """The folders are walked without the lock. Under the lock, files are only renamed."""
    stored = submitted_state(paths)
    if delete:
        ours_to_change(paths, stored, sheet)
        if paths.conflict.exists():
            raise InputError(
                f"{sheet.name} or its config differed from its other copy at the last sync, and "
                "that copy may need what this one does not. Nothing was deleted. Mend the conflict "
                f"from where that copy is. If it is gone for good, delete {paths.conflict}."
            )
    check_sheet(paths, stored, sheet)
    usage = _Usage(paths, observe(paths, stored).state, sheet)
    candidates = _Finder(paths, usage).candidates
    meter, report = trash.FreedSpace(), Cleaning(paths.name, delete, warnings=list(usage.notes()))
    sizes = {candidate.path: meter.freed_by(candidate.parts) for candidate in candidates}

    if delete:
        with changing(paths, sheet, Role.REPORT) as made:
            candidates, state = _Usage(paths, made.state, sheet).still_unused(candidates)
            made.take(Change(replace(state, unwritten_since=state.unwritten_since or time.time())))
            made.save()  # Save first, so that no crash leaves an emptied run looking whole.
            _discard(candidates, report)
        report.warnings += made.warnings
        for root in {candidate.root for candidate in candidates}:
            try:
                trash.empty_trash(root)
            except OSError as error:
                report.errors.append(f"{root / trash.TRASH} cannot be emptied: {error.strerror}.")
    _describe(candidates, sizes, report)
    return report


def _discard(candidates: Sequence[_Candidate], report: Cleaning) -> None:
    for candidate in candidates:
        try:
            for part in filter(os.path.lexists, candidate.parts):
                trash.discard(part, candidate.root)
        except OSError as error:
            report.errors.append(f"{candidate.path} cannot be deleted: {error.strerror}.")


def _describe(
    candidates: Sequence[_Candidate], sizes: Mapping[Path, int], report: Cleaning
) -> None:
    report.items = [
        Item(each.kind, str(each.path), each.idx, sizes[each.path]) for each in candidates
    ]
    report.bytes = sum(item.bytes for item in report.items)
    kinds = {candidate.kind for candidate in candidates}
    if Kind.RUN in kinds:
        report.warnings.append("A cleaned run can no longer be brought back by undoing an edit.")
    if kinds & {Kind.CHECKPOINT, Kind.PIN}:
        report.warnings.append("No branch can start, or start afresh, from a deleted checkpoint.")


class _Usage:
    """What the state and the sheet still have a use for. It walks no folder."""

    def __init__(self, paths: Paths, state: State, sheet: Path) -> None:
        self._paths, self.state, self.plan = paths, state, Plan.load(sheet, state)
        self.scripts = {key: list(scripts_of(paths, run)) for key, run in state.runs.items()}
        self._references = RunReferences(paths, state)
        self._awaited = awaited_by_other_sweeps(paths, state, self._references)
        self.needs = self._needs()
        self.superseded = {run.key: run for run in cleaning.superseded(state.runs, self.needs)}

    def after_emptying(self, run_keys: Collection[str]) -> State:
        gone = cleaning.with_followers(run_keys, self.superseded.values())
        return self.state.with_runs(replace(self.superseded[key], cleaned=True) for key in gone)

    def uses_snapshot(self, state: State, name: str) -> bool:
        """A finished run keeps its frozen code too, as the only record of what gave its result."""
        kept = [run for run in state.runs.values() if not run.cleaned]
        digests = {run.code.digest for run in kept if run.code}
        digests |= {each.snapshot for run in kept for each in run.attempts if each.snapshot}
        unfinished = filter(cleaning.is_unfinished, kept)
        folders = {script.snapshot for run in unfinished for script in self.scripts[run.key]}
        return name in folders or any(self._paths.snapshot(each).name == name for each in digests)

    def notes(self) -> Iterator[str]:
        """Explanations for the runs that are kept although the user may expect them to go."""
        runs = self.state.runs
        if newer := sorted({runs[key].idx for key in cleaning.newer(runs, self.needs)}):
            yield (
                f"The sheet is back at the values of an earlier run for {name_rows(newer)}. The "
                "newer runs stay, in case an old copy was saved over the sheet."
            )
        for name, awaited in self._awaited.items():
            if rows := sorted({runs[key].idx for key in awaited if key in runs}):
                yield f"The sweep {name} has yet to read from {name_rows(rows)}, so that stays."

    def still_unused(self, candidates: Sequence[_Candidate]) -> tuple[list[_Candidate], State]:
        """The candidates that nothing has come to need, and the state once they are gone."""
        emptied = {
            each.owner for each in candidates if each.kind is Kind.RUN
        } & self.superseded.keys()
        state = self.after_emptying(emptied)
        snapshots = (candidate.owner for candidate in candidates if candidate.kind is Kind.SNAPSHOT)
        unused: dict[Kind, Collection[str]] = {
            Kind.RUN: emptied,
            Kind.CHECKPOINT: {run.key for run in cleaning.finished(state.runs, self.needs)},
            Kind.PIN: cleaning.idle_pins(state.runs, self.needs),
            Kind.SNAPSHOT: {name for name in snapshots if not self.uses_snapshot(state, name)},
            Kind.LEFTOVER: {trash.TRASH},
        }
        return [
            candidate for candidate in candidates if candidate.owner in unused[candidate.kind]
        ], state

    @property
    def _workdir(self) -> Path:
        return self._paths.located(self.state.workdir)

    def _named_by(self, run: Run) -> set[str]:
        named = set[str]()
        for script in self.scripts[run.key] if cleaning.is_unfinished(run) else ():
            if script.paths is None:
                return set(self._references.everything)
            named |= self._references.of(script.paths, self._workdir)
        return named

    def _needs(self) -> cleaning.Needs:
        current, undecided, wanted = list[str](), set[str](), set[str]()
        for row in entries(self._paths, self.state, self.plan):
            for entry in row.with_stages:
                report = entry.report
                if report.stale or report.removed:
                    undecided.update(run.key for run in entry.runs)
                elif entry.run:
                    current.append(entry.run.key)
                if entry.match and (report.stale or entry.run is None):
                    wanted.update(entry.match.awaits)
        unsubmitted = paths_of_unsubmitted(self._paths, self.state, self.plan)
        wanted.update(self._references.of(unsubmitted, self._workdir), *self._awaited.values())
        runs = self.state.runs
        named = {key: self._named_by(run) - {key} for key, run in runs.items()}
        asked = {run.branch.pin for run in runs.values() if run.branch and run.branch.pin}
        pins = {pin for pin in asked if (self._paths.located(pin) / RECORD).exists()}
        return cleaning.Needs(current, undecided, wanted, named, pins)


class _Finder:
    """Walks the sweep's folders, and lists what may be deleted in `candidates`."""

    def __init__(self, paths: Paths, usage: _Usage) -> None:
        self._paths, self._usage, self._state = paths, usage, usage.state
        runs, old = usage.state.runs, usage.superseded
        self._roots = {root for root in map(self._root, runs.values()) if self._is_ours(root)}
        self._linked = trash.linked_from(
            paths.located(run.folder) for key, run in runs.items() if key not in old
        )
        folders = {key: candidate for key, run in old.items() for candidate in self._folder(run)}
        after = usage.after_emptying(folders)
        self.candidates = [
            *folders.values(),
            *self._checkpoints(cleaning.finished(after.runs, usage.needs)),
            *self._pins(cleaning.idle_pins(after.runs, usage.needs)),
            *self._snapshots(after),
        ]
        for root in sorted({*self._roots, paths.home}):
            self.candidates += self._candidate(
                Kind.LEFTOVER, trash.TRASH, root / trash.TRASH, None, root
            )

    def _root(self, run: Run) -> Path:
        return self._paths.located(run.folder).parent

    def _is_ours(self, root: Path) -> bool:
        """In a copy of a sweep's folder, `runs` may be a link to the runs of the original."""
        state = self._state
        was_copied = state.home != str(self._paths.home) and Path(state.home).exists()
        is_claimed = own_folder(root.parent, root.name, state.id) == root and not was_copied
        return is_claimed or root.resolve().is_relative_to(self._paths.base)

    def _candidate(
        self,
        kind: Kind,
        owner: str,
        path: Path,
        idx: int | None,
        root: Path,
        spared: Collection[Path] = (),
    ) -> Iterator[_Candidate]:
        """Yields nothing if the path lies behind a link, or if a run that stays links to it."""
        is_ours = root in self._roots or root == self._paths.home
        if is_ours and trash.lies_in(path, root) and path.resolve() not in self._linked:
            parts = trash.all_but(path, spared)
            if parts:
                yield _Candidate(kind, owner, path, idx, root, parts)

    def _results(self, run: Run) -> set[Path]:
        """The run's logs, metric files and scores, with the folders that hold them."""
        folder, scores = self._paths.located(run.folder), self._usage.scripts[run.key][0].results
        globs = {*self._state.settings.metric_files, *self._usage.plan.config.logs.files, scores}
        found = [file for pattern in globs if pattern for file in folder.glob(pattern)]
        found += (file for file in trash.files_in(folder) if any(map(file.match, _LOGS)))
        return trash.with_parents(file for each in found for file in trash.files_in(each))

    def _folder(self, run: Run) -> Iterator[_Candidate]:
        folder = self._paths.located(run.folder)
        return self._candidate(
            Kind.RUN, run.key, folder, run.idx, folder.parent, self._results(run)
        )

    def _checkpoints(self, finished: Sequence[Run]) -> Iterator[_Candidate]:
        # The name in `[branch] checkpoint` also finds the checkpoints of other rows that ran the
        # same command as the branch's parent.
        named: dict[str, dict[str, BranchPoint]] = {}
        for run in self._state.runs.values():
            if (point := run.branch) and point.name and (run.awaits[0] in self._state.runs):
                alike = named.setdefault(self._state.runs[run.awaits[0]].recipe, {})
                alike[re.sub(r"\d+", "", point.name)] = point
        for run in finished:
            points = named.get(run.recipe, {}).values()
            earlier = LAYOUTS.find_earlier(self._paths, run.folder, points)
            results = self._results(run) if earlier else ()
            for path in (path for path in earlier if path not in results):
                yield from self._candidate(Kind.CHECKPOINT, run.key, path, run.idx, self._root(run))

    def _pins(self, idle: dict[str, int]) -> Iterator[_Candidate]:
        for pin, idx in idle.items():
            path = self._paths.located(pin)
            written = trash.with_parents(
                file for copy in self._written_copies(pin) for file in trash.files_in(copy)
            )
            yield from self._candidate(Kind.PIN, pin, path, idx, path.parent.parent, written)

    def _written_copies(self, pin: str) -> Iterator[Path]:
        """A branch may have saved its result over its copy of the checkpoint, or beside it."""
        for key, run in self._state.runs.items():
            if run.branch and run.branch.pin == pin and key not in self._usage.superseded:
                saves = self._usage.scripts[key][0].saves
                if saves and saves.start_copy:
                    folder = self._paths.located(saves.start_copy)
                    if not Pin(self._paths, run.branch).is_all_in(folder):
                        yield folder

    def _snapshots(self, state: State) -> Iterator[_Candidate]:
        for name in sorted(filter(_SNAPSHOT.fullmatch, names_in(self._paths.snapshots))):
            folder = self._paths.snapshots / name
            if not (self._usage.uses_snapshot(state, name) or _was_written_to(folder)):
                yield from self._candidate(Kind.SNAPSHOT, name, folder, None, self._paths.home)


def _was_written_to(snapshot: Path) -> bool:
    """A snapshot of formats 1 and 2 is a folder, in which jobs may have saved under relative paths.

    A snapshot's links are made after its copies of the code, and so before any file of a job.
    """
    if not snapshot.is_dir():
        return False
    files = [file for file in trash.files_in(snapshot) if "__pycache__" not in file.parts]
    made = min((file.lstat().st_mtime_ns for file in files if file.is_symlink()), default=0)
    return any(file.lstat().st_mtime_ns > made for file in files if not file.is_symlink())
