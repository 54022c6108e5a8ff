"""Telling the workers of packed runs what waits, and seeing that there are enough of them."""

from msgspec.structs import replace

from orchestrator.backends.api import Scheduler
from orchestrator.model.errors import BackendError, Full, Refused
from orchestrator.model.site import Snapshot
from orchestrator.model.state import Run, State
from orchestrator.policy.admit import room_for_jobs
from orchestrator.policy.nodes import bad_nodes
from orchestrator.policy.packs import Hire, queue_of, refused, staffing


class Staffing:
    """One pass's dealings with the workers, and afterwards what came of them."""

    def __init__(self, backend: Scheduler) -> None:
        self.refused: list[Run] = []  # Runs for which the backend will take no worker.
        self.problems: list[BackendError] = []
        self._backend = backend

    def staff(self, state: State, snapshot: Snapshot, now: float, *, may_hire: bool) -> None:
        """The state must be saved, since a worker must take no slot that it does not know."""
        bad = bad_nodes(state, now)
        self._backend.offer(queue_of(state, bad))
        room = room_for_jobs(state, snapshot) if may_hire else 0
        hires, surplus = staffing(state, snapshot, room, bad)
        try:
            if surplus:
                self._backend.cancel(surplus)
            for hire in hires:
                self._hire(hire)
        except BackendError as error:
            self.problems.append(error)

    def _hire(self, hire: Hire) -> None:
        try:
            self._backend.hire(hire)
        except Full:  # The cap could not be read, and a batch is refused whole, so half may fit.
            if hire.count > 1:
                self._hire(replace(hire, count=hire.count // 2))
        except Refused as error:
            if hire.excluded:  # The excluded nodes may be the only ones that meet the request.
                self._hire(replace(hire, excluded=()))
            else:
                self.problems.append(error)
                self.refused += [refused(run, error) for run in hire.runs]
