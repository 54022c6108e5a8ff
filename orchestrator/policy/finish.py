"""What is left of a sweep: its GPU-hours, and when it should end. Both rest on one estimate.

There is no estimate on poor evidence. A time limit says little about a run's length, and nor do its
first few steps, or finished runs that differ from it or disagree among themselves.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct

from orchestrator.model.state import ENDED, Run, Status
from orchestrator.policy.spend import seconds_left

# A pace is trusted once it has been measured over this part of the run, or for this many seconds.
MEASURED_PART, MEASURED_SECONDS = 0.03, 600
# Lengths agree if the longer is at most this many times the shorter, plus the seconds of a start.
AGREEMENT, START_SECONDS = 1.5, 10
MOST_BY_TIME_LIMIT = 0.1  # The part of all the time left that may rest on time limits.
SETTLING = 60  # Seconds in which a place that is free may be about to get its next job.


class Finish(Struct, frozen=True):
    seconds: float
    at_once: int  # The jobs that run at a time.
    # For how many runs the time that is left comes from each source.
    by_pace: int
    by_finished: int  # By the runs that are like it, whether those have finished or have a pace.
    by_time_limit: int
    left_out: int = 0  # The runs that need the user.


class _Left(NamedTuple):
    run: Run
    seconds: float
    source: Literal["pace", "finished", "time_limit"] | None


class Remaining:
    def __init__(self, runs: Collection[Run]) -> None:
        self._runs = runs
        pruned = {run.key for run in runs if run.pruned}
        live = [
            r for r in runs if r.status not in ENDED and not (r.stage and r.awaits[0] in pruned)
        ]
        paced = [(run, measured_seconds_left(run)) for run in live]
        known: dict[object, list[tuple[Run, float]]] = {}
        if any(left is None for _, left in paced):
            done = [(run, 0.0) for run in runs if run.status is Status.DONE and run.attempts]
            for run, left in (*done, *paced):
                if left is not None:
                    known.setdefault(_kind(run), []).append((run, _spent(run) + left))
        self._samples = {kind: _Sample(lengths) for kind, lengths in known.items()}
        self._left = [
            self._by_others(run) if left is None else _Left(run, left, "pace")
            for run, left in paced
        ]

    def _by_others(self, run: Run) -> _Left:
        sample, spent = self._samples.get(_kind(run)), _spent(run)
        if sample and sample.stands_for(run) and _agree(sample.length, spent):
            return _Left(run, max(0, sample.length - spent), "finished")
        limit = run.resources.seconds
        return (
            _Left(run, limit - spent, "time_limit")
            if limit and limit > spent
            else _Left(run, 0, None)
        )

    @property
    def gpu_hours(self) -> float | None:
        left = [each for each in self._left if each.run.resources.gpus]
        if not _is_sound(left):
            return None
        return sum(each.seconds * each.run.resources.gpus_used for each in left) / 3600

    @property
    def finish(self) -> Finish | None:
        """If it keeps as many jobs running as it has now. None also if nothing runs."""
        left = [each for each in self._left if not each.run.blocked]
        if not (_is_sound(left) and (at_once := self._at_once([each.run for each in left]))):
            return None
        left.sort(key=lambda each: (each.run.status is not Status.RUNNING, bool(each.run.awaits)))
        free_at, ends = [0.0] * at_once, dict[str, float]()
        for run, seconds, _ in left:
            waits = run.status is Status.WAITING and not (run.branch and run.branch.step)
            ready = max((ends.get(key, 0) for key in run.awaits if waits), default=0)
            ends[run.key] = max(heapq.heappop(free_at), ready) + seconds
            heapq.heappush(free_at, ends[run.key])
        by = Counter(each.source for each in left)
        sources = by["pace"], by["finished"], by["time_limit"]
        return Finish(max(free_at), at_once, *sources, len(self._left) - len(left))

    def _at_once(self, live: Sequence[Run]) -> int:
        """The most that ran together in the last minute, or 0 while jobs are still starting up."""
        running = sum(run.status is Status.RUNNING for run in live)
        if not running or all(run.status is Status.RUNNING or run.awaits for run in live):
            return running
        attempts = [run.attempts[-1] for run in self._runs if run.attempts]
        lately = max((each.updated for each in attempts), default=0) - SETTLING
        ended = [each for each in attempts if each.ended]
        if not ended and any(each.started > lately for each in attempts):
            return 0
        recent = [each for each in attempts if each.updated >= lately]
        moves = [(each.started, 1) for each in recent] + [
            (e.updated, -1) for e in recent if e.ended
        ]
        return max([running, *accumulate(move for _, move in sorted(moves))])


class _Sample:
    """The runs of one kind whose whole length is known."""

    def __init__(self, known: Sequence[tuple[Run, float]]) -> None:
        lengths = sorted(length for _, length in known)
        outliers = len(lengths) // 10
        self.length = sum(lengths) / len(lengths)
        self._agrees = _agree(lengths[outliers], lengths[-1 - outliers])
        # Nothing shows what another value of these would do to a run's length. A seed does nothing.
        self._shared = {
            (name, value)
            for name, value in known[0][0].inputs.items()
            if "seed" not in name and all(run.inputs.get(name) == value for run, _ in known)
        }

    def stands_for(self, run: Run) -> bool:
        return self._agrees and self._shared <= run.inputs.items()


def measured_seconds_left(run: Run) -> float | None:
    """As `seconds_left`, once the pace is no longer that of the first, slow steps."""
    attempt = next((each for each in reversed(run.attempts) if each.step_seconds), None)
    if attempt is None or (left := seconds_left(run)) is None:
        return None
    pace, step = attempt.step_seconds or 0, attempt.progress.step or 0
    measured = (step - (attempt.progress.first_step or 0)) * pace
    return left if measured >= min(MEASURED_SECONDS, MEASURED_PART * (measured + left)) else None


def _is_sound(left: Sequence[_Left]) -> bool:
    by_limit = sum(each.seconds for each in left if each.source == "time_limit")
    whole = sum(each.seconds for each in left)
    return all(each.source for each in left) and by_limit <= MOST_BY_TIME_LIMIT * whole


def _agree(shorter: float, longer: float) -> bool:
    return longer <= AGREEMENT * shorter + START_SECONDS


def _kind(run: Run) -> object:
    return run.stage, run.branch is None, run.resources.gpus, run.resources.seconds


def _spent(run: Run) -> float:
    return sum(each.updated - each.started for each in run.attempts) if run.attempts else 0
