"""A node as `sweep debug` runs it: today's script, with all its output led to a scratch folder."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.errors import RowError
from orchestrator.model.script import BranchPoint, Request, Script
from orchestrator.model.state import Run, State
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.nodes import NodeId
from orchestrator.plan.redirects import Redirects, Shell, paths_in
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match
from orchestrator.render.script import RenderedRow
from orchestrator.store.paths import Paths

CLOCK_SKEW = 2  # Seconds by which a file server's clock may differ from a node's.
_MOST_ROWS = 50  # Whose scripts are compared, to tell a row's own paths from shared ones.
_MOST_ENTRIES = 20_000  # A folder with more holds data, and not a folder for each row.
_SOURCE_CODE = (".py", ".sh")  # Such a file is no output, even if it was edited during the run.
# The script's own choice of these would lead back to the row's W&B run.
_SETS_WANDB = re.compile(r"(?<![\w${])WANDB_(?:MODE|RUN_ID|RESUME)=")


class ScratchRun(Struct, frozen=True):
    """Nothing of it is on the disk yet."""

    folder: Path  # It holds all the others.
    run_dir: Path
    script: Script
    request: Request
    variables: dict[str, str]  # Those of this process that named an output, with their new values.
    branch: BranchPoint | None  # With its pin in the scratch folder.
    real_branch: BranchPoint | None
    own: dict[Path, Path]  # What the node's run wrote, and the place of each in the scratch folder.
    followed: dict[Path, Path]  # The same for the runs that a stage follows.
    redirected: dict[Path, Path]  # What the script named itself.
    links: dict[Path, Path]  # The rest of a folder that rows share, which the script may read.
    absent: list[Path]  # Only this row names these, and they do not exist. It may create them.


class Scratch:
    """It reads the disk, and writes nothing."""

    def __init__(
        self, paths: Paths, state: State, plan: Plan, matches: Mapping[NodeId, Match]
    ) -> None:
        self._paths, self._matches = paths, matches
        self._workdir, self._logs = paths.located(state.workdir), state.logs
        self._freezer = Freezer(paths, state, plan)
        self._state, self._plan = state, plan
        self.root = self._freezer.root
        self._targets: dict[Path, Path] = {}

    def run_of(self, match: Match, folder: Path) -> ScratchRun:
        """Raises RowError."""
        (idx, stage), run = match.node.id, match.run
        real = self._rendered(match)
        if real.script is None or real.faults:
            raise RowError(" ".join(real.faults))
        run_dir = folder / "-".join(filter(None, [f"idx_{idx}", stage, "debug"]))
        followed = {each.node.stage: each for each in _followed_by_stage(match)}
        copied: dict[Path, Path] = {}
        for name, each in followed.items():
            place = folder / "-".join(filter(None, [f"idx_{idx}", name, "debug"]))
            copied |= self._outputs(each, folder, place)
        own = self._outputs(match, folder, run_dir)
        freezer = Freezer(self._paths, self._state, self._plan, scratch=folder)
        rendered = freezer.render(self._moved(match), str(run_dir), run)
        if rendered.script is None:
            raise RowError(" ".join(rendered.faults))
        script, saves = rendered.script, rendered.script.saves
        saved_in = [self._saved_in(each) for each in (real.script, script)]
        for path in filter(None, saved_in):
            if not path.is_relative_to(folder.resolve()) and not self._target_of(path):
                kept = run and self._saved_in(self._freezer.script_of(run))
                self._targets[path] = (kept and self._target_of(kept)) or run_dir / "output"
        links: dict[Path, Path] = {}
        for path, stand_in in self._shared_outputs(match, real.script.text, folder):
            of_row = _entries_of_row(match, path)
            own |= {each: stand_in / each.name for each in of_row}
            links |= {each: stand_in / each.name for each in path.iterdir() if each not in of_row}
        absent = []
        for word, path in self._named_only_by(match, real.script.text).items():
            if not os.path.lexists(path) and not self._target_of(path):
                is_numbered = "/" in word and re.search(rf"(?<![\d.]){idx}(?!\.?\d)", path.name)
                if is_numbered:
                    self._add_target(path, folder)
                else:
                    absent.append(path)
        keys = {path.name: to for path, to in self._targets.items() if to.parent == folder}
        redirects = Redirects(self._targets, keys)
        inherited = {k: redirects.value(v, Shell({}, self._workdir)) for k, v in os.environ.items()}
        variables = {k: v for k, v in inherited.items() if v != os.environ[k]}
        shell = self._shell(idx, run_dir, variables)
        text = _SETS_WANDB.sub(r"UNUSED_\g<0>", redirects.script(script.text, shell))
        if saves and (kept_in := saved_in[1]) and (target := self._target_of(kept_in)):
            if not any(map(kept_in.is_relative_to, redirects.used)):
                raise RowError(f"it would save in {kept_in}. Make that from {{{{ run_dir }}}}.")
            saves = replace(saves, folder=str(target))
        branch = rendered.branch
        if branch and branch.into and (target := self._target_of(self._real(branch.into))):
            branch = replace(branch, into=str(target))
        return ScratchRun(
            folder=folder,
            run_dir=run_dir,
            script=replace(script, text=text, saves=saves),
            request=real.resources,
            variables=variables,
            branch=branch,
            real_branch=real.branch,
            own=own,
            followed=copied,
            redirected={path: self._targets[path] for path in sorted(redirects.used)},
            links=links,
            absent=absent,
        )

    def _rendered(self, match: Match) -> RenderedRow:
        return self._freezer.render(match, self._folder(match), match.run)

    def _folder(self, match: Match) -> str:
        return match.run.folder if match.run else self._next_folder(match)

    def _next_folder(self, match: Match) -> str:
        idx, stage = match.node.id
        return self._freezer.folder(
            idx, match.history[-1].number + 1 if match.history else 1, stage
        )

    def _real(self, stored: str) -> Path:
        return self._paths.located(stored).resolve()

    def _saved_in(self, script: Script) -> Path | None:
        return self._real(script.saves.folder) if script.saves and script.saves.folder else None

    def _shell(self, idx: int, run_dir: Path, more: Mapping[str, str] = {}) -> Shell:
        ours = {"SWEEP_IDX": idx, "SWEEP_RUN_DIR": run_dir, "SLURM_SUBMIT_DIR": self._workdir}
        return Shell({**os.environ, **more} | {k: str(v) for k, v in ours.items()}, self._workdir)

    def _target_of(self, path: Path) -> Path | None:
        above = next((each for each in (path, *path.parents) if each in self._targets), None)
        return above and self._targets[above] / path.relative_to(above)

    def _add_target(self, path: Path, folder: Path) -> None:
        self._targets[path] = folder / f"output-{len(self._targets)}" / path.name

    def _outputs(self, match: Match, folder: Path, run_dir: Path) -> dict[Path, Path]:
        """Give a target to each folder of the node. Returns those that its current run wrote."""
        for stored in (self._next_folder(match), *(run.folder for run in match.history)):
            self._targets[self._real(stored)] = run_dir
        if not (run := match.run):
            return {}
        script, written = self._freezer.script_of(run), [self._real(run.folder)]
        named = self._named_only_by(match, script.text).values()
        found = [self._saved_in(script), *(path for path in named if _was_written_by(run, path))]
        for path in sorted(filter(None, found)):
            if not self._target_of(path):
                self._add_target(path, folder)
                written.append(path)
        return {path: self._targets[path] for path in written}

    def _moved(self, match: Match) -> Match:
        """A stage may write to the folders that it follows, so it is given copies of them."""

        def copied(each: Match) -> Match:
            run = each.run and replace(
                each.run, folder=str(self._targets[self._real(each.run.folder)])
            )
            return replace(self._moved(each), run=run)

        followed = list(map(copied, match.followed)) if match.node.stage else match.followed
        return replace(match, followed=followed)

    def _shared_outputs(self, match: Match, text: str, folder: Path) -> Iterator[tuple[Path, Path]]:
        """Give a target to each folder in which the trainer makes one for the row by itself.

        For a row that has yet to run, another row shows which those are.
        """
        alike = (each for (_, stage), each in self._matches.items() if stage == match.node.stage)
        witness = next((each for each in (match, *alike) if each.run and each.run.attempts), None)
        for path in sorted(set(self._named_by(match, text).values())):
            if witness and not self._target_of(path) and _entries_of_row(witness, path):
                self._add_target(path, folder)
                yield path, self._targets[path]

    def _named_by(self, match: Match, text: str) -> dict[str, Path]:
        """By word, less the run folder and the folders above it and the sweep's other files."""
        run_dir = self._real(self._folder(match))
        ours = (run_dir, self._workdir.resolve(), self._real(self._logs), self._paths.home)
        return {
            word: path
            for word, path in paths_in(text, self._shell(match.node.row.idx, run_dir))
            if not (path.is_relative_to(run_dir) or any(each.is_relative_to(path) for each in ours))
        }

    def _named_only_by(self, match: Match, text: str) -> dict[str, Path]:
        """The paths that the script names, less those that another row's names too."""
        (idx, stage), named = match.node.id, self._named_by(match, text)
        if (parent := match.node.row.parent) is not None:  # Its folders are its own to name.
            theirs = self._paths_of(self._matches[parent, ""])
            named = {word: path for word, path in named.items() if path not in theirs}
        others = [m for (i, s), m in self._matches.items() if s == stage and i != idx]
        for other in sorted(others, key=lambda each: abs(each.node.row.idx - idx))[:_MOST_ROWS]:
            theirs = self._paths_of(other)
            named = {word: path for word, path in named.items() if path not in theirs}
        return named

    def _paths_of(self, match: Match) -> set[Path]:
        script = self._freezer.script_of(match.run) if match.run else self._rendered(match).script
        shell = self._shell(match.node.row.idx, self._real(self._folder(match)))
        return {path for _, path in paths_in(script.text if script else "", shell)}


