"""Jobs that a row's script submits. The backend's guards see each call and mark it."""

import re
import time
from contextlib import suppress

from orchestrator.backends.api import Allocation
from orchestrator.model.attempt import Fault, Progress
from orchestrator.policy import submissions
from orchestrator.policy.submissions import Submitted
from orchestrator.runner.claim import Claim, Recorder


class Submissions:
    """What the script of an attempt that has ended asked of sbatch."""

    def __init__(self, claim: Claim) -> None:
        marks = ""
        with suppress(OSError):
            marks = claim.marks.read_text(errors="replace")
        found = re.findall(r"^submitted (\d+) (\d+)( dependent)?$", marks, re.MULTILINE)
        self._jobs = [Submitted(job_id, int(at), bool(waits)) for job_id, at, waits in found]
        self._resubmitted = "resubmitted" in marks.splitlines()
        self._started = claim.attempt.started

    def work_left(self, progress: Progress, allocation: Allocation) -> Fault | None:
        """The guard misses an sbatch that is called by its full path, so the backend is asked."""
        seconds = time.time() - self._started
        if not (self._jobs or submissions.may_have_trained(progress, seconds)):
            found = allocation.jobs_submitted_since(self._started)
            self._jobs = [Submitted(job_id, time.time(), waits) for job_id, waits in found.items()]
        return submissions.left_undone(self._jobs, progress, seconds, resubmitted=self._resubmitted)

    def cancel_successors(
        self, allocation: Allocation, recorder: Recorder, stepped_at: float | None
    ) -> None:
        """For an attempt that is not done. `stepped_at` is by the monotonic clock."""
        since_step = None if stepped_at is None else time.monotonic() - stepped_at
        for job_id in submissions.successors(self._jobs, time.time(), since_step):
            recorder.say(f"cancelling job {job_id}, which the script submitted: it could train too")
            allocation.cancel_job(job_id)
