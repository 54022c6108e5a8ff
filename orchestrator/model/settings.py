"""The parts of the config that `submit` freezes for the keeper and the runners."""

from typing import Literal

from msgspec import Struct

DivergenceRule = Literal["rise", "nan"]
"""Whether a loss that rises and stays up has diverged, or only one that is not finite."""


class RetryPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    """When an attempt is stopped, and when its run is given up. Times are in seconds."""

    max_stalls: int = 3
    hang_after: float = 20 * 60
    startup: float = 60 * 60  # Allowed before the first step, and again after the last.
    warn_before: float = 3 * 60
    pause_after: int = 5
    stop_diverged: bool = False

    def warning_lead(self, time_limit: float) -> float:
        """How long before the time limit the trainer is told to save."""
        return min(self.warn_before, time_limit / 5)


class Settings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    retry: RetryPolicy = RetryPolicy()
    patterns: tuple[str, ...] = ()
    divergence: DivergenceRule = "rise"
    metric_files: tuple[str, ...] = ()
    may_end_early: bool = False
    max_queued: int | None = None
    pack_nodes: int | None = None
    local_jobs: int | None = None
    budget_gpu_hours: float | None = None
    notify: str | None = None
    keeper: bool = True
    keeper_every: float = 5 * 60
    keeper_options: tuple[str, ...] = ()
