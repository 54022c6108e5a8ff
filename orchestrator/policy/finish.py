"""When the whole sweep should end, if it keeps as many jobs running as it has now."""

import heapq
from collections.abc import Collection
from statistics import median

from msgspec import Struct

from orchestrator.model.state import ENDED, Run, Status
from orchestrator.policy.spend import seconds_left


class Finish(Struct, frozen=True):
    seconds: float
    at_once: int  # The jobs that are running.
    # For how many runs the time that is left comes from each source.
    by_pace: int
    by_finished: int
    by_time_limit: int


def finish(runs: Collection[Run]) -> Finish | None:
    """None if nothing runs, or a run's length is unknown. Runs that need the user do not count."""
    live = [run for run in runs if run.status not in ENDED and not run.blocked]
    at_once = sum(run.status is Status.RUNNING for run in live)
    if not at_once:
        return None
    took: dict[object, list[float]] = {}
    for run in runs:
        if run.status is Status.DONE and run.attempts:
            for kind in _kinds(run):
                took.setdefault(kind, []).append(_spent(run))
    typical = {kind: median(seconds) for kind, seconds in took.items()}
    sources = {"by_pace": 0, "by_finished": 0, "by_time_limit": 0}
    free_at, ends = [0.0] * at_once, dict[str, float]()
    for run in sorted(live, key=lambda run: (run.status is not Status.RUNNING, bool(run.awaits))):
        alike = next((typical[kind] for kind in _kinds(run) if kind in typical), None)
        if (left := seconds_left(run)) is not None:
            sources["by_pace"] += 1
        elif whole := alike or run.resources.seconds:
            left = max(0, whole - _spent(run))
            sources["by_finished" if alike else "by_time_limit"] += 1
        else:
            return None
        waits = run.status is Status.WAITING and not (run.branch and run.branch.step)
        ready = max((ends.get(key, 0) for key in run.awaits if waits), default=0)
        ends[run.key] = max(heapq.heappop(free_at), ready) + left
        heapq.heappush(free_at, ends[run.key])
    return Finish(max(free_at), at_once, **sources)


def _kinds(run: Run) -> list[object]:
    """The runs that it is likely to take as long as, the likeliest first."""
    kind = run.stage, bool(run.branch)
    return [(*kind, run.resources), kind, run.stage]


def _spent(run: Run) -> float:
    return sum(attempt.updated - attempt.started for attempt in run.attempts)
