"""The files that passes and runners share.

A pass writes the frozen scripts, a ticket that tells each job which rows it has, and a permit that
names the one job that may work on a run. A runner writes the file of its own attempt.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestrator.model.attempt import Attempt
from orchestrator.model.script import BranchPoint, Script, ScriptRef, Target
from orchestrator.model.state import Ticket
from orchestrator.store.environment import freeze_environment, save_digests
from orchestrator.store.files import create_file, names_in, read_file, replace_file
from orchestrator.store.formats import decode
from orchestrator.store.paths import Paths
from orchestrator.store.readers import Readers, readers_of

NOBODY = "cancelled"  # The permit of a cancelled run, which is no job's token.
SAVE_AND_STOP = "save"  # Like it, but a trainer that is running is given time to save.


class Directions(msgspec.Struct, frozen=True):
    """What a run's folder of attempts tells the runner of one that is going on."""

    last_claim: int
    permit: str | None
    branch_points: list[BranchPoint]
    is_quiet: bool  # The attempt's `N.quiet` is still there, so its marks need not be read.


class AttemptFiles:
    """One run's folder of attempts: `N.json` for attempt N, and the permit."""

    def __init__(self, paths: Paths, run_key: str) -> None:
        self.folder = paths.attempts / run_key

    def last_number(self) -> int:
        return max(_numbers(names_in(self.folder)), default=0)

    def directions(self, number: int) -> Directions:
        """For the runner of attempt `number`. It asks often, so only listed files are opened."""
        names = names_in(self.folder)
        return Directions(
            last_claim=max(_numbers(names), default=0),
            permit=self.permit_holder() if "permit" in names else None,
            branch_points=self.branch_points() if "pins" in names else [],
            is_quiet=self.file(number, "quiet").name in names,
        )

    def flag_as_quiet(self, number: int) -> None:
        """Create the empty file that an agent deletes when its script exits or is told to stop.

        The runner lists this folder anyway, so it learns of that without opening the marks.
        """
        with suppress(OSError):  # Without the file, the runner reads the marks at every look.
            self.file(number, "quiet").touch()

    def read(self, start: int = 1) -> list[Attempt]:
        numbers = sorted(n for n in _numbers(names_in(self.folder)) if n >= start)
        return [attempt for number in numbers if (attempt := self._attempt(number))]

    def read_cheaply(self, start: int) -> list[Attempt]:
        """As `read`, without listing the folder. NFS may then show an older picture for a while."""
        attempts: list[Attempt] = []
        while attempt := self._attempt(start + len(attempts)):
            attempts.append(attempt)
        return attempts or self.read(start)

    def claim(self, attempt: Attempt) -> None:
        """Raises FileExistsError if another runner has this number."""
        create_file(self.file(attempt.number), msgspec.json.encode(attempt))

    def update(self, attempt: Attempt) -> None:
        replace_file(self.file(attempt.number), msgspec.json.encode(attempt))

    def permit(self, token: str) -> None:
        """Let only the job with this token work on the run. `NOBODY` cancels the run.

        A cancel marker is not synced to the disk. If a power cut empties it, it still permits no
        job, and if it is lost, the next pass writes it again from the state. Nothing writes a
        token twice, so a lost one would keep its job from working, or let an older job work.
        """
        replace_file(
            self.folder / "permit", token.encode(), durable=token not in (NOBODY, SAVE_AND_STOP)
        )
        if token == SAVE_AND_STOP:  # A former owner's job that could not read it would not save.
            (self.folder / "permit").chmod(0o644)

    def permits(self, token: str) -> bool:
        return self.permit_holder() in (token, None)

    def permit_holder(self) -> str | None:
        try:
            return read_file(self.folder / "permit").decode()
        except FileNotFoundError:  # A run's first job needs no permit, so none is written for it.
            return None
        except PermissionError:  # Someone who has taken the sweep over wrote it.
            return NOBODY

    def outdate(self, token: str) -> None:
        """Let the job with this token finish its attempt, and start no other."""
        if not self.is_outdated(token):
            replace_file(self.folder / f"outdated-{token}", b"", durable=False)

    def is_outdated(self, token: str) -> bool:
        return f"outdated-{token}" in names_in(self.folder)

    def branch_points(self) -> list[BranchPoint]:
        """The checkpoints of this run that its runner is to pin."""
        try:
            return msgspec.json.decode(read_file(self.folder / "pins"), type=list[BranchPoint])
        except (OSError, msgspec.DecodeError):
            return []

    def ask_to_pin(self, points: list[BranchPoint]) -> None:
        if points != self.branch_points():
            replace_file(self.folder / "pins", msgspec.json.encode(points))

    def file(self, number: int, suffix: str = "json") -> Path:
        return self.folder / f"{number}.{suffix}"

    def _attempt(self, number: int) -> Attempt | None:
        file = self.file(number)
        try:
            return decode(read_file(file), Attempt, file)
        except (OSError, msgspec.DecodeError):
            # NFS can fail to read a file that was just replaced. The next pass will get it.
            return None


def _numbers(names: list[str]) -> list[int]:
    return [int(name[:-5]) for name in names if name.endswith(".json") and name[:-5].isdecimal()]


class ScriptFile:
    """Gathers the scripts that one command accepts, so that a thousand rows make one file."""

    def __init__(self) -> None:
        self._name = f"{os.urandom(4).hex()}.jsonl"
        self._content = bytearray()

    def add(self, script: Script) -> ScriptRef:
        ref = ScriptRef(self._name, len(self._content))
        self._content += msgspec.json.encode(script) + b"\n"
        return ref

    def save(self, paths: Paths, readers: Readers, *, with_environment: bool = True) -> None:
        if self._content:
            if with_environment:
                freeze_environment(paths, self._name)
            else:
                save_digests(paths, self._name, {})
            replace_file(paths.scripts / self._name, bytes(self._content), readers)


def load_script(paths: Paths, ref: ScriptRef) -> Script:
    with (paths.scripts / ref.file).open("rb") as file:
        file.seek(ref.offset)
        return decode(file.readline(), Script, paths.scripts / ref.file)


def read_tracked_step(target: Target | None) -> int | None:
    """The step of the last checkpoint, from the trainer's tracker file if the target names one."""
    try:
        return int(Path(target.tracker).read_text()) if target and target.tracker else None
    except (OSError, ValueError):
        return None


def save_ticket(paths: Paths, ticket: Ticket) -> None:
    replace_file(paths.ticket(ticket.token), msgspec.json.encode(ticket), readers_of(paths.state))


def load_ticket(paths: Paths, token: str) -> Ticket:
    return decode(paths.ticket(token).read_bytes(), Ticket, paths.ticket(token))
