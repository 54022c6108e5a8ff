"""What the runner and its agents say to each other."""

from enum import StrEnum

FENCE_EVERY = 2.0
"""Seconds between looks for a later attempt's claim."""

STOPPED = "sweep: told to stop"
"""What an agent writes to the log once its script has been told to stop."""


class Order(StrEnum):
    WARN = "warn"  # SIGTERM to the trainers, which then have until the time limit.
    END = "end"  # SIGTERM to every process, and SIGKILL soon after.
    KILL = "kill"  # SIGKILL at once: nothing may be saved.
