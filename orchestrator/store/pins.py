"""A pin's folder: hard links to a checkpoint, and a record of each file as it was linked.

A link changes when the parent overwrites its file, so no reader trusts a file without the record.
A pin begins as a draft, in a hidden folder beside it, where it follows a save that is going on.
"""

import errno
import json
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.script import LAST_STEP, BranchPoint
from orchestrator.store import file_trees
from orchestrator.store.checkpoint_layouts import Layouts
from orchestrator.store.file_trees import Tree
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths

RECORD = "pin.json"


class PinRecord(Struct, frozen=True):
    step: int
    name: str  # The checkpoint's path in the parent's folder.
    tree: Tree = Tree()


class Pin:
    """A pass, the parent's runner and its branches' runners may all work on one at once."""

    def __init__(self, paths: Paths, point: BranchPoint) -> None:
        self.folder, self.has_known_layout = paths.located(point.pin), not point.name
        self._paths, self._point = paths, point

    @property
    def draft(self) -> "Pin":
        folder = self.folder.with_name(f".{self.folder.name}.draft")
        return Pin(self._paths, replace(self._point, pin=str(folder)))

    def name(self, record: PinRecord) -> str:
        return self._point.pinned_name.replace(LAST_STEP, str(record.step))

    def checkpoint(self, record: PinRecord) -> Path:
        return self.folder / self.name(record)

    def record(self) -> PinRecord | None:
        file = self.folder / RECORD
        try:  # Unlike msgspec, the json module takes the name of a file that is not UTF-8.
            record = msgspec.convert(json.loads(file.read_bytes()), PinRecord)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise OSError(f"{file} is damaged. Delete its folder, and retry this row") from error
        if record.tree != Tree():
            return record
        # Where the record lists nothing, the files count as pinned unless they are newer than it.
        tree, pinned_at = file_trees.scan(self.checkpoint(record)), file.stat().st_mtime_ns
        files = {
            name: replace(stamp, mtime_ns=min(stamp.mtime_ns, pinned_at))
            for name, stamp in tree.files.items()
        }
        return replace(record, tree=replace(tree, files=files))

    def changed_files(self, record: PinRecord) -> list[str]:
        tree = file_trees.scan(self.checkpoint(record))
        return record.tree.lacking_in(tree) if tree != Tree() else ["."]

    def follow(self, source: Path, record: PinRecord) -> None:
        """Link the checkpoint again if it has a new file. One that is being deleted has none."""
        before = self.record()
        if before is None or record.tree.lacking_in(before.tree):
            self._fill(source, record)

    def save(self, source: Path, record: PinRecord) -> None:
        """Raises OSError if the checkpoint is no longer what the record says."""
        self._fill(source, record)
        now = file_trees.scan(source)
        if record.tree.lacking_in(now) or now.lacking_in(record.tree):
            raise OSError(errno.ESTALE, "it changed while it was being pinned", str(source))

    def take_draft(self, record: PinRecord) -> None:
        try:
            self.draft.folder.rename(self.folder)
        except OSError:
            if not self.record():  # `clean` has left a branch's own files in the folder.
                self._fill(self.draft.checkpoint(record), record)
            self.drop_draft()

    def drop_draft(self) -> None:
        shutil.rmtree(self.draft.folder, ignore_errors=True)

    def protect(self, layouts: Layouts) -> None:
        """Replace the links by copies, if the parent may overwrite its files. It can take minutes.

        The pins of a trainer that is known to save each step once stay links.
        """
        pin = self if self.record() else self.draft
        record = pin.record()
        layout = layouts.of(record.name) if record else None
        if record and (not self.has_known_layout or (layout and layout.rewritten_last)):
            size = sum(stamp.size for stamp in record.tree.files.values())
            if shutil.disk_usage(pin.folder).free > 2 * size:  # The parent's next save must fit.
                file_trees.replace_links(pin.checkpoint(record), record.tree)

    def was_written_to(self, copy: Path, record: PinRecord) -> bool:
        """Whether a branch's copy of the checkpoint has a file that did not come from the pin."""
        pinned = record.tree.files
        files = file_trees.scan(copy).files.items()
        return not all(name in pinned and each.has_time_of(pinned[name]) for name, each in files)

    def is_all_in(self, folder: Path) -> bool:
        """Whether the folder holds nothing but an untouched copy of the checkpoint."""
        record = self.record()
        if record is None or any(each.name != self.name(record) for each in folder.glob("*")):
            return False
        return not self.was_written_to(folder / self.name(record), record)

    def _fill(self, source: Path, record: PinRecord) -> None:
        file_trees.link_tree(source, self.checkpoint(record), record.tree)
        replace_file(self.folder / RECORD, json.dumps(msgspec.to_builtins(record)).encode())
