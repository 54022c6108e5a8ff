"""`debug`: one row in the foreground, in a scratch folder. It takes no lock and saves no state."""

import os
import shutil
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.api import InteractiveJob
from orchestrator.backends.choice import scheduler_of
from orchestrator.backends.survey import Survey
from orchestrator.commands.ownership import new_state
from orchestrator.commands.status import overview
from orchestrator.frameworks.checkpoints import LAYOUTS
from orchestrator.frameworks.huggingface.ownership import OutputFolder
from orchestrator.model.attempt import latest_progress
from orchestrator.model.errors import InputError, RowError, SweepError, refusal
from orchestrator.model.script import LAST_STEP, BranchPoint
from orchestrator.model.state import Run, Status, run_id
from orchestrator.plan.rows import Plan
from orchestrator.plan.scratch import Scratch, ScratchRun
from orchestrator.plan.staleness import Match, matches
from orchestrator.results.selection import Selection
from orchestrator.runner.debug import SCRIPT, TICKET, DebugTicket
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.checkpoints import Checkpoints, hand_over
from orchestrator.store.paths import Paths, ignore_in_git
from orchestrator.store.pins import Pin
from orchestrator.store.state_file import load_state

SCRATCH = ".debug"  # Beside the run folders, and hidden from a script that lists those.


class Debugged(Struct, frozen=True):
    exit_code: int
    folder: Path | None  # The scratch folder, unless nothing was left in it.


