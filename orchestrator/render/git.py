"""What git knows of the code. A machine may have no git, and a folder no repository."""

import os
import subprocess
from pathlib import Path

DIRTY_PATIENCE = 1.0  # Seconds. On Lustre, looking at every file of a repository can take long.


def commit(folder: Path, sheet: Path) -> str | None:
    """HEAD, with `-dirty` if a tracked file differs, or `-unchecked` if git was too slow to say."""
    head = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
    if head is None:
        return None
    changes = _git(folder, "status", "--porcelain", "-z", "-uno", timeout=DIRTY_PATIENCE)
    if changes is None:
        return f"{head}-unchecked"
    # Results are written to the sheet, so it differs in every sweep that has run.
    names = (Path(line[3:]).name for line in changes.split("\0") if line)
    return f"{head}-dirty" if any(name != sheet.name for name in names) else head


def repository(folder: Path) -> Path | None:
    """The root of the project that the folder is part of. A home folder's dotfiles are none."""
    root = _git(folder, "rev-parse", "--show-toplevel")
    if root is None or Path(root) == Path.home() or not folder.is_relative_to(root):
        return None
    is_ignored = Path(root) != folder and _git(folder, "check-ignore", ".") is not None
    return None if is_ignored else Path(root)


def ignored_folders(root: Path) -> set[Path]:
    """Less those that are repositories themselves, as a clone of the trainer is."""
    listing = _git(root, "ls-files", "-zoi", "--exclude-standard", "--directory") or ""
    folders = (root / name for name in listing.split("\0") if name.endswith("/"))
    return {folder for folder in folders if not os.access(folder / ".git", os.F_OK)}


def _git(folder: Path, *arguments: str, timeout: float = 20) -> str | None:
    try:
        said = subprocess.check_output(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=timeout,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(said).removesuffix("\n")
