"""What the runner tells its agents."""

from enum import StrEnum

FENCE_EVERY = 2.0
"""Seconds between looks for a later attempt's claim."""


class Order(StrEnum):
    WARN = "warn"  # SIGTERM to the trainers, which then have until the time limit.
    END = "end"  # SIGTERM to every process, and SIGKILL soon after.
    KILL = "kill"  # SIGKILL at once: nothing may be saved.
