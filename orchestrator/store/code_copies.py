"""The copy of its frozen code in which an attempt runs, once the project has been edited.

All else in the copy is a link to the original, so relative paths lead to the live data. What the
attempt writes into the copy itself is moved to the same place in the project afterwards.
"""

import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from orchestrator.model.script import Code
from orchestrator.store.files import read_file, replace_file
from orchestrator.store.paths import STATE_FOLDER, Paths
from orchestrator.store.snapshots import CodeFile, files_of, holds

LEVELS_ABOVE = 2  # Parent folders that are mirrored, so that ../data and ../../data still work.
MOST_LINKS_ABOVE = 1000  # A parent of the project may be as large as /home.
_NEVER_LINKED = {"__pycache__", STATE_FOLDER}


class CodeCopy:
    """Each run has its own, always at the same path, since a trainer may store absolute paths."""

    def __init__(self, paths: Paths, run_key: str, code: Code) -> None:
        self._paths, self._key, self._code = paths, run_key, code
        self._folder = paths.copies / run_key
        self.root = paths.located(code.root).resolve()
        self._top = (self.root, *self.root.parents)[: LEVELS_ABOVE + 1][-1]

    @classmethod
    def left_by(cls, paths: Paths, run_key: str) -> "CodeCopy | None":
        """The copy of a runner that was killed. One that was never finished holds no output."""
        try:
            record = read_file(paths.copies / run_key / "code.json")
        except FileNotFoundError:
            return None
        return cls(paths, run_key, msgspec.json.decode(record, type=Code))

    def mirrored(self, path: Path) -> Path:
        return self._folder / "tree" / path.relative_to(self._top)

    def make(self, workdir: Path) -> list[str]:
        """Returns the frozen files, by their paths below the root."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._paths.copies.mkdir(mode=0o700, exist_ok=True)
        names = []
        for name, file in files_of(self._paths, self._code.digest):
            copy = self.mirrored(self.root / name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.content)
            copy.chmod(file.mode | 0o200)
            os.utime(copy, (file.mtime, file.mtime))
            names.append(name)
        self.mirrored(workdir).mkdir(parents=True, exist_ok=True)
        leaves = {workdir, *((self.root / name).parent for name in names)}
        for folder in {each for leaf in leaves for each in (leaf, *leaf.parents)}:
            if folder.is_relative_to(self._top):
                self._link_the_rest_of(folder)
        replace_file(self._folder / "code.json", msgspec.json.encode(self._code))
        return names

    def dissolve(self) -> list[Path]:
        """Move what the attempt wrote to the project, and delete the copy.

        A frozen file that both the attempt and someone else have changed is not replaced. The
        attempt's gets a name of its own, and those are returned.
        """
        frozen = files_of(self._paths, self._code.digest)
        set_aside = [self._return_frozen(self.root / name, file) for name, file in frozen]
        self._move_out(self.mirrored(self._top), self._top)
        shutil.rmtree(self._folder, ignore_errors=True)
        return list(filter(None, set_aside))

    def _link_the_rest_of(self, folder: Path) -> None:
        mirror = self.mirrored(folder)
        most = None if folder.is_relative_to(self.root) else MOST_LINKS_ABOVE
        with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            with os.scandir(folder) as entries:
                names = {entry.name for entry in islice(entries, most)} - _NEVER_LINKED
            for name in names - {path.name for path in mirror.iterdir()}:
                (mirror / name).symlink_to(folder / name)

    def _return_frozen(self, path: Path, file: CodeFile) -> Path | None:
        copy = self.mirrored(path)
        if holds(copy, file):
            copy.unlink()
        elif copy.is_file() and path.exists() and not holds(path, file):
            return Path(shutil.move(copy, path.with_name(f"{path.name}.{self._key}")))
        return None

    def _move_out(self, copy: Path, original: Path) -> None:
        """Folders are merged and files replaced, as if they had been written there."""
        if copy.name == "__pycache__" or (copy.is_symlink() and copy.readlink() == original):
            return
        if copy.is_dir() and not copy.is_symlink():
            if not original.exists():
                with suppress(OSError):  # Another row may just have made it, or the disk differs.
                    copy.rename(original)
                    return
                original.mkdir(exist_ok=True)
            for each in list(copy.iterdir()):
                self._move_out(each, original / each.name)
        else:
            with suppress(FileNotFoundError):
                shutil.move(copy, original)
