"""Everything that a sweep remembers. `store` keeps it in `state.json`."""

import math
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import Attempt, Fault, Progress, Reason
from orchestrator.model.formats import Versioned
from orchestrator.model.holds import AnyHold
from orchestrator.model.script import BranchPoint, Code, Request, ScriptRef
from orchestrator.model.settings import Settings
from orchestrator.model.site import Site

Inputs = dict[str, str]
"""All that a row's script reads, by name, in canonical form. The fingerprint is part of it."""


class Status(StrEnum):
    NEW = "new"
    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


ENDED = frozenset({Status.DONE, Status.FAILED, Status.CANCELLED})


class Job(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A run's place with the backend. It is recorded before the backend hears of it."""

    token: str
    task: int
    created: float
    id: str | None = None  # None until the backend has confirmed it.
    excluded: tuple[str, ...] = ()
    gone_since: float | None = None  # When a pass first found it ended or absent.
    dismissed: bool = False  # We want it gone; the run's status already says what comes next.
    releases: int = 0
    saves_until: float | None = None  # It was dismissed, but has until then to save and stop.
    outdated: bool = False  # The run has a new script or request, for its next attempt.
    pool: str = ""  # It is a slot in the job of one of this pool's workers.
    sent_by: str = ""  # A former owner of the sweep, if it is not today's.


class Contest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A run's place under `[prune]`."""

    group: str  # The same for all the runs that are compared with each other.
    value: float  # Of `over`.
    trunk: bool = False  # The sheet has rows that branch from it.


class Pause(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Of the sweep, or of one run. Its cause is a user, or else rows that failed alike."""

    fault: Fault | None
    rows: tuple[int, ...]  # Those that failed.
    by: str = ""
    since: float = 0
    resumed: tuple[int, ...] = ()  # Rows that were let go on while the sweep stays paused.


class Halving(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A run's scripts for ever smaller values of `halve_on_oom`, all frozen at submission."""

    name: str
    scripts: dict[int, ScriptRef]  # By the value. The first is the row's own.

    def value_of(self, script: ScriptRef) -> int:
        return next(value for value, each in self.scripts.items() if each == script)


class Run(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A row's training, from its start to its target, in one run folder. Or one of its stages."""

    idx: int
    number: int
    folder: str
    inputs: Inputs
    script: ScriptRef
    recipe: str  # A hash of the command, templates, setup and environment.
    resources: Request
    status: Status = Status.WAITING
    fault: Fault | None = None  # Why it failed or was cancelled.
    hold: AnyHold | None = None  # Why it waits, is pending or is unknown.
    job: Job | None = None
    job_id: str | None = None  # Of its latest job or that one's worker, also once it is gone.
    jobs_sent: int = 0
    false_starts: int = 0  # Jobs in a row that were lost before a runner started.
    attempts: tuple[Attempt, ...] = ()
    forgiven: int = 0  # Attempts before the last `retry`, which the policy no longer counts.
    trained_on: Inputs | None = None  # What it was given, if `submit --keep` has changed that.
    # From `plan/settings.py`. None for an imported run, or one from before they were recorded.
    settings: Inputs | None = None
    code: Code | None = None  # For its next attempt. None if it runs whatever is there by then.
    stage: str = ""
    awaits: tuple[str, ...] = ()  # The keys of a branch's parent, or of all that a stage follows.
    branch: BranchPoint | None = None
    contest: Contest | None = None
    beaten_by: int | None = None  # The row that it was pruned for. It is never pruned again.
    pause: Pause | None = None
    order: float | None = None
    halving: Halving | None = None
    imported: Progress | None = None  # The results that were typed in, for a row that never ran.
    cleaned: bool = False  # `sweep clean` emptied its folder, so it is never a row's run again.

    @property
    def key(self) -> str:
        return run_key(self.idx, self.number, self.stage)

    @property
    def pruned(self) -> bool:
        return self.fault is not None and self.fault.reason is Reason.PRUNED

    @property
    def turn(self) -> tuple[float, int, int]:
        """Runs start in rising order of this."""
        return math.inf if self.order is None else self.order, self.idx, self.number

    @property
    def active(self) -> bool:
        """Whether passes still have work to do for it."""
        return self.job is not None or self.status not in ENDED

    @property
    def gpu_hours(self) -> float:
        return sum(attempt.gpu_hours for attempt in self.attempts)

    @property
    def progressed(self) -> bool:
        return any(attempt.progressed for attempt in self.attempts)

    @property
    def blocked(self) -> bool:
        return self.hold is not None and self.hold.needs_user

    @property
    def note(self) -> str | None:
        return None if self.hold is None else str(self.hold)

    @property
    def lacks_outcome(self) -> bool:
        """Whether its last job is gone with no word from its runner, which may yet appear."""
        if self.job or not self.job_id or self.status is Status.DONE:
            return False
        if self.status is Status.CANCELLED and not self.attempts:  # It was only ever pending.
            return False
        return bool(self.false_starts) or not self.attempts or self.attempts[-1].inferred

    def becomes(self, status: Status, hold: AnyHold | None = None) -> "Run":
        """The run with another status, and no fault. It is the same object if nothing changes."""
        if self.status is status and self.fault is None and self.hold == hold:
            return self
        return replace(self, status=status, fault=None, hold=hold)

    @property
    def given(self) -> Inputs:
        """All that the user gave the trainer."""
        return self.inputs | (self.settings or {})

    def kept_as(self, inputs: Inputs, settings: Inputs) -> "Run":
        """The same run under other values and settings, which the user says train the same."""
        recorded = self if self.settings is not None else replace(self, settings=settings)
        trained_on = recorded.given if self.trained_on is None else self.trained_on
        kept = replace(self, inputs=inputs, settings=None if self.imported else settings)
        return replace(kept, trained_on=None if trained_on == inputs | settings else trained_on)

    def dismiss(
        self, status: Status, fault: Fault | None = None, saves_until: float | None = None
    ) -> "Run":
        """Give up the job, if there is one, and go on as `status`."""
        job = self.job and replace(self.job, dismissed=True, saves_until=saves_until)
        return replace(self.becomes(status), job=job, fault=fault)


def run_key(idx: int, number: int, stage: str = "") -> str:
    return f"idx_{idx}-{stage}-run{number}" if stage else f"idx_{idx}-run{number}"


def run_id(sweep_id: str, key: str) -> str:
    """Unique among all sweeps. W&B gets it."""
    return f"{sweep_id}-{key}"


class State(Struct, frozen=True, forbid_unknown_fields=True):
    """Paths are relative to the sheet's first folder if they lie inside it."""

    format: int  # As it was read. It is always written in the newest.
    id: str
    home: str  # Where this state lay when it was written, to notice a copied folder.
    sheet: str
    owner: str
    uid: int
    python: str
    workdir: str
    logs: str
    site: Site
    settings: Settings
    runs: dict[str, Run] = {}  # Every run ever accepted, oldest first.
    unstarted: dict[int, Inputs] = {}  # Rows that have an index but no run.
    next_idx: int = 0
    columns: dict[str, str] = {}  # Our results, and the sheet's column for each.
    pause: Pause | None = None
    unpaused_at: float = 0
    notified: tuple[str, ...] = ()
    unwritten_since: float | None = None  # Since when the sheet has been behind.
    sheet_note: str | None = None
    upgraded_at: float | None = None  # When it was last written in an earlier format.
    former_owners: dict[str, int] = {}  # Their uids, by name.

    @property
    def active(self) -> bool:
        return any(run.active for run in self.runs.values())

    @property
    def jobs(self) -> list[Job]:
        return [run.job for run in self.runs.values() if run.job]

    @property
    def own_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.sent_by]

    def with_runs(self, runs: Iterable[Run]) -> "State":
        """With no runs it is the same object, which is quick to compare with the stored state."""
        by_key = {run.key: run for run in runs}
        return replace(self, runs=self.runs | by_key) if by_key else self

    @property
    def trainings(self) -> list[Run]:
        return [run for run in self.runs.values() if not run.stage]

    def runs_by_row(self) -> dict[int, list[Run]]:
        """Without the stages."""
        rows: dict[int, list[Run]] = {}
        for run in self.trainings:
            rows.setdefault(run.idx, []).append(run)
        return rows


class Keeper(Struct, frozen=True):
    """The keeper's own small file, which runners read to wake it."""

    job_id: str | None = None
    due: float = 0
    last_ran: float | None = None
    idle_passes: int = 0
    options: tuple[str, ...] = ()
    home: str = ""  # The sweep's folder when this keeper was queued. It differs after a move.
    python: str = ""  # The interpreter that it was queued with, which changes if sweep is moved.
    format: int = 0  # The newest that it can read.
    problem: str | None = None  # Why the backend would not take it.
    crowded_out: bool = False  # The problem is the site's cap on jobs.
    secrets: tuple[str, ...] = ()  # The files of scripts whose secrets it was handed.

    def warning(self, advice: str) -> str | None:
        if self.crowded_out:
            return self.problem
        return self.problem and f"The keeper could not be queued ({self.problem}). {advice}"


class Task(Struct, frozen=True, array_like=True, omit_defaults=True):
    idx: int
    number: int
    folder: str
    script: ScriptRef
    forgiven: int
    stage: str = ""
    branch: BranchPoint | None = None

    @classmethod
    def of(cls, run: Run) -> "Task":
        return cls(run.idx, run.number, run.folder, run.script, run.forgiven, run.stage, run.branch)

    @property
    def key(self) -> str:
        return run_key(self.idx, self.number, self.stage)


class Ticket(Versioned, frozen=True):
    """What the runners of one batch of jobs are handed."""

    token: str
    sweep_id: str
    logs: str
    resources: Request
    settings: Settings
    tasks: dict[int, Task]
    excluded: tuple[str, ...] = ()
    outlived_its_keeper: bool = False  # The keeper that sent it cannot read today's files.
