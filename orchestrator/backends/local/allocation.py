"""A local job, from the inside."""

import os
import time

from orchestrator.backends.api import Allocation, JobStatus
from orchestrator.model.script import Request


class LocalAllocation(Allocation):
    """The keeper sees at once that a runner has ended, and starts the next attempt itself."""

    def __init__(self, job_id: str, request: Request) -> None:
        self.job_id, self.task = job_id, int(job_id.partition("_")[2])
        self.nodes = (os.uname().nodename,)
        limit = request.seconds
        self._job_status = JobStatus(ends_at=limit and time.time() + limit, time_limit=limit)

    def job_status(self) -> JobStatus:
        return self._job_status
