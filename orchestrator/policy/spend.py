"""GPU-hours: spent, lost to restarts, and still to come."""

from collections.abc import Collection, Mapping
from itertools import pairwise

from msgspec import Struct

from orchestrator.model.attempt import latest_progress
from orchestrator.model.state import Run, Status


class Spend(Struct, frozen=True):
    spent: float
    lost: float
    left: float | None  # None if there is no estimate for one of the unfinished rows.
    saved: float = 0  # What the pruned rows would still have needed, at their pace.
    billed: float = 0  # All that was allocated, idle GPUs and keepers included.


def billed(runs: Collection[Run], shared_gpu_hours: float) -> float:
    """`shared_gpu_hours` were allocated to workers and keepers."""
    return shared_gpu_hours + sum(each.billed_gpu_hours for run in runs for each in run.attempts)


def spend(runs: Collection[Run], billed_hours: float = 0, left: float | None = 0) -> Spend:
    """`left` comes from `finish.py`."""
    pruned = {run.key: run for run in runs if run.pruned}
    return Spend(
        spent=sum(run.gpu_hours for run in runs),
        lost=sum(hours_lost(run) for run in runs if len(run.attempts) > 1),
        left=left,
        billed=billed_hours,
        saved=sum(run.resources.gpus_used * (seconds_left(run) or 0) for run in pruned.values())
        / 3600,
    )


def typical_hours(runs: Collection[Run]) -> dict[str, float]:
    """The mean GPU-hours of the runs that are done, by stage. The trainings are under ""."""
    done: dict[str, list[float]] = {}
    for run in runs:
        if run.status is Status.DONE and run.attempts:
            done.setdefault(run.stage, []).append(run.gpu_hours)
    return {stage: sum(hours) / len(hours) for stage, hours in done.items()}


def seconds_left(run: Run) -> float | None:
    """Training time to the target, at the pace last seen."""
    pace = next((a.step_seconds for a in reversed(run.attempts) if a.step_seconds), None)
    if pace is None:
        return None
    progress = latest_progress(run.attempts)
    total = progress.total_steps or run.attempts[-1].last_step
    return None if progress.step is None or not total else max(0, total - progress.step) * pace


def hours_left(run: Run, typical: Mapping[str, float]) -> float | None:
    """What a budget sets aside: by the run's pace, or else its time limit, or else `typical`."""
    if not run.resources.gpus:
        return 0
    seconds = seconds_left(run)
    if seconds is not None:
        return run.resources.gpus_used * seconds / 3600
    whole = run.resources.gpu_hours or typical.get(run.stage)
    running = run.attempts and not run.attempts[-1].ended
    return whole and max(0, whole - (run.attempts[-1].gpu_hours if running else 0))


def hours_lost(run: Run, since: float = 0) -> float:
    """GPU-hours spent on steps that were trained again, and on attempts that logged no step.

    Only the attempts that ended at or after `since` count.
    """
    stepped = [a for a in run.attempts if a.progress.first_step is not None]
    if not stepped:
        return 0
    stepless = (a for a in run.attempts if a.fault and a.progress.first_step is None)
    lost = sum(a.gpu_hours for a in stepless if a.updated >= since)
    for attempt, following in pairwise(stepped):
        first, last = attempt.progress.first_step or 0, attempt.progress.step or 0
        repeated = last - max(first, following.progress.first_step or 0)
        if repeated > 0 and attempt.updated >= since:
            lost += attempt.gpu_hours * repeated / (last - first)
    return lost
