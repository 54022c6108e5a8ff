"""Every path of a sweep."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from orchestrator.store.files import replace_file

STATE_FOLDER = ".sweep"
SHARED_CONFIG = "sweep.toml"
_MIRRORS_MARK = f"{STATE_FOLDER}/.mirrors"


class Paths:
    """`home` is `.sweep/NAME` beside the sheet."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.name = home.name
        self.base = home.parent.parent
        self.state = home / "state.json"
        self.history = home / "history.jsonl"
        self.lock = home / "lock"
        self.scripts = home / "scripts"
        self.snapshots = home / "snapshots"
        self.code = home / "code.json"  # Which snapshot each run is to have.
        self.written_cells = home / "written-cells"
        self.settled_rows = home / "settled-rows"
        self.tickets = home / "tickets"
        self.attempts = home / "attempts"
        self.slots = home / "slots"
        self.allocations = home / "allocations"
        self.local = home / "local"
        self.gangs = home / "gangs"  # The addresses of each Job's pods.
        self.keeper = home / "keeper.json"
        self.pass_request = home / "pass-requested"
        self.report_request = home / "report-requested"
        self.keeper_woken = home / "keeper.woken"
        self.crowded_out = home / "crowded-out"  # Links to other sweeps that wait for a pass.
        self.keeper_refusal = home / "keeper.refused"  # Why the backend turns the keeper away.
        self.keeper_log = home / "keeper.log"
        self.google = home / "google.json"  # These two link the sheet to another copy of it.
        self.remote = home / "remote.json"
        self.sync_lock = home / "sync-lock"
        self.notify = home / "notify"  # The command, if it holds a secret.
        # These are not in the home, which `--continues` needs to be empty.
        self.conflict = home.parent / ".conflicts" / home.name  # The last sync found one.
        self.taken = home.parent / ".taken" / home.name  # The versions that the mirror took.

    @classmethod
    def of_sheet(cls, sheet: Path) -> "Paths":
        # If this sheet continues another sheet's sweep, its home is a link to that sweep's home.
        return cls(home_of(sheet).resolve())

    @property
    def copies(self) -> Path:
        """The folder is private, so whoever takes a sweep over gets another."""
        folder = self.home / "copies"
        is_closed = not os.access(folder, os.R_OK | os.W_OK) and os.access(folder, os.F_OK)
        return self.home / f"copies-{os.getuid()}" if is_closed else folder

    def old_state(self, version: int) -> Path:
        """The copy that is kept when a state of an earlier format is first replaced."""
        return self.home / f"state.format-{version}.json"

    def snapshot(self, digest: str) -> Path:
        return self.snapshots / f"{digest}.tar"

    def ticket(self, token: str) -> Path:
        return self.tickets / f"{token}.json"

    def backup(self, sheet: Path) -> Path:
        return self.home / f"backup{sheet.suffix}"

    def stored(self, path: Path) -> str:
        """The form in which the state keeps a path, so that the folder can be moved."""
        return str(path).removeprefix(f"{self.base}{os.sep}") if path != self.base else "."

    def located(self, stored: str) -> Path:
        return self.base / stored

    def located_text(self, stored: str) -> str:
        """As `located`, for when a Path for each of ten thousand rows would be too slow."""
        return stored if stored.startswith(os.sep) else f"{self.base}{os.sep}{stored}"


def home_of(sheet: Path) -> Path:
    return sheet.parent / STATE_FOLDER / sheet.stem


def config_path(sheet: Path) -> Path:
    return sheet.with_suffix(".toml")


def sources_of(sheet: Path) -> tuple[Path, Path, Path]:
    """The user's files that the state, exports and reports are made from. Some may not exist."""
    return sheet, config_path(sheet), sheet.with_name(SHARED_CONFIG)


def holds_mirrors(folder: Path) -> bool:
    """Whether a laptop sends its sheets to this folder. For a copy of the folder, it does not."""
    mark = folder / _MIRRORS_MARK
    return mark.exists() and mark.read_bytes() == bytes(folder)


def mark_for_mirrors(folder: Path) -> None:
    if not holds_mirrors(folder):
        replace_file(folder / _MIRRORS_MARK, bytes(folder))
    ignore_in_git(folder / STATE_FOLDER)


def attempt_log(logs: Path, run_key: str, attempt: int) -> Path:
    return logs / attempt_log_name(run_key, attempt)


def attempt_log_name(run_key: str, attempt: int) -> str:
    return f"{run_key}-attempt{attempt}.out"


def latest_log(logs: Path, idx: int, stage: str = "") -> Path:
    return logs / (f"idx_{idx}-{stage}-latest" if stage else f"idx_{idx}-latest")


def job_log(logs: Path, job_id: str) -> Path:
    """A job's output until its runner renames it to the attempt's log."""
    return logs / f"job-{job_id}.out"


def own_folder(root: Path, name: str, sweep_id: str) -> Path:
    """`root/NAME`, or `root/NAME-2` and so on if another sweep of that name was there first."""
    folders = (root / (name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(
        folder
        for folder in folders
        if not _owner_file(folder).exists() or _owner_file(folder).read_text() == sweep_id
    )


def claim_folder(folder: Path, sweep_id: str) -> None:
    if not _owner_file(folder).exists():
        replace_file(_owner_file(folder), sweep_id.encode())
    folder.mkdir(exist_ok=True)
    ignore_claimed_folder(folder)


def ignore_in_git(folder: Path, patterns: str = "*\n") -> None:
    """Have a folder of ours ignore itself. A .gitignore that is there stays as it is."""
    with suppress(OSError):  # The folder may be a colleague's.
        if not (folder / ".gitignore").exists() and folder.is_dir():
            replace_file(folder / ".gitignore", patterns.encode(), durable=False)


def ignore_claimed_folder(folder: Path) -> None:
    """Have git ignore the folder, and its owner file too unless the user has files beside it."""
    with suppress(OSError):
        if (folder / ".gitignore").exists() or not _owner_file(folder).exists():
            return
        ignore_in_git(folder)
        beside = set(folder.parent.iterdir())
        if all(each.suffix == ".sweep-id" or _owner_file(each) in beside for each in beside):
            ignore_in_git(folder.parent, "/.gitignore\n/.*.sweep-id\n")


def _owner_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.sweep-id")