class Debugger:
    def __init__(
        self, paths: Paths, sheet: Path, backend: str | None, tell: Callable[[str], None]
    ) -> None:
        self._paths, self._sheet, self._tell = paths, sheet, tell
        stored = load_state(paths)
        self._plan = Plan.load(sheet, stored)
        config = self._plan.config
        survey = Survey(backend or config.backend, config, stored, with_cap=False)
        if survey.unreachable:
            raise SweepError(f"{survey.unreachable}. To run on this machine, use --backend local.")
        self._state = replace(stored or new_state(paths, sheet, survey.site), site=survey.site)

    def run(self, idx: int, stage: str, *, resume: bool, terminal: bool) -> Debugged:
        entries = overview(self._paths, self._sheet).entries
        Selection(idx, stage=stage or None).apply(entries)  # It refuses an unknown row or stage.
        seen = (run for entry in entries for each in entry.with_stages for run in each.runs)
        self._state = state = self._state.with_runs(seen)
        found = matches(self._plan, state)
        if not (match := found.get((idx, stage))):
            raise InputError(f"Row {idx} is no longer in {self._sheet.name}. Put it back first.")
        scratch = Scratch(self._paths, state, self._plan, found)
        name = f"idx_{idx}-{os.urandom(3).hex()}"
        try:
            run = scratch.run_of(match, scratch.root / SCRATCH / name)
        except RowError as error:
            raise refusal(self._sheet.name, {idx: [str(error)]}) from None
        if resume and not any(path.is_file() or any(path.glob("*")) for path in run.own):
            raise InputError(f"Row {idx} has saved nothing to resume from. Leave --resume out.")
        scheduler = scheduler_of(self._paths, state)
        what = f"row {idx}, stage {stage}" if stage else f"row {idx}"
        self._tell(
            f"{self._paths.name}, {what}: with today's sheet, config and code, "
            f"on {scheduler.place(state.site)}, in {_shown(run.run_dir)}"
        )
        for path, target in run.redirected.items():
            self._tell(f"In place of {_shown(path)}, it gets {_shown(target)}")
        try:
            self._prepare(run, match, resume)
        except BaseException:
            shutil.rmtree(run.folder, ignore_errors=True)
            raise
        command = [sys.executable, "-P", "-m", "orchestrator.runner.debug", str(run.folder)]
        workdir = self._paths.located(state.workdir)
        job = InteractiveJob(
            f"debug-{name}", run.request, command, workdir, run.variables, terminal
        )
        try:
            exit_code = scheduler.run_interactively(job)
        finally:
            self._collect_new_outputs(run, match)
            _remove_if_empty(run.folder)
        return Debugged(exit_code, run.folder if run.folder.exists() else None)

    def _prepare(self, run: ScratchRun, match: Match, resume: bool) -> None:
        """Fill the scratch folder. It is private, since the script may hold a secret."""
        run.folder.parent.mkdir(parents=True, exist_ok=True)
        ignore_in_git(run.folder.parent)
        run.folder.mkdir(0o700)
        for path, target in run.redirected.items():
            (target if path.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
        for path, link in run.links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        run.run_dir.mkdir(exist_ok=True)
        # A single file may be read as well as written, so it is always copied.
        own = {path: target for path, target in run.own.items() if resume or path.is_file()}
        earlier = [each for path in own for each in self._earlier_checkpoints(path)]
        self._copy(run.followed | own, earlier)
        script, debug_id = run.script, run_id(self._state.id, f"debug-{run.folder.name}")
        if run.branch and run.real_branch:
            has_own = resume and match.run is not None and match.run.progressed
            step = self._take_parents_checkpoint(run, match, has_own)
            script = replace(script, text=script.text.replace(LAST_STEP, str(step)))
        if script.saves and script.saves.folder and Path(script.saves.folder) != run.run_dir:
            OutputFolder(Path(script.saves.folder)).take(debug_id)
        ticket = DebugTicket(
            home=str(self._paths.home),
            backend=self._state.site.backend,
            idx=match.node.row.idx,
            run_id=debug_id,
            run_dir=str(run.run_dir),
            script=script,
            request=run.request,
        )
        (run.folder / SCRIPT).write_text(script.text, encoding="utf-8")
        (run.folder / TICKET).write_bytes(msgspec.json.encode(ticket))

    def _earlier_checkpoints(self, path: Path) -> list[Path]:
        return LAYOUTS.find_earlier(self._paths, str(path), ()) if path.is_dir() else []

    def _copy(self, targets: Mapping[Path, Path], left_out: Collection[Path]) -> None:
        """Links are followed, since a write through one would reach the original."""

        def unwanted(folder: str, names: list[str]) -> list[str]:
            paths = (Path(folder, name) for name in names)
            return [p.name for p in paths if p in left_out or not (p.is_dir() or p.is_file())]

        def copy_file(source: str, target: str) -> None:
            with suppress(FileNotFoundError):  # A running trainer has just deleted it.
                shutil.copy2(source, target)

        for source, target in targets.items():
            if source.exists():
                self._tell(f"Copying {_shown(source)}")
                target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, False, unwanted, copy_file, dirs_exist_ok=True)
            else:
                copy_file(str(source), str(target))

    def _take_parents_checkpoint(self, run: ScratchRun, match: Match, has_own: bool) -> int:
        """Pin it in the scratch folder, hand it over as a runner would, and return its step."""
        point, real, parent = run.branch, run.real_branch, match.followed[0].run
        assert point and real and parent
        step = self._pinned_step(point, real, parent)
        copy_in = run.script.saves.start_copy if run.script.saves else ""
        if step is None and not has_own:
            where = "its end" if point.step is None else f"step {point.step}"
            raise InputError(
                f"Row {match.node.row.idx} starts from row {point.idx} at {where}, which has no "
                f"checkpoint there. `sweep show {point.idx}` says where that row stands."
            )
        if point.pin and step is not None and (copy_in or not has_own):
            self._tell(f"Copying step {step} of row {point.idx}")
            hand_over(self._paths, point, LAYOUTS, copy_in, has_run=False)
        return step or point.step or latest_progress(parent.attempts).step or 0

    def _pinned_step(self, point: BranchPoint, real: BranchPoint, parent: Run) -> int | None:
        logged, is_done = latest_progress(parent.attempts).step, parent.status is Status.DONE
        if not point.pin:
            return (logged or 0) if is_done else None
        pin = Pin(self._paths, real)
        if (record := pin.record()) and not pin.changed_files(record):
            Pin(self._paths, point).save(pin.checkpoint(record), record)
            return record.step
        return Checkpoints(self._paths, point, logged, is_done, LAYOUTS).look(pin=True).pinned

    def _collect_new_outputs(self, run: ScratchRun, match: Match) -> None:
        """Move what the script wrote at the row's own paths, or the row would resume from it."""
        latest = load_state(self._paths)
        runs = latest.runs.values() if latest else ()
        for each in (r for r in runs if r.idx == match.node.row.idx):
            known = self._state.runs.get(each.key)
            attempts = AttemptFiles(self._paths, each.key).read()
            if len(attempts) > len(known.attempts if known else ()) or (
                known and known.status is Status.RUNNING
            ):
                return  # The row itself may have made them.
        for number, path in enumerate(sorted(set(run.absent))):
            if os.path.lexists(path):
                target = run.folder / f"new-{number}" / path.name
                target.parent.mkdir()
                shutil.move(path, target)
                self._tell(f"It wrote {_shown(path)}, which was moved to {_shown(target)}")


def _remove_if_empty(folder: Path) -> None:
    """The pin goes in any case, since its links would keep a deleted checkpoint on the disk."""
    shutil.rmtree(folder / "pins", ignore_errors=True)
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    if all(path.parent == folder for path in files):
        shutil.rmtree(folder, ignore_errors=True)


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
