"""A local job, from the inside."""

import os
import time

from orchestrator.backends.api import Standing
from orchestrator.model.script import Resources


class LocalAllocation:
    """The keeper sees at once that a runner has ended, and starts the next attempt itself."""

    master_addr = "127.0.0.1"
    enforces_time = makes_a_pass = has_sbatch = False

    def __init__(self, job_id: str, resources: Resources) -> None:
        self.array, _, task = job_id.partition("_")
        self.task = int(task)
        self.nodes: tuple[str, ...] = (os.uname().nodename,)
        limit = resources.seconds
        self._standing = Standing(ends_at=limit and time.time() + limit, time_limit=limit)

    def on_each_node(self) -> list[str]:
        return []

    def variables_of_one_task(self) -> dict[str, str]:
        return {}

    def standing(self) -> Standing:
        return self._standing

    def had_memory_kill(self) -> bool:
        return False

    def jobs_submitted_since(self, moment: float) -> dict[str, bool]:
        return {}

    def cancel_job(self, job_id: str) -> None:
        pass

    def requeue(self) -> bool:
        return False

    def wake_keeper(self) -> None:
        pass
