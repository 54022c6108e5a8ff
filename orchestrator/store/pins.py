"""A pin's folder: hard links to a checkpoint, and a record of each file as it was linked.

The record is `draft.json` while the save may still be going on, and `pin.json` once it has ended.
A link changes when the parent overwrites its file, so no reader trusts a file without the record.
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
from orchestrator.store.checkpoint_layouts import TRAINER, layout_of
from orchestrator.store.file_trees import Tree
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths

RECORD, _DRAFT = "pin.json", "draft.json"


class PinRecord(Struct, frozen=True):
    step: int
    name: str  # The checkpoint's path in the parent's folder.
    tree: Tree = Tree()


class Pin:
    """A pass, the parent's runner and its branches' runners may all work on one at once."""

    def __init__(self, paths: Paths, point: BranchPoint) -> None:
        self.folder, self._point = paths.located(point.pin), point
        self.has_known_layout = not point.name

    def name(self, record: PinRecord) -> str:
        return self._point.pinned_name.replace(LAST_STEP, str(record.step))

    def checkpoint(self, record: PinRecord) -> Path:
        return self.folder / self.name(record)

    def record(self) -> PinRecord | None:
        record = self._read(RECORD)
        if record is None or record.tree != Tree():
            return record
        # Where the record lists nothing, the files count as pinned unless they are newer than it.
        pinned_at = (self.folder / RECORD).stat().st_mtime_ns
        tree = file_trees.scan(self.checkpoint(record))
        files = {
            name: replace(stamp, mtime_ns=min(stamp.mtime_ns, pinned_at))
            for name, stamp in tree.files.items()
        }
        return replace(record, tree=replace(tree, files=files))

    def draft(self) -> PinRecord | None:
        return self._read(_DRAFT)

    def changed_files(self, record: PinRecord) -> list[str]:
        tree = file_trees.scan(self.checkpoint(record))
        return record.tree.lacking_in(tree) if tree != Tree() else ["."]

    def save_draft(self, source: Path, record: PinRecord) -> None:
        """Link the files so far. A checkpoint that is being deleted has no new one to link."""
        draft = self.draft()
        if draft is None or record.tree.lacking_in(draft.tree):
            file_trees.link_tree(source, self.checkpoint(record), record.tree)
            self._write(_DRAFT, record)

    def save(self, source: Path, record: PinRecord) -> None:
        file_trees.link_tree(source, self.checkpoint(record), record.tree)
        now = file_trees.scan(source)
        if record.tree.lacking_in(now) or now.lacking_in(record.tree):
            raise OSError(errno.ESTALE, "it changed while it was being pinned", str(source))
        self.confirm(record)

    def confirm(self, record: PinRecord) -> None:
        self._write(RECORD, record)
        (self.folder / _DRAFT).unlink(missing_ok=True)

    def protect(self) -> None:
        """Replace the links by copies, if the parent may overwrite its files. It can take minutes.

        Megatron and the reference trainers do not come back to a checkpoint that they have saved.
        """
        record = self.record() or self.draft()
        if record and (not self.has_known_layout or layout_of(record.name) is TRAINER):
            size = sum(stamp.size for stamp in record.tree.files.values())
            if shutil.disk_usage(self.folder).free > 2 * size:  # The parent's next save must fit.
                file_trees.replace_links(self.checkpoint(record), record.tree)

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

    # Unlike msgspec, the json module takes a file name that is not UTF-8.

    def _read(self, name: str) -> PinRecord | None:
        try:
            return msgspec.convert(json.loads((self.folder / name).read_bytes()), PinRecord)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise OSError(f"{self.folder / name} is damaged. Delete its folder.") from error

    def _write(self, name: str, record: PinRecord) -> None:
        replace_file(self.folder / name, json.dumps(msgspec.to_builtins(record)).encode())
