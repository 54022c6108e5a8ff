"""A frozen copy of the code, in which jobs start in place of the working folder.

Only code is copied. Every other name is a link to the real thing, so relative paths still work.
"""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from orchestrator.model.errors import InputError
from orchestrator.render.git import ignored_folders, repository
from orchestrator.store.paths import STATE_FOLDER

LEVELS_ABOVE = 2  # So that ../data and ../../data lead where they did.

_UNLINKED = {"__pycache__", STATE_FOLDER}


class CodeSnapshot:
    """The code as it is now, held in memory so that what is saved is what was hashed."""

    def __init__(
        self, workdir: Path, store: Path, left_out: set[Path], globs: Sequence[str]
    ) -> None:
        self._workdir = workdir
        self.root = repository(workdir) or workdir
        files = CodeFinder(self.root, left_out | ignored_folders(self.root), globs).find()
        self._files = {path: (path.read_bytes(), os.access(path, os.X_OK)) for path in files}
        self._top = (self.root, *self.root.parents)[: LEVELS_ABOVE + 1][-1]
        self._folder = store / self._digest()

    @property
    def start(self) -> Path:
        """The working folder's counterpart."""
        return self._in(self._folder, self._workdir)

    @property
    def imports(self) -> Path | None:
        """Where the packages lie, if the code is a project that may be installed."""
        if not self._files.keys() & {self.root / "pyproject.toml", self.root / "setup.py"}:
            return None
        source = self.root / "src"
        has_source = any(source in path.parents for path in self._files)
        return self._in(self._folder, source if has_source else self.root)

    def save(self) -> None:
        """Code that was saved before only gains links, to the data that has appeared since."""
        if not self._folder.exists():
            draft = self._folder.with_name(".draft")  # The sweep's lock is held.
            shutil.rmtree(draft, ignore_errors=True)
            self._copy(draft)
            draft.rename(self._folder)
        leaves = {self._workdir, *(path.parent for path in self._files)}
        for folder in {each for leaf in leaves for each in (leaf, *leaf.parents)}:
            if folder.is_relative_to(self._top):
                self._link(folder)

    def _copy(self, draft: Path) -> None:
        self._in(draft, self._workdir).mkdir(parents=True)
        for path, (content, executable) in self._files.items():
            copy = self._in(draft, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            if executable:
                shutil.copymode(path, copy)

    def _link(self, folder: Path) -> None:
        mirror = self._in(self._folder, folder)
        most = None if folder.is_relative_to(self.root) else CROWDED  # Above it may be /home.
        with suppress(PermissionError), os.scandir(folder) as entries:
            names = {entry.name for entry in islice(entries, most)} - _UNLINKED
            for name in names - {path.name for path in mirror.iterdir()}:
                (mirror / name).symlink_to(folder / name)

    def _in(self, copy: Path, path: Path) -> Path:
        return copy / path.relative_to(self._top)

    def _digest(self) -> str:
        digest = hashlib.sha256(os.fsencode(self._workdir))
        for path, (content, executable) in sorted(self._files.items()):
            digest.update(b"\0%s\0%d\0%d\0" % (os.fsencode(path), executable, len(content)))
            digest.update(content)
        return digest.hexdigest()[:12]


MOST_MB = 50
MOST_NAMES = 50_000  # Files and folders that are looked at, code or not.
CROWDED = 1000  # A folder with more names than this, and no source among them, holds data.
LARGEST_SETTINGS = 100_000  # Bytes. A larger JSON file is a tokenizer or a data set.

SOURCE = {".py", ".pyx", ".sh", ".bash", ".sbatch", ".slurm", ".jl", ".lua", ".r"}
SOURCE |= {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
SETTINGS = {".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".cfg", ".ini", ".j2", ".jinja"}
DATA = {".bin", ".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".npy", ".npz", ".arrow"}
DATA |= {".parquet", ".jsonl", ".h5"}

_NEVER = {"__pycache__", "node_modules", "site-packages"}
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
# Of outputs, unless the folder is a Python package.
_OUTPUTS = {"logs", "runs", "outputs", "multirun", "checkpoints", "wandb", "mlruns"}
# Nothing but source counts in these, or below them.
_DATA_FOLDERS = {"data", "datasets", "results"}
_SETTINGS_FOLDERS = {"conf", "config", "configs"}  # Hydra keeps its `data` group in one.


class CodeFinder:
    def __init__(self, root: Path, left_out: set[Path], globs: Sequence[str]) -> None:
        self._root, self._left_out, self._globs = root, left_out, globs
        self._names: Counter[str] = Counter()  # By what they lie under in the root.
        self._bytes: Counter[str] = Counter()

    def find(self) -> list[Path]:
        """Raises InputError as soon as a limit is passed."""
        return list(self._walk(self._root))

    def _walk(self, folder: Path) -> Iterator[Path]:
        entries = self._entries(folder)
        suffixes = {_suffix(entry) for entry in entries}
        named = set(folder.relative_to(self._root).parts)
        of_data = named & _DATA_FOLDERS and not named & _SETTINGS_FOLDERS
        with_settings = suffixes & SOURCE or not (of_data or suffixes & DATA)
        self._count(self._names, folder, len(entries), MOST_NAMES, f"{MOST_NAMES:,} files")
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name in _NEVER or self._is_left_out(path):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(path)
            elif _is_code(entry, bool(with_settings)):
                size = entry.stat().st_size
                self._count(self._bytes, path, size, MOST_MB * 10**6, f"{MOST_MB} MB of code")
                yield path

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """None for a folder that holds no code, which is known without reading all of it."""
        try:
            with os.scandir(folder) as listing:
                entries = list(islice(listing, CROWDED))
                has_source = any(_suffix(entry) in SOURCE for entry in entries)
                if folder != self._root and len(entries) == CROWDED and not has_source:
                    return []
                entries += islice(listing, MOST_NAMES)
        except PermissionError:
            return []
        names = {entry.name for entry in entries}
        is_output = folder.name in _OUTPUTS and "__init__.py" not in names
        return [] if folder != self._root and (is_output or names & _OF_AN_ENVIRONMENT) else entries

    def _is_left_out(self, path: Path) -> bool:
        return path in self._left_out or any(map(path.match, self._globs))

    def _count(self, tally: Counter[str], path: Path, amount: int, most: int, limit: str) -> None:
        tally[next(iter(path.relative_to(self._root).parts), ".")] += amount
        if tally.total() > most:
            largest = tally.most_common(1)[0][0]
            raise InputError(
                f"snapshot: {self._root} holds more than {limit}, mostly in {largest}. "
                f'If that need not be frozen, set snapshot_exclude = ["{largest}"].'
            )


def _is_code(entry: os.DirEntry[str], with_settings: bool) -> bool:
    suffix = _suffix(entry)
    if suffix in SOURCE:
        return entry.is_file()
    is_script = not suffix and os.access(entry, os.X_OK)
    if not (is_script or (with_settings and suffix in SETTINGS)):
        return False
    return entry.is_file() and entry.stat().st_size <= LARGEST_SETTINGS


def _suffix(entry: os.DirEntry[str]) -> str:
    return Path(entry.name).suffix.lower()
