"""The report of a `submit`."""

from enum import StrEnum

from msgspec import Struct


class Effect(StrEnum):
    """What an edit means for a row."""

    STALE = "stale"  # It needs a new run, which was not asked for.
    NEW_RUN = "new_run"
    KEPT = "kept"  # The user said that the edit changes nothing that matters.
    APPLIED = "applied"  # The run goes on from its checkpoint, with the new values.
    ON_RETRY = "on_retry"  # As APPLIED, but only once the row is retried.
    NONE = "none"  # It is done, and its results stand.


class Change(Struct, frozen=True):
    idx: int
    cells: dict[str, tuple[str | None, str | None]]  # From what, to what.
    effect: Effect


class PassedOver(Struct, frozen=True):
    """A filled line of the sheet that was not taken for a row."""

    line: int
    text: str
    reason: str  # A value of sheet.Skip.
    why: str  # The reason as a sentence, and how to make the line a row.


class Submission(Struct):
    """What a submit did, or would do."""

    sweep: str
    backend: str
    site: str
    dry_run: bool
    started: list[int] = []
    renewed: list[int] = []  # Rows that were waiting, and now have a new script or request.
    selected: list[int] = []
    added: list[int] = []
    removed: list[int] = []
    changed: list[Change] = []
    outdated: list[int] = []  # Live rows whose script is from an earlier command or template.
    untouched: dict[str, int] = {}  # By status.
    gpus: int = 0
    gpu_hours: float | None = None  # The most that the first attempts can spend.
    arrays: int = 0
    held: dict[str, list[int]] = {}  # Rows that wait, by why.
    header_line: int = 1
    header_note: str | None = None  # Where another line could be the header: how to choose it.
    passed_over: list[PassedOver] = []
    warnings: list[str] = []
    errors: list[str] = []  # What the backend failed to do.
