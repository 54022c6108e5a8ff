"""An attempt: one stretch of a run on a machine, how far it came and why it fell short."""

import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.formats import Versioned
from orchestrator.model.secrets import redacted

# What differs between rows that fail alike: paths, addresses, and any word with a digit in it.
_PARTICULARS = (
    (r"(?<![\w>])[\w.~-]*(?:/[\w.@+=~-]+)+/?", "PATH"),
    (r"\b[\w.+-]*\d[\w.+-]*\b(?: ?(?:[KMGT]i?B|bytes)\b)?", "N"),
    (r"N(?:[,:] ?N)+", "N"),
)

FIRST_GAPS = 4


class Reason(StrEnum):
    """Why an attempt fell short."""

    PREEMPTED = "preempted"
    TIMEOUT = "timeout"
    NODE_FAILURE = "node_failure"
    GPU_FAULT = "gpu_fault"
    NETWORK = "network"
    HANG = "hang"
    UNFINISHED = "unfinished"
    OUT_OF_MEMORY = "out_of_memory"
    DIVERGED = "diverged"
    ERROR = "error"
    WRONG_START = "wrong_start"
    CANCELLED = "cancelled"
    PRUNED = "pruned"  # Only of a run. To its attempt, that is a cancel like any other.


class Cause(StrEnum):
    """What sweep itself found, where a rule needs to know more than the reason."""

    STOPPED_BY_US = "stopped_by_us"
    ASKED_TO_SAVE = "asked_to_save"
    REQUEUED = "requeued"
    TIME_IS_UP = "time_is_up"
    SUPERSEDED = "superseded"
    NO_RUNNER = "no_runner"  # The job ended before its runner had claimed an attempt.
    PARTLY_STARTED = "partly_started"  # The job got only some of its nodes, and gave them back.
    READ_FROM_LOG = "read_from_log"  # It rests only on how the output was read.
    REPARSED = "reparsed"  # The attempt was done, until --reparse read its output otherwise.