def _followed_by_stage(match: Match) -> Iterator[Match]:
    for each in match.followed if match.node.stage else ():
        yield each
        yield from _followed_by_stage(each)


def _entries_of_row(match: Match, folder: Path) -> list[Path]:
    """What the run wrote in a shared folder. Rows run side by side, so names decide among those."""
    written = []
    with suppress(OSError):
        entries = list(islice(folder.iterdir(), _MOST_ENTRIES))
        is_public = folder.stat().st_mode & stat.S_ISVTX  # As /tmp is.
        if match.run and len(entries) < _MOST_ENTRIES and not is_public:
            written = [each for each in entries if _was_written_by(match.run, each)]
    row = match.node.row
    values = {str(row.idx), *(str(each.value) for each in row.cells.values())}
    patterns = [rf"(?<![\d.]){re.escape(value)}(?!\.?\d)" for value in values]
    scores = {each: sum(bool(re.search(p, each.name)) for p in patterns) for each in written}
    return [each for each, score in scores.items() if score and score == max(scores.values())]


def _was_written_by(run: Run, path: Path) -> bool:
    """Whether the file, or all that the folder holds, dates from the run's attempts."""
    if not run.attempts or path.suffix in _SOURCE_CODE or path.name == "__pycache__":
        return False
    with suppress(OSError):
        if not (path.is_dir() or path.is_file()):
            return False
        first, last = run.attempts[0], run.attempts[-1]
        times = [each.lstat().st_mtime for each in ([*path.iterdir()] if path.is_dir() else [path])]
        times = times or [path.stat().st_mtime]
        is_after_it = last.ended and min(times) > last.updated + CLOCK_SKEW
        return min(times) >= int(first.started) and not is_after_it
    return False
