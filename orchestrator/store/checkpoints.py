"""A parent's checkpoints: which are whole, pinning one, and handing it to a branch.

A pin is a folder of hard links, so it takes no room until the trainer deletes its own copy.
"""

import errno
import glob
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.script import LAST_STEP, BranchPoint
from orchestrator.store.files import names_in, replace_file
from orchestrator.store.paths import Paths

TRACKER = "latest_checkpointed_iteration.txt"  # Megatron's.
_RECORD = "pin.json"
_NO_HARD_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP)


def _megatron_is_whole(path: Path, step: int) -> bool | None:
    """The folder exists long before an asynchronous save has ended, and the tracker only then."""
    tracker = path.with_name(TRACKER)
    if not tracker.exists():
        return False if any(path.glob("*.distcp")) or any(path.glob("mp_rank_*")) else None
    saved = tracker.read_text().strip()
    return saved.isdecimal() and int(saved) >= step


def _trainer_is_whole(path: Path, step: int) -> bool | None:
    """Hugging Face's Trainer writes its state last."""
    state = path / "trainer_state.json"
    if (path / "checkpoint-is-incomplete.txt").exists():
        return False
    try:
        return bool(json.loads(state.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        return False


def _reference_is_whole(path: Path, step: int) -> bool | None:
    """The reference trainers rename a checkpoint into place."""
    return (path / "progress.json").exists() or None


class Layout(NamedTuple):
    name: str  # A regex whose group is the step.
    is_whole: Callable[[Path, int], bool | None]  # None if nothing shows that it has this layout.


MEGATRON = Layout(r"iter_(\d{7,})", _megatron_is_whole)
LAYOUTS = (
    MEGATRON,
    Layout(r"checkpoint-(\d+)", _trainer_is_whole),
    Layout(r"step-(\d{9})", _reference_is_whole),
)


class _Pinned(Struct, frozen=True):
    step: int
    name: str  # The checkpoint's path in the parent's folder.


class Checkpoints:
    """`logged` is the step that the parent's latest attempt has reached."""

    def __init__(self, paths: Paths, point: BranchPoint, logged: int | None, done: bool) -> None:
        self._point, self._logged, self._done = point.as_asked, logged or 0, done
        self._folder, self._pin = paths.located(point.folder), paths.located(point.pin)

    def look(self, *, pin: bool) -> BranchPoint:
        """The point, with what there is of it. Without `pin`, a whole checkpoint counts as one."""
        point = self._point
        if record := _record(self._pin):
            return replace(point, pinned=record.step)
        if point.step is None and not self._done:
            return point
        saved = self._saved()
        whole = [step for step in sorted(saved) if self._is_whole(saved[step], step)]
        step = point.step if point.step is not None else max([self._logged, *whole])
        if step in whole:
            if pin:
                self._make_pin(saved[step], step)
            return replace(point, pinned=step)
        if record := _record(self._pin):  # The runner pinned it just before it was deleted.
            return replace(point, pinned=record.step)
        is_gone = self._done or (step not in saved and step < max(whole, default=0))
        return replace(point, instead=tuple(whole)) if is_gone else point

    def whole_steps(self) -> list[int]:
        saved = self._saved()
        return [step for step in sorted(saved) if self._is_whole(saved[step], step)]

    def _saved(self) -> dict[int, Path]:
        """By step, the parent's checkpoints that are named like the one that is wanted."""
        name, step = self._point.name, self._point.step
        if not name:
            names = names_in(self._folder)
            found = (re.fullmatch(layout.name, each) for each in names for layout in LAYOUTS)
            return {int(match[1]): self._folder / match[0] for match in found if match}
        number = self._logged if step is None else step  # A finished parent's may be in the name.
        parts = re.split(LAST_STEP if LAST_STEP in name else rf"(?<!\d)0*{number}(?!\d)", name)
        wildcards = "*".join(glob.escape(part).replace("[*]", "*") for part in parts)
        numbered = r"(\d+)".join(re.escape(part).replace(r"\*", ".*?") for part in parts)
        saved: dict[int, Path] = {}
        for path in self._folder.glob(re.sub(r"\*+", "*", wildcards)):
            if match := re.fullmatch(numbered, str(path.relative_to(self._folder))):
                steps = set(map(int, match.groups())) or {number}
                saved |= dict.fromkeys(steps if len(steps) == 1 else (), path)
        return saved

    def _is_whole(self, path: Path, step: int) -> bool:
        layout = _layout_of(path.name)
        try:
            known = layout.is_whole(path, step) if layout else None
        except OSError:  # The trainer is deleting it.
            return False
        trained_on = self._done or self._logged > step
        return bool(self._point.name and trained_on) if known is None else known

    def _make_pin(self, source: Path, step: int) -> None:
        """A pass and the runner may both try. The pin appears whole, or not at all."""
        draft = self._pin.with_name(f".{self._pin.name}.{os.urandom(4).hex()}")
        name = self._point.pinned_name.replace(LAST_STEP, str(step))
        try:
            before = _sizes(source)
            draft.mkdir(parents=True)
            _duplicate(source, draft / name, _link)
            if not before == _sizes(draft / name) == _sizes(source):
                raise OSError(errno.EAGAIN, "it changed while it was being pinned", str(source))
            record = _Pinned(step, str(source.relative_to(self._folder)))
            replace_file(draft / _RECORD, msgspec.json.encode(record))
            draft.rename(self._pin)
        except OSError:
            if not _record(self._pin):
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def hand_over(paths: Paths, point: BranchPoint) -> None:
    """Put the checkpoint where the branch's trainer would have saved it, so that it resumes."""
    pin = paths.located(point.pin)
    if not (record := _record(pin)):
        raise FileNotFoundError(errno.ENOENT, "its parent's checkpoint is gone", str(pin))
    if not point.into:
        return
    source = pin / point.pinned_name.replace(LAST_STEP, str(record.step))
    target = paths.located(point.into) / record.name
    layout = _layout_of(target.name)
    if not target.exists():
        draft = target.with_name(f".{target.name}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(draft, ignore_errors=True)
        # An unknown trainer may rewrite a file in place, which would reach the parent's by a link.
        _duplicate(source, draft, _link if layout else shutil.copy2)
        draft.rename(target)
    if layout is MEGATRON and not target.with_name(TRACKER).exists():
        replace_file(target.with_name(TRACKER), str(record.step).encode())


def _layout_of(name: str) -> Layout | None:
    return next((layout for layout in LAYOUTS if re.fullmatch(layout.name, name)), None)


def _record(pin: Path) -> _Pinned | None:
    try:
        return msgspec.json.decode((pin / _RECORD).read_bytes(), type=_Pinned)
    except FileNotFoundError:
        return None


def _duplicate(source: Path, target: Path, one_file: Callable[[str, str], object]) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=one_file)
    else:
        one_file(str(source), str(target))


def _link(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        shutil.copy2(source, target)


def _sizes(path: Path) -> list[int]:
    walked = (
        Path(top, name) for top, _, names in os.walk(path, followlinks=True) for name in names
    )
    return sorted(file.stat().st_size for file in (walked if path.is_dir() else [path]))
