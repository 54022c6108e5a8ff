"""Which of a project's files are its code: the source, and the settings that it may read."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from orchestrator.model.errors import InputError

MOST_MB = 50
MOST_NAMES = 50_000  # Files and folders that are looked at, code or not.
CROWDED = 1000  # A folder with this many names, and no source file among them, holds data.
LARGEST_SETTINGS = 100_000  # Bytes. A larger JSON file is a tokenizer or a data set.

SOURCE = {".py", ".pyx", ".sh", ".bash", ".sbatch", ".slurm", ".jl", ".lua", ".r"}
SOURCE |= {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
SETTINGS = {".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".cfg", ".ini", ".j2", ".jinja"}
DATA = {".bin", ".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".npy", ".npz", ".arrow"}
DATA |= {".parquet", ".jsonl", ".h5"}

_SHEETS = {".csv", ".tsv", ".xlsx"}
_NEVER_COPIED = {"__pycache__", "node_modules", "site-packages"}
_VIRTUALENV_MARKERS = {"pyvenv.cfg", "conda-meta"}
# Folders with these names hold outputs and are skipped, unless they are Python packages.
_OUTPUTS = {"logs", "runs", "outputs", "multirun", "checkpoints", "wandb", "mlruns"}
_OUTPUTS |= {"lightning_logs"}
# A JSON or YAML file below one of these is data, unless it is also below a settings folder.
_DATA_FOLDERS = {"data", "datasets", "results"}
# Hydra has settings in conf/data/.
SETTINGS_FOLDERS = {"conf", "confs", "config", "configs", "cfg", "cfgs", "settings", "recipes"}


class TooLargeError(InputError):
    pass


class CodeFinder:
    """Walks a project for the files that a snapshot copies."""

    def __init__(self, root: Path, left_out: set[Path], globs: Sequence[str]) -> None:
        self._root, self._left_out, self._globs = root, left_out, globs
        self._names: Counter[str] = Counter()  # By top-level folder, to name the largest.
        self._bytes: Counter[str] = Counter()

    def find(self) -> list[Path]:
        """Raises InputError as soon as a limit is passed."""
        return list(self._walk(self._root))

    def _walk(self, folder: Path) -> Iterator[Path]:
        entries = self._entries(folder)
        sheets = {Path(each.name).stem for each in entries if _suffix(each) in _SHEETS}
        suffixes = {_suffix(entry) for entry in entries}
        named = set(folder.relative_to(self._root).parts)
        of_data = named & _DATA_FOLDERS and not named & SETTINGS_FOLDERS
        with_settings = suffixes & SOURCE or not (of_data or suffixes & DATA)
        self._count(self._names, folder, len(entries), MOST_NAMES, f"{MOST_NAMES:,} files")
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name in _NEVER_COPIED or self._is_left_out(path):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(path)
            elif path.suffix == ".toml" and path.stem in sheets:
                continue  # A sweep's config is rendered into its scripts.
            elif _is_code(entry, bool(with_settings)):
                size = entry.stat().st_size
                self._count(self._bytes, path, size, MOST_MB * 10**6, f"{MOST_MB} MB of code")
                yield path

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """Empty for a folder of data or outputs, or a virtualenv. A huge one is not read whole."""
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
        return (
            [] if folder != self._root and (is_output or names & _VIRTUALENV_MARKERS) else entries
        )

    def _is_left_out(self, path: Path) -> bool:
        return path in self._left_out or any(map(path.match, self._globs))

    def _count(self, tally: Counter[str], path: Path, amount: int, most: int, limit: str) -> None:
        tally[next(iter(path.relative_to(self._root).parts), ".")] += amount
        if tally.total() > most:
            largest = tally.most_common(1)[0][0]
            raise TooLargeError(
                f"The code cannot be frozen: {self._root} holds more than {limit}, mostly in "
                f'{largest}. If that need not be frozen, set snapshot_exclude = ["{largest}"].'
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
