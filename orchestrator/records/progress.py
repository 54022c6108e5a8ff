"""What a log says about its run."""

import re
from enum import StrEnum

from msgspec import Struct

# What differs between rows that fail alike: paths, addresses, and any word with a digit in it.
_PARTICULARS = (
    (r"(?<![\w>])[\w.~-]*(?:/[\w.@+=~-]+)+/?", "PATH"),
    (r"\b[\w.+-]*\d[\w.+-]*\b(?: ?(?:[KMGT]i?B|bytes)\b)?", "N"),
    (r"N(?:[,:] ?N)+", "N"),
)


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


class Fault(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The first real error of an attempt."""

    reason: Reason
    message: str = ""  # One line, without rank prefixes or colour.
    offset: int | None = None  # The byte of the attempt's output at which that line starts.

    def cause(self) -> str:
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
    metrics: dict[str, float] = {}  # tokens_per_second, tflops_per_gpu, params, the trainer's own.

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
