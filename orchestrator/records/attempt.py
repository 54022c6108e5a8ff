"""One stretch of a run on a machine."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.records.progress import Fault, Progress, Reason

NO_OUTCOME = Fault(Reason.NODE_FAILURE, "the job ended and left no outcome")
STOPPED_BY_US = Fault(Reason.CANCELLED, "stopped by sweep")
REQUEUED = Fault(Reason.PREEMPTED, "the job was requeued")
TIME_IS_UP = Fault(Reason.TIMEOUT, "the job reached its time limit")


class Attempt(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A runner's claim when it starts, its progress while it runs and its outcome at the end."""

    number: int
    token: str
    job_id: str
    started: float
    updated: float
    nodes: tuple[str, ...] = ()
    gpus: int = 0
    gpu_name: str | None = None
    progress: Progress = Progress()
    step_seconds: float | None = None
    fault: Fault | None = None  # Set before the end when the runner knows why it is being stopped.
    diverging: bool = False
    ended: bool = False
    exit_code: int | None = None
    requeued: bool = False  # The same job is expected to start again.
    cut_off: bool = False  # The backend ended it, so processes may live on out of its reach.
    inferred: bool = False  # A pass ended it, since the runner left no outcome.

    @property
    def done(self) -> bool:
        return self.ended and self.fault is None

    @property
    def gpu_hours(self) -> float:
        return self.gpus * (self.updated - self.started) / 3600

    @property
    def progressed(self) -> bool:
        return self.done or bool(self.progress.step)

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
    validated = later if later.val_loss is not None or rewound else earlier
    trained = later.step is not None and later.step != earlier.step
    return replace(
        later,
        step=earlier.step if later.step is None else later.step,
        total_steps=later.total_steps or earlier.total_steps,
        train_loss=earlier.train_loss if later.train_loss is None else later.train_loss,
        best_loss=earlier.best_loss if later.best_loss is None else later.best_loss,
        val_loss=validated.val_loss,
        val_step=validated.val_step,
        finished=later.finished or (earlier.finished and not trained),
        evaluated_last=later.evaluated_last or (earlier.evaluated_last and not trained),
        metrics=earlier.metrics | later.metrics,
    )
