"""What a log says about its run."""

from enum import StrEnum

from msgspec import Struct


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
    CANCELLED = "cancelled"


class Fault(Struct, frozen=True, omit_defaults=True):
    """The first real error of an attempt."""

    reason: Reason
    message: str = ""  # One line, without rank prefixes or colour.


class Progress(Struct, frozen=True, omit_defaults=True):
    """The latest figures of one attempt. Every float is finite; what is unknown is None."""

    first_step: int | None = None  # The first training step reported: where it resumed.
    step: int | None = None
    total_steps: int | None = None
    train_loss: float | None = None
    best_loss: float | None = None  # The level that divergence is measured against.
    val_loss: float | None = None
    val_step: int | None = None
    finished: bool = False  # The framework itself said that training reached its end.
    metrics: dict[str, float] = {}  # tokens_per_second, tflops_per_gpu, params, the trainer's own.
