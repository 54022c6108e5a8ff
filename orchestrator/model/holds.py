"""Why a run is not going ahead.

To add a reason to wait, add a record here, its name to `AnyHold`, and a rule in `policy/admit.py`.
The state stores a hold by its type. Its words are only for screens, and for `note` in JSON.
"""

from typing import ClassVar

from msgspec import Struct


class Hold(Struct, frozen=True, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    words: ClassVar[str]
    needs_user: ClassVar[bool] = False  # The run will not start until a person steps in.

    detail: str = ""

    def __str__(self) -> str:
        return self.words.format(self.detail)


# A run that waits to be submitted.


class Cap(Hold, frozen=True):
    words = "the cap on queued jobs"


class Paused(Hold, frozen=True):
    words, needs_user = "the sweep is paused", True


class RowPaused(Hold, frozen=True):
    words, needs_user = "it is paused", True


class OutOfTurn(Hold, frozen=True):
    words = "rows that come before it are being queued again"


class Budget(Hold, frozen=True):
    words, needs_user = "it would pass budget_gpu_hours", True


class EarlierJob(Hold, frozen=True):
    words = "the row's earlier job has not ended"


class BackingOff(Hold, frozen=True):
    words = "to be tried again, since {}"


class Parent(Hold, frozen=True):
    """A branch waits for its parent's checkpoint, or a stage for what it follows."""

    words = "needs {}"


class ParentStopped(Hold, frozen=True):
    words, needs_user = "needs {}", True


class CheckpointGone(Hold, frozen=True):
    words, needs_user = "it has no checkpoint to start from: {}", True


class KeeperSends(Hold, frozen=True):
    """This process lacks a secret of the run's submit, which the keeper holds."""

    words = "the keeper sends it, with the secrets of its submit"


class SecretsMissing(Hold, frozen=True):
    """Neither this process nor the keeper has these variables as the run's submit had them."""

    words, needs_user = "the submit had another {}, which is not stored", True


# A run that is with the backend, or would be.


class BackendSays(Hold, frozen=True):
    """Why the job is pending, or why the backend cannot be asked."""

    words = "{}"


class CannotStart(Hold, frozen=True):
    """The backend holds the job, but will never start it as it is."""

    words, needs_user = "{}", True

    code: str = ""  # The backend's own word, which can change while the cause stays.

    def __str__(self) -> str:
        return f"{self.detail} ({self.code})" if self.code else self.detail


# A run whose job is in doubt.


class Unconfirmed(Hold, frozen=True):
    words = "the backend has not confirmed the job"


class Unlisted(Hold, frozen=True):
    words = "the backend does not list the job"


class AliveButUnlisted(Hold, frozen=True):
    words = "its runner is alive, but the backend does not list the job"


class NoOutcomeYet(Hold, frozen=True):
    words = "the job has ended; waiting for its outcome"


class NoHeartbeat(Hold, frozen=True):
    words = "its runner has stopped writing: the sweep's disk may be full or out of reach"


class UnfamiliarState(Hold, frozen=True):
    words = "the backend says {}"


AnyHold = (
    Cap
    | Paused
    | RowPaused
    | OutOfTurn
    | Budget
    | EarlierJob
    | BackingOff
    | Parent
    | ParentStopped
    | CheckpointGone
    | KeeperSends
    | SecretsMissing
    | BackendSays
    | CannotStart
    | Unconfirmed
    | Unlisted
    | AliveButUnlisted
    | NoOutcomeYet
    | NoHeartbeat
    | UnfamiliarState
)
