"""Which waiting runs go to the backend now, and why the others wait."""

import math
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.script import Resources
from orchestrator.model.site import Snapshot
from orchestrator.model.state import Run, State, Status
from orchestrator.policy.nodes import excluded_for
from orchestrator.policy.spend import hours_left, typical_hours

KEEPER_SLOTS = 2  # The keeper and its successor.

CAPPED = "the cap on queued jobs"
PAUSED = "the sweep is paused"
OVER_BUDGET = "it would pass budget_gpu_hours"
BEHIND = "the row's earlier job has not ended"


class Submit(Struct, frozen=True):
    """Send runs of equal resources as one array."""

    runs: tuple[Run, ...]
    excluded: tuple[str, ...] = ()


def admit(state: State, snapshot: Snapshot, bad_nodes: list[str]) -> tuple[list[Run], list[Submit]]:
    """The waiting runs with their notes, and the arrays to submit."""
    waiting = list(_hold_back(state, snapshot))
    arrays: dict[tuple[Resources, int, str], list[Run]] = {}
    for run in waiting:
        if run.note is None:
            # An array has one environment: that of the command which froze its scripts.
            key = run.resources, run.idx // state.site.max_array, run.script.file
            arrays.setdefault(key, []).append(run)
    return waiting, [
        Submit(tuple(runs), excluded_for(resources, bad_nodes, state.site))
        for (resources, _, _), runs in arrays.items()
    ]


def _hold_back(state: State, snapshot: Snapshot) -> Iterator[Run]:
    runs = list(state.runs.values())
    waiting = [run for run in runs if run.status is Status.WAITING and run.job is None]
    if not waiting:
        return
    busy = {run.idx for run in runs if run.job}
    room, budget = _room(state, snapshot), _Budget(state)
    # Runs that have started come first: finishing one is worth more than starting one.
    for run in sorted(waiting, key=lambda run: (not run.attempts, run.idx, run.number)):
        if run.idx in busy:
            note: str | None = BEHIND
        elif state.pause and not run.progressed:
            note = PAUSED
        elif snapshot.error:
            note = snapshot.error
        elif room <= 0:
            note = CAPPED
        elif not budget.take(run):
            note = OVER_BUDGET
        else:
            note, room = None, room - 1
        busy.add(run.idx)
        yield replace(run, note=note, blocked=note in (PAUSED, OVER_BUDGET))


def _room(state: State, snapshot: Snapshot) -> float:
    ours = sum(_counts(run, snapshot) for run in state.runs.values())
    reserved = KEEPER_SLOTS if state.settings.keeper else 0
    room = math.inf
    if state.settings.max_queued is not None:
        room = max(1, state.settings.max_queued - reserved) - ours
    if state.site.max_jobs is not None:
        room = min(room, max(1, state.site.max_jobs - reserved) - ours - snapshot.other_jobs)
    return room


def _counts(run: Run, snapshot: Snapshot) -> bool:
    """Whether the run may be holding a place in the queue."""
    if run.job is None:
        return False
    listing = snapshot.listed.get((run.job.token, run.job.task))
    return listing.live if listing else run.status is not Status.CANCELLED


class _Budget:
    """What is left once everything with the backend has had its share."""

    def __init__(self, state: State) -> None:
        self._left = state.settings.budget_gpu_hours
        if self._left is None:
            return
        runs = state.runs.values()
        self._typical = typical_hours(runs)
        self._left -= sum(run.gpu_hours for run in runs)
        for run in runs:
            if run.status in (Status.QUEUED, Status.RUNNING, Status.UNKNOWN):
                self._left -= self._cost(run)

    def take(self, run: Run) -> bool:
        if self._left is None or not run.resources.gpus:
            return True
        cost = self._cost(run)
        if self._left <= 0 or cost > self._left + 1e-9:
            return False
        self._left -= cost
        return True

    def _cost(self, run: Run) -> float:
        """A run of unknown cost takes all that is left, so such runs go one at a time."""
        hours = hours_left(run, self._typical)
        return max(0, self._left or 0) if hours is None else hours
