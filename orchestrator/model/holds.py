"""Why a run is not going ahead.

To add a reason to wait, add a record here and a rule in `policy/admit.py`. Code tells holds apart
by their types. Their words are for screens, and for `note` in the state and in JSON.
"""

from typing import ClassVar


class Hold:
    words: ClassVar[str]
    needs_user: ClassVar[bool] = False  # The run will not start until a person steps in.

    def __init__(self, detail: str = "") -> None:
        self.detail = detail

    def __str__(self) -> str:
        return self.words.format(self.detail)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.detail!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hold) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    @staticmethod
    def from_words(words: str) -> "Hold":
        """A stored hold. Of kinds that are worded alike, it gets its own back at the next pass."""
        for kind in Hold.__subclasses__():
            start, has_detail, _ = kind.words.partition("{}")
            if words == kind.words or (start and has_detail and words.startswith(start)):
                return kind(words.removeprefix(start))
        return BackendSays(words)


# A run that waits to be submitted.


class Cap(Hold):
    words = "the cap on queued jobs"


class Paused(Hold):
    words, needs_user = "the sweep is paused", True


class RowPaused(Hold):
    words, needs_user = "it is paused", True


class OutOfTurn(Hold):
    words = "rows that come before it are being queued again"


class Budget(Hold):
    words, needs_user = "it would pass budget_gpu_hours", True


class EarlierJob(Hold):
    words = "the row's earlier job has not ended"


class BackingOff(Hold):
    words = "to be tried again, since {}"


class Parent(Hold):
    """A branch waits for its parent's checkpoint, or a stage for what it follows."""

    words = "needs {}"


class ParentStopped(Hold):
    words, needs_user = "needs {}", True


class CheckpointGone(Hold):
    words, needs_user = "its checkpoint is gone: {}", True


# A run that is with the backend, or would be.


class BackendSays(Hold):
    """Why the job is pending, or why the backend cannot be asked."""

    words = "{}"


class CannotStart(Hold):
    """The backend holds the job, but will never start it as it is."""

    words, needs_user = "{}", True


# A run whose job is in doubt.


class Unconfirmed(Hold):
    words = "the backend has not confirmed the job"


class Unlisted(Hold):
    words = "the backend does not list the job"


class AliveButUnlisted(Hold):
    words = "its runner is alive, but the backend does not list the job"


class NoOutcomeYet(Hold):
    words = "the job has ended; waiting for its outcome"


class NoHeartbeat(Hold):
    words = "its runner has stopped writing: the sweep's disk may be full or out of reach"


class UnfamiliarState(Hold):
    words = "the backend says {}"
