"""When a parent's checkpoint is pinned, and how it is checked again and handed to a branch."""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.store import file_trees
from orchestrator.store.checkpoint_layouts import Layouts
from orchestrator.store.file_trees import Tree
from orchestrator.store.pins import Pin, PinRecord

if TYPE_CHECKING:
    from orchestrator.model.script import BranchPoint, CheckpointFlaw
    from orchestrator.store.paths import Paths

QUIET = 30.0  # Seconds without a write, after which a save with no marker has ended.
LONGEST_WAIT = 300.0  # Seconds for which a branch waits for a checkpoint that has grown again.
# A runner that outlives an upgrade may import this module late, and then hands it no layouts. It
# pins the checkpoints that a branch names, and leaves the others to a pass.
_NO_LAYOUTS = Layouts()


class Checkpoints:
    """The parent's checkpoints, as they bear on one branch point.

    `logged` is the step that the parent has reached, in an attempt that is known to have lived
    until `alive_at`, by default now. If that attempt was cut short, the parent has `stopped`.
    """

    def __init__(
        self,
        paths: Paths,
        point: BranchPoint,
        logged: int | None,
        done: bool,
        layouts: Layouts = _NO_LAYOUTS,
        *,
        alive_at: float | None = None,
        stopped: bool = False,
    ) -> None:
        self.is_begun = False  # `look` has found the checkpoint, whole or not.
        self.flaw: CheckpointFlaw | None = None  # Why `look` will not take what it has found.
        self._point, self._logged, self._done = point.as_asked, logged or 0, done
        self._alive_at, self._stopped = alive_at or time.time(), stopped
        self._folder, self._pin = paths.located(point.folder), Pin(paths, point)
        self._layouts = layouts

    def look(self, *, pin: bool) -> BranchPoint:
        """The point with what was found. Without `pin`, a whole checkpoint counts as pinned."""
        point = self._point
        if record := self._pin.record():
            if pin:
                self._pin.drop_draft()
                with suppress(OSError):  # The branch's runner tries again.
                    _renew(self._pin, record, self._folder, self._layouts, patience=0)
            return replace(point, pinned=record.step)
        if point.step is None and not self._done:
            return point
        number = self._logged if point.step is None else point.step
        saved = self._layouts.find(self._folder, point.name, number)
        passed = [step for step, (path, *_) in sorted(saved.items()) if self._is_past(path, step)]
        step = max([number, *passed]) if point.step is None else number
        self.is_begun = step in saved
        is_overtaken = self._done or step < max(passed, default=0)
        # Every save goes to a name without a number, so only the parent's last can be told.
        is_unnumbered = point.name and point.step is not None and not re.search(r"\d", point.name)
        if is_unnumbered and not (self._done and self._logged == step):
            self.flaw = "unnumbered" if self._done or self._logged > step else None
        elif step not in saved:
            if is_overtaken and self._take_draft(saved, pin):
                return replace(point, pinned=step)
        elif len(saved[step]) > 1:
            self.flaw = "ambiguous" if is_overtaken else None
        elif self._take(step, saved, pin):
            return replace(point, pinned=step)
        elif self._done:
            self.flaw = "unfinished"
        if record := self._pin.record():  # The runner pinned it just before it was deleted.
            return replace(point, pinned=record.step)
        if self.flaw or (is_overtaken and step not in saved):
            return replace(point, instead=tuple(each for each in passed if each != step))
        return point

    def _is_past(self, path: Path, step: int) -> bool:
        """Whether the parent has saved at this step and gone on, as far as a glance shows."""
        known = self._layouts.is_whole(path, step)
        if not self._point.name:
            return bool(known)
        return known is not False and (self._done or self._logged > step)

    def _take(self, step: int, saved: dict[int, list[Path]], pin: bool) -> bool:
        """Whether the checkpoint is whole. One that may not be yet is kept as a draft."""
        [source] = saved[step]
        is_past, is_own_layout = self._is_past(source, step), bool(self._point.name)
        if not is_own_layout and not (is_past and pin):
            return is_past
        record = PinRecord(step, str(source.relative_to(self._folder)), file_trees.scan(source))
        if record.tree == Tree():  # It was deleted just now, or is a link to nothing.
            return False
        is_whole = is_past and (not is_own_layout or self._save_has_ended(record, saved))
        if pin and is_whole:
            self._pin.draft.save(source, record)
            self._pin.take_draft(record)
        elif pin and not self._done:
            self._pin.draft.follow(source, record)
        return is_whole

    def _save_has_ended(self, record: PinRecord, saved: dict[int, list[Path]]) -> bool:
        """For a layout of the user's own. A later step proves nothing, as a thread may save."""
        if self._layouts.is_marked_unfinished(record.tree.files):
            return False
        # One other checkpoint may hold a stray file, which must not keep a branch waiting for good.
        if _lacks_a_file(record, saved, least_others=2 if self._done else 1):
            return False
        is_quiet = self._alive_at - record.tree.changed_at >= QUIET
        saved_again = any(record.step < step < self._logged for step in saved)
        return self._done or is_quiet or (self._stopped and saved_again)

    def _take_draft(self, saved: dict[int, list[Path]], pin: bool) -> bool:
        """The parent has deleted the checkpoint for a later one, so its save had ended."""
        draft = self._pin.draft.record()
        if draft is None or self._pin.draft.changed_files(draft):
            return False
        if self._layouts.is_marked_unfinished(draft.tree.files) or _lacks_a_file(draft, saved, 1):
            return False
        if pin:
            self._pin.take_draft(draft)
        return True


