"""A Kubernetes Job, seen from its first pod."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from orchestrator.backends.api import Allocation, JobStatus
from orchestrator.backends.kubernetes import EXIT_GIVEN_BACK, states
from orchestrator.backends.kubernetes.links import (
    HEARTBEAT,
    SILENCE,
    Address,
    Link,
    Word,
    announced,
)
from orchestrator.backends.kubernetes.manifests import gang_timeout
from orchestrator.backends.kubernetes.objects import JOB_LABEL, Job, Pod
from orchestrator.backends.kubernetes.requests import table_in
from orchestrator.model.attempt import Fault
from orchestrator.model.errors import SweepError
from orchestrator.model.script import Request, Script
from orchestrator.store.paths import Paths


class _Sibling:
    """Kubernetes signals only the pod that it stops, so a member's notice becomes the runner's."""

    def __init__(self, address: Address) -> None:
        self.address, self._link = address, Link.to(address, patience=3)  # It may be stale.
        self._has_finished = self._has_gone = False
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def is_lost(self) -> bool:
        """True a little before `step.py` gives up on the pod, so that the runner knows why."""
        is_silent = time.monotonic() - self._link.heard_at > SILENCE - 3 * HEARTBEAT
        return not self._has_finished and (self._has_gone or is_silent)

    def _listen(self) -> None:
        for word, _ in self._link.messages():
            if word is Word.NOTICE:
                os.kill(os.getpid(), signal.SIGTERM)
            self._has_finished |= word is Word.EXIT
        self._has_gone = True


class PodAllocation(Allocation):
    """It exists only once all of the Job's pods are up. If they never are, the process exits."""

    gives_notice = True
    task = 0

    def __init__(self, paths: Paths, request: Request, job_id: str) -> None:
        self.job_id, self.master_addr = job_id, os.environ["SWEEP_POD_IP"]
        self._folder = paths.gangs / job_id
        self._has_notice = False
        self._cause: Fault | None = None
        self._runners_handler = signal.signal(signal.SIGTERM, self._note_sigterm)
        self._siblings = self._gather(request)
        nodes = [os.environ["SWEEP_POD_NODE"], *(each.address.node for each in self._siblings)]
        # A node may hold several of the pods, but each needs a name of its own.
        self.nodes = tuple(
            f"{node}+{rank}" if node in nodes[:rank] else node for rank, node in enumerate(nodes)
        )
        self._limit = request.seconds
        self._ends_at = request.seconds and time.time() + request.seconds

    def job_status(self) -> JobStatus:
        """The API is asked only once the job is being stopped, and need not answer."""
        is_lost = any(each.is_lost for each in self._siblings)
        if self._cause is None and (self._has_notice or is_lost):
            presumed = states.POD_STOPPED if self._has_notice else states.NODE_LOST
            self._cause = self._ask_why() or presumed
        return JobStatus(
            self._cause,
            requeued=self._cause is states.SUSPENDED,
            ends_at=self._ends_at,
            time_limit=self._limit,
        )

    def on_each_node(self) -> list[str]:
        step = [sys.executable, "-P", "-m", "orchestrator.backends.kubernetes.step"]
        return [*step, str(self._folder)] if self._siblings else []

    def script_variables(self, script: Script, file: Path, *, is_spread: bool) -> dict[str, str]:
        addresses = [self.master_addr, *(each.address.ip for each in self._siblings)]
        return {"SWEEP_HOSTS": ",".join(addresses)}

    def _note_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._has_notice = True
        if callable(self._runners_handler):
            self._runners_handler(number, frame)

    def _gather(self, request: Request) -> list[_Sibling]:
        deadline = time.monotonic() + gang_timeout(table_in(request.native))
        found: dict[int, _Sibling] = {}
        while len(found) < request.nodes - 1:
            for rank, address in announced(self._folder).items():
                with suppress(OSError):
                    found[rank] = found.get(rank) or _Sibling(address)
            if self._has_notice or any(each.is_lost for each in found.values()):
                sys.exit(128 + signal.SIGTERM)
            if time.monotonic() > deadline:
                sys.exit(EXIT_GIVEN_BACK)
            time.sleep(0.2)
        return [found[rank] for rank in sorted(found)]

    def _ask_why(self) -> Fault | None:
        """A preempted pod is deleted with its reason, so only the grace period shows that."""
        with suppress(SweepError):
            from orchestrator.backends.kubernetes.client import Api

            api = Api()
            job = api.get(Job, self.job_id)
            return states.stop_cause(job, api.find(Pod, {JOB_LABEL: self.job_id}))
        return None
