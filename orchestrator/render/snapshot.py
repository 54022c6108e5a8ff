"""The code that jobs run: its git commit, and the snapshot that `snapshot = true` starts them in.

A snapshot copies only code. Every other file is a link to the original, so relative paths work.
"""

import hashlib
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from orchestrator.model.errors import InputError
from orchestrator.store.paths import STATE_FOLDER

GIT_STATUS_TIMEOUT = 1.0  # Seconds. On Lustre, `git status` can take minutes.
LEVELS_ABOVE = 2  # Parent folders that are mirrored, so that ../data and ../../data still work.
MOST_MB = 50
MOST_NAMES = 50_000  # Files and folders that are looked at, code or not.
CROWDED = 1000  # A folder with this many names, and no source file among them, holds data.
LARGEST_SETTINGS = 100_000  # Bytes. A larger JSON file is a tokenizer or a data set.

SOURCE = {".py", ".pyx", ".sh", ".bash", ".sbatch", ".slurm", ".jl", ".lua", ".r"}
SOURCE |= {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
SETTINGS = {".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".cfg", ".ini", ".j2", ".jinja"}
DATA = {".bin", ".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".npy", ".npz", ".arrow"}
DATA |= {".parquet", ".jsonl", ".h5"}

_NEVER_LINKED = {"__pycache__", STATE_FOLDER}
_NEVER_COPIED = {"__pycache__", "node_modules", "site-packages"}
_VIRTUALENV_MARKERS = {"pyvenv.cfg", "conda-meta"}
# Folders with these names hold outputs and are skipped, unless they are Python packages.
_OUTPUTS = {"logs", "runs", "outputs", "multirun", "checkpoints", "wandb", "mlruns"}
# A JSON or YAML file below one of these is data, unless it is also below a settings folder.
_DATA_FOLDERS = {"data", "datasets", "results"}
_SETTINGS_FOLDERS = {"conf", "config", "configs"}  # Hydra has settings in conf/data/.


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
        """The snapshot's copy of the working folder, in which jobs start."""
        return self._mirrored(self._folder, self._workdir)

    @property
    def imports(self) -> Path | None:
        """The folder for PYTHONPATH, if the code is a project that pip may have installed."""
        if not self._files.keys() & {self.root / "pyproject.toml", self.root / "setup.py"}:
            return None
        source = self.root / "src"
        has_source = any(source in path.parents for path in self._files)
        return self._mirrored(self._folder, source if has_source else self.root)

    def save(self) -> None:
        """Write the snapshot. If it exists, only add links to files that have appeared since."""
        if not self._folder.exists():
            draft = self._folder.with_name(".draft")  # One name will do, under the sweep's lock.
            shutil.rmtree(draft, ignore_errors=True)
            self._copy(draft)
            draft.rename(self._folder)
        leaves = {self._workdir, *(path.parent for path in self._files)}
        for folder in {each for leaf in leaves for each in (leaf, *leaf.parents)}:
            if folder.is_relative_to(self._top):
                self._link(folder)

    def _copy(self, draft: Path) -> None:
        self._mirrored(draft, self._workdir).mkdir(parents=True)
        for path, (content, executable) in self._files.items():
            copy = self._mirrored(draft, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            if executable:
                shutil.copymode(path, copy)

    def _link(self, folder: Path) -> None:
        mirror = self._mirrored(self._folder, folder)
        # A parent of the project may be as large as /home, so only its first names are linked.
        most = None if folder.is_relative_to(self.root) else CROWDED
        with suppress(PermissionError), os.scandir(folder) as entries:
            names = {entry.name for entry in islice(entries, most)} - _NEVER_LINKED
            for name in names - {path.name for path in mirror.iterdir()}:
                (mirror / name).symlink_to(folder / name)

    def _mirrored(self, copy: Path, path: Path) -> Path:
        return copy / path.relative_to(self._top)

    def _digest(self) -> str:
        digest = hashlib.sha256(os.fsencode(self._workdir))
        for path, (content, executable) in sorted(self._files.items()):
            digest.update(b"\0%s\0%d\0%d\0" % (os.fsencode(path), executable, len(content)))
            digest.update(content)
        return digest.hexdigest()[:12]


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
        suffixes = {_suffix(entry) for entry in entries}
        named = set(folder.relative_to(self._root).parts)
        of_data = named & _DATA_FOLDERS and not named & _SETTINGS_FOLDERS
        with_settings = suffixes & SOURCE or not (of_data or suffixes & DATA)
        self._count(self._names, folder, len(entries), MOST_NAMES, f"{MOST_NAMES:,} files")
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name in _NEVER_COPIED or self._is_left_out(path):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(path)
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


def git_commit(folder: Path, sheet: Path) -> str | None:
    """HEAD, with `-dirty` if a tracked file differs, or `-unchecked` if git was too slow to say."""
    head = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
    if head is None:
        return None
    changes = _git(folder, "status", "--porcelain", "-z", "-uno", timeout=GIT_STATUS_TIMEOUT)
    if changes is None:
        return f"{head}-unchecked"
    # Results are written to the sheet, so it differs in every sweep that has run.
    names = (Path(line[3:]).name for line in changes.split("\0") if line)
    return f"{head}-dirty" if any(name != sheet.name for name in names) else head


def repository(folder: Path) -> Path | None:
    """The root of the git repository around the folder. A dotfiles one in ~ does not count."""
    root = _git(folder, "rev-parse", "--show-toplevel")
    if root is None or Path(root) == Path.home() or not folder.is_relative_to(root):
        return None
    is_ignored = Path(root) != folder and _git(folder, "check-ignore", ".") is not None
    return None if is_ignored else Path(root)


def ignored_folders(root: Path) -> set[Path]:
    """The folders that git ignores, except nested repositories, such as a trainer's clone."""
    listing = _git(root, "ls-files", "-zoi", "--exclude-standard", "--directory") or ""
    folders = (root / name for name in listing.split("\0") if name.endswith("/"))
    return {folder for folder in folders if not os.access(folder / ".git", os.F_OK)}


def _git(folder: Path, *arguments: str, timeout: float = 20) -> str | None:
    """Git's output, or None if git is missing, fails or is too slow."""
    try:
        output = subprocess.check_output(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=timeout,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(output).removesuffix("\n")