def _lacks_a_file(record: PinRecord, saved: dict[int, list[Path]], least_others: int) -> bool:
    """Whether the nearest other checkpoints all have a file that this one lacks, such as a marker.

    Numbers in names are ignored, since they may be the step, or count the ranks.
    """
    steps = sorted(saved.keys() - {record.step}, key=lambda step: abs(step - record.step))[:2]
    others = [saved[step][0] for step in steps if saved[step][0].is_dir()]
    if len(others) < least_others:
        return False
    theirs = [{re.sub(r"\d+", "0", each.name) for each in other.iterdir()} for other in others]
    ours = {re.sub(r"\d+", "0", name) for name in (*record.tree.files, *record.tree.folders)}
    return bool(set.intersection(*theirs) - ours)


def hand_over(
    paths: Paths, point: BranchPoint, layouts: Layouts, copy_in: str = "", *, has_run: bool = True
) -> None:
    """Check the pin, and give the branch its own copy. Raises OSError if it must not start.

    The copy goes into the folder `copy_in`, or else to where the branch's trainer would have saved
    it, so that it resumes. If its script `has_run`, what that wrote there is kept.
    """
    pin = Pin(paths, point)
    retry = f"this row, which pins what row {point.idx} then has of that step"
    if not (record := pin.record()):
        raise OSError(f"its parent's checkpoint is gone from {pin.folder}. Retry {retry}")
    target = None
    if copy_in:
        target = paths.located(copy_in) / pin.name(record)
    elif point.into:
        target = paths.located(point.into) / record.name
    if target and pin.was_written_to(target, record):
        if has_run:
            return
        raise OSError(f"{target} is not its parent's checkpoint. Move it away, and retry this row")
    record = _renew(pin, record, paths.located(point.folder), layouts, LONGEST_WAIT)
    which = f"the pin of step {record.step} of row {point.idx}"
    if changed := pin.changed_files(record):
        file = pin.checkpoint(record) / changed[0]
        raise OSError(f"{which} has changed, in {file}. Delete {pin.folder}, and retry {retry}")
    if layouts.is_marked_unfinished(record.tree.files):
        raise OSError(f"{which} is of a save that never ended. Give this row another step")
    if target:
        _copy(pin.checkpoint(record), target, record.tree, layouts)
        if (layout := layouts.of(target.name)) and layout.mark_as_latest and not copy_in:
            layout.mark_as_latest(target, record.step)


def _copy(source: Path, target: Path, tree: Tree, layouts: Layouts) -> None:
    """The trainer sees the copy whole or not at all. The next attempt finishes one cut short."""
    draft = target.with_name(f".{target.name}.copying") / "copy"
    draft.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        target.replace(draft)
    file_trees.copy_tree(source, draft, tree)
    layouts.forget_best(draft)
    draft.rename(target)
    shutil.rmtree(draft.parent, ignore_errors=True)


def _renew(
    pin: Pin, record: PinRecord, folder: Path, layouts: Layouts, patience: float
) -> PinRecord:
    """Pin the parent's checkpoint again if it has grown, or if it can mend a damaged pin."""
    source, deadline = folder / record.name, time.monotonic() + patience
    layout = layouts.of(source.name) if pin.has_known_layout else None
    while True:
        now = replace(record, tree=file_trees.scan(source))
        by_layout = layouts.is_whole(source, record.step)
        if by_layout is False or layouts.is_marked_unfinished(now.tree.files):
            return record
        differing = record.tree.lacking_in(now.tree)
        has_grown = now.tree.lacking_in(record.tree) and all(
            name in now.tree.files
            and file_trees.was_appended_to(source / name, record.tree.files[name])
            for name in differing
        )
        if has_grown and not (pin.has_known_layout or time.time() - now.tree.changed_at >= QUIET):
            if time.monotonic() >= deadline:
                raise OSError(errno.ESTALE, "its parent's checkpoint is still growing", str(source))
            time.sleep(QUIET / 10)
            continue
        was_saved_again = layout and by_layout and layout.rewritten_last in differing
        is_sound = now.tree != Tree() and (was_saved_again or not differing)
        if not (has_grown or (is_sound and pin.changed_files(record))):
            return record
        pin.save(source, now)
        return now