class Fault(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The first real error of an attempt."""

    reason: Reason
    message: str = ""  # One line, without rank prefixes or colour.
    offset: int | None = None  # The byte of the attempt's output at which that line starts.
    cause: Cause | None = None

    def redacted(self, secrets: Collection[str] = ()) -> "Fault":
        """Fit to be stored: without these secrets, or anything else that looks like one."""
        if self.offset is None:
            return replace(self, message=redacted(self.message, secrets))
        # These are the trainer's words and not ours, so even a short password is looked for.
        return replace(self, message=redacted(self.message, secrets, shortest=4))

    def gist(self) -> str:
        """The message's first sentence with its particulars masked, to group rows by."""
        text = self.message.partition(". ")[0].rstrip(".")
        for particular, mask in _PARTICULARS:
            text = re.sub(particular, mask, text)
        return text or self.reason.value


class Progress(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The latest figures of one attempt. Every float is finite; what is unknown is None."""

    first_step: int | None = None  # The first training step reported: where it resumed.
    step: int | None = None
    total_steps: int | None = None
    train_loss: float | None = None
    best_loss: float | None = None  # The level that divergence is measured against.
    val_loss: float | None = None
    val_step: int | None = None
    finished: bool = False  # The framework itself said that training reached its end.
    evaluated_last: bool = False  # Megatron's evaluation after training was logged.
    # Why an end short of the target is the end: Hugging Face's saved state, or the config's key.
    ended_early: Literal["early_stopping", "may_end_early"] | None = None
    # What stopped training before its end, if the framework itself says so: "Lightning's max_time".
    interrupted_by: str | None = None
    metrics: dict[str, float] = {}  # tokens_per_second, tflops_per_gpu, params, the trainer's own.
    # The steps from each of its first reports to the next, for at most `FIRST_GAPS` of them.
    first_gaps: tuple[int, ...] = ()
    # The losses and metrics that no earlier attempt may fill in, as when the last value was NaN.
    cleared: tuple[str, ...] = ()

    @property
    def has_validated(self) -> bool:
        """Whether a validation loss was reported, even if it was NaN."""
        return self.val_loss is not None or "val_loss" in self.cleared

    @property
    def val_is_old(self) -> bool:
        """Whether over a tenth of the steps so far came after the validation loss."""
        if self.val_step is None or self.step is None:
            return False
        return self.val_step < 0.9 * self.step


class Point(Struct, frozen=True):
    """One step of a run's loss curve."""

    step: int
    attempt: int  # From 1.
    train_loss: float | None = None
    val_loss: float | None = None


# The runner's exit codes for when the sweep's disk cannot tell a pass what happened.
EXIT_OUTCOME_UNWRITTEN, EXIT_CANNOT_START = 74, 75

NO_OUTCOME = Fault(Reason.NODE_FAILURE, "the job ended and left no outcome")
STOPPED_BY_US = Fault(Reason.CANCELLED, "stopped by sweep", cause=Cause.STOPPED_BY_US)
ASKED_TO_SAVE = Fault(Reason.CANCELLED, "told by sweep to save and stop", cause=Cause.ASKED_TO_SAVE)
REQUEUED = Fault(Reason.PREEMPTED, "the job was requeued", cause=Cause.REQUEUED)
TIME_IS_UP = Fault(Reason.TIMEOUT, "the job reached its time limit", cause=Cause.TIME_IS_UP)


class Attempt(Versioned, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A runner's claim when it starts, its progress while it runs and its outcome at the end."""

    number: int
    token: str
    job_id: str
    started: float
    updated: float
    nodes: tuple[str, ...] = ()
    gpus: int = 0
    gpu_share: float = 1
    billed_gpus: int | None = None  # If not those that it used. A packed run's are its worker's.
    shared_job: str = ""  # For a packed run: the id of its worker's job.
    gpu_ids: str = ""  # Its GPUs, as that job sees them.
    gpu_name: str | None = None
    code: str | None = None  # The version that it ran.
    snapshot: str = ""  # The digest of that code, if it was frozen.
    edited_meanwhile: tuple[str, ...] = ()  # Files of that code, while it ran in place.
    script_started: bool = True
    told_to_save: bool = False
    progress: Progress = Progress()
    step_seconds: float | None = None
    fault: Fault | None = None  # Set before the end when the runner knows why it is being stopped.
    diverging: bool = False
    ended: bool = False
    exit_code: int | None = None
    requeued: bool = False  # The same job is expected to start again.
    cut_off: bool = False  # The backend ended it, so processes may live on out of its reach.
    inferred: bool = False  # A pass ended it, since the runner left no outcome.
    last_step: int | None = None  # From `[logs] last_step`.
    log_length: int | None = None  # Of the log as it was judged, before the verdict was added.
    # By how many steps its first report came after its start, if it logged too few to judge that.
    unexplained_lead: int = 0

    @property
    def cause(self) -> Cause | None:
        return self.fault.cause if self.fault else None

    @property
    def done(self) -> bool:
        return self.ended and self.fault is None

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.gpu_share * (self.updated - self.started) / 3600

    @property
    def billed_gpu_hours(self) -> float:
        gpus = self.billed_gpus
        return self.gpu_hours if gpus is None else gpus * (self.updated - self.started) / 3600

    @property
    def progressed(self) -> bool:
        return self.done or bool(self.progress.step)

    @property
    def may_have_begun(self) -> bool:
        """Whether its script may have run. A runner that is killed early does not record that."""
        return self.script_started or self.inferred or not self.ended

    @property
    def may_have_saved(self) -> bool:
        """A trainer that logged no step may still have saved, unless it crashed or never began."""
        crashed = self.fault and self.fault.reason in (Reason.ERROR, Reason.OUT_OF_MEMORY)
        return self.progress.step is not None or (self.may_have_begun and not crashed)

    def closed(self, fault: Fault) -> "Attempt":
        """As it stands once its job is gone. What its runner knew outranks `fault`."""
        if self.ended:
            return self
        return replace(self, ended=True, inferred=True, fault=self.fault or fault)


def latest_progress(attempts: Sequence[Attempt]) -> Progress:
    """The last attempt's figures, filled in from earlier ones."""
    merged = attempts[0].progress if attempts else Progress()
    for attempt in attempts[1:]:
        merged = carried_on(merged, attempt.progress)
    return merged


def carried_on(earlier: Progress, later: Progress) -> Progress:
    """`later`, with what it does not say taken from `earlier`."""
    # Figures from steps that are being trained again belong to weights that were lost.
    rewound = later.first_step is not None and later.first_step < (earlier.val_step or 0)
    validated = later if later.has_validated or rewound else earlier
    has_train_loss = later.train_loss is not None or "train_loss" in later.cleared
    kept = {name: value for name, value in earlier.metrics.items() if name not in later.cleared}
    trained = later.step is not None and later.step != earlier.step
    still_finished = earlier.finished and not trained
    return replace(
        later,
        step=earlier.step if later.step is None else later.step,
        total_steps=later.total_steps or earlier.total_steps,
        train_loss=later.train_loss if has_train_loss else earlier.train_loss,
        best_loss=earlier.best_loss if later.best_loss is None else later.best_loss,
        val_loss=validated.val_loss,
        val_step=validated.val_step,
        finished=later.finished or still_finished,
        ended_early=later.ended_early or (earlier.ended_early if still_finished else None),
        evaluated_last=later.evaluated_last or (earlier.evaluated_last and not trained),
        metrics=kept | later.metrics,
    )
