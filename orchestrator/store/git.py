"""What git knows of the user's project. Where git is missing or too slow, that is nothing."""

import hashlib
import os
import subprocess
from pathlib import Path

STATUS_TIMEOUT = 1.0  # Seconds. On Lustre, `git status` can take minutes.


def repository(folder: Path) -> Path | None:
    """The root of the git repository around the folder. A dotfiles one in ~ does not count."""
    root = _git(folder, "rev-parse", "--show-toplevel")
    if root is None or Path(root) == Path.home() or not folder.is_relative_to(root):
        return None
    is_ignored = Path(root) != folder and _git(folder, "check-ignore", ".") is not None
    return None if is_ignored else Path(root)


def head(folder: Path) -> str | None:
    return _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")


def committed_files(root: Path, commit: str) -> dict[Path, str]:
    """The id of each file's content in the commit."""
    lines = (_git(root, "ls-tree", "-rz", commit) or "").split("\0")
    entries = (line.partition("\t") for line in lines if line)
    return {root / name: described.split()[2] for described, _, name in entries}


def has_id(content: bytes, object_id: str) -> bool:
    algorithm = "sha1" if len(object_id) == 40 else "sha256"
    blob = b"blob %d\0%s" % (len(content), content)
    return hashlib.new(algorithm, blob, usedforsecurity=False).hexdigest() == object_id


def ignored_folders(root: Path) -> set[Path]:
    """The folders that git ignores, except nested repositories, such as a trainer's clone."""
    listing = _git(root, "ls-files", "-zoi", "--exclude-standard", "--directory") or ""
    folders = (root / name for name in listing.split("\0") if name.endswith("/"))
    return {folder for folder in folders if not os.access(folder / ".git", os.F_OK)}


def described_head(folder: Path, sheet_stem: str) -> str | None:
    """HEAD, with `-dirty` if a tracked file differs, or `-unchecked` if git was too slow to say."""
    if (commit := head(folder)) is None:
        return None
    changes = _git(folder, "status", "--porcelain", "-z", "-uno", timeout=STATUS_TIMEOUT)
    if changes is None:
        return f"{commit}-unchecked"
    # Results are written to the sheet, so it differs in every sweep that has run.
    paths = (Path(line[3:]) for line in changes.split("\0") if line)
    others = (p for p in paths if p.stem != sheet_stem or p.suffix not in (".csv", ".tsv", ".xlsx"))
    return f"{commit}-dirty" if any(others) else commit


def _git(folder: Path, *arguments: str, timeout: float = 20) -> str | None:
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
