"""Finding checkpoints by their layout or by a name, and telling whether their save has ended."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from orchestrator.model.script import LAST_STEP, BranchPoint
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths


class Layout(NamedTuple):
    """How a trainer names and writes its checkpoints. frameworks/ declares one for each."""

    name: str  # A regex whose group is the step.
    is_whole: Callable[[Path, int], bool | None]  # None if nothing shows that it has this layout.
    unfinished_marker: str | None = None  # A file that a checkpoint holds until its save has ended.
    # If the trainer may save a step again in place, the file that it then writes last.
    rewritten_last: str | None = None
    # The name of the checkpoint that a checkpoint, or their folder, records as the best.
    best_in: Callable[[Path], str | None] | None = None
    forget_best: Callable[[Path], None] | None = None  # Removes that record from a branch's copy.
    # Makes the trainer resume from a checkpoint that was copied to where it saves.
    mark_as_latest: Callable[[Path, int], None] | None = None


class Layouts:
    def __init__(self, *layouts: Layout) -> None:
        self._layouts = layouts

    def of(self, name: str) -> Layout | None:
        return next((layout for layout in self._layouts if re.fullmatch(layout.name, name)), None)

    def is_whole(self, path: Path, step: int) -> bool | None:
        """Whether the checkpoint is whole, or None if it has no layout that we know."""
        layout = self.of(path.name)
        try:
            return layout.is_whole(path, step) if layout else None
        except NotADirectoryError:
            return None
        except OSError:  # The trainer is deleting it.
            return False

    def is_marked_unfinished(self, files: Iterable[str]) -> bool:
        """Whether the files of a checkpoint, of any name, show that its save has not ended.

        A trainer may keep a marker there while it saves. torch.distributed.checkpoint
        writes `.metadata` beside its shards once every rank has finished.
        """
        paths = set(map(Path, files))
        markers = (Path(each.unfinished_marker) for each in self._layouts if each.unfinished_marker)
        return not paths.isdisjoint(markers) or any(
            path.suffix == ".distcp" and path.with_name(".metadata") not in paths for path in paths
        )

    def find(self, folder: Path, name: str, number: int) -> dict[int, list[Path]]:
        """By step, what is named as `name` is for the step `number`, or else in a known layout."""
        if not name:
            found = (
                re.fullmatch(layout.name, each)
                for each in names_in(folder)
                for layout in self._layouts
            )
            return {int(match[1]): [folder / match[0]] for match in found if match}
        parts = re.split(LAST_STEP if LAST_STEP in name else _digits_of(number), name)
        wildcards = "*".join(glob.escape(part).replace("[*]", "*") for part in parts)
        numbered = r"(\d+)".join(re.escape(part).replace(r"\*", ".*?") for part in parts)
        saved: dict[int, list[Path]] = {}
        for path in sorted(folder.glob(re.sub(r"\*+", "*", wildcards))):
            if match := re.fullmatch(numbered, str(path.relative_to(folder))):
                steps = set(map(int, match.groups())) or {number}
                if len(steps) == 1:
                    saved.setdefault(steps.pop(), []).append(path)
        # A name such as `ckpt-*` matches every save, of which one may be named for the step.
        alike = saved.get(number, [])
        if exact := [path for path in alike if re.search(_digits_of(number), path.name)]:
            saved[number] = exact
        return saved

    def find_whole(self, folder: Path, name: str = "", number: int = 0) -> dict[int, Path]:
        """By rising step, those of a finished run, or those whose layout shows them to be whole."""
        whole = {}
        for step, (path, *others) in sorted(self.find(folder, name, number).items()):
            known = self.is_whole(path, step)
            if not others and (bool(name) if known is None else known):
                whole[step] = path
        return whole

    def find_earlier(self, paths: Paths, folder: str, named: Iterable[BranchPoint]) -> list[Path]:
        """A finished run's whole checkpoints, less the last and the best of each series.

        A series has a known layout and lies in the run folder or just below, or a branch names it.
        """
        top = paths.located(folder)
        below = [top / name for name in sorted(names_in(top)) if not self.of(name)]
        places = [top, *(place for place in below if os.access(place, os.R_OK))]
        series = [self.find_whole(place) for place in places if place.is_dir()]
        series += [self.find_whole(top, each.name, each.step or each.pinned or 0) for each in named]
        earlier, kept = list[Path](), set[Path]()
        for whole in map(dict.values, series):
            for layout in dict.fromkeys(self.of(path.name) for path in whole):
                *others, last = (path for path in whole if self.of(path.name) is layout)
                earlier += others
                kept |= {last, *self._best_beside(last)}
        return [path for path in dict.fromkeys(earlier) if path not in kept]

    def forget_best(self, copy: Path) -> None:
        """Every layout is tried, since a branch may give a known trainer's checkpoint any name."""
        for layout in self._layouts:
            if layout.forget_best:
                layout.forget_best(copy)

    def _best_beside(self, last: Path) -> list[Path]:
        finders = [layout.best_in for layout in self._layouts if layout.best_in]
        names = (best_in(folder) for best_in in finders for folder in (last, last.parent))
        return [last.with_name(name) for name in names if name]


def _digits_of(step: int) -> str:
    return rf"(?<!\d)0*{step}(?!\d)"
