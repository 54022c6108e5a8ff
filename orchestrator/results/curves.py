"""A run's losses at every step, from all that its attempts wrote."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.config.file import LogsTable
from orchestrator.frameworks.curves import read_curve
from orchestrator.frameworks.huggingface.trainer_state import saved_losses
from orchestrator.model.attempt import latest_progress
from orchestrator.model.state import Run
from orchestrator.plan.rows import Plan
from orchestrator.results.reparse import settings_of, sources_of
from orchestrator.results.view import Entry
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.store.state_file import load_state
from orchestrator.trainer_logs.curves import Curve, Point

CurveLine = tuple[int, int, int, float | None, float | None]
CURVE_COLUMNS = ["idx", "attempt", "step", "train_loss", "val_loss"]


def curve_lines(paths: Paths, entries: Sequence[Entry], plan: Plan | None) -> Iterator[CurveLine]:
    """A line for each step. Only one run's curve is in memory at a time."""
    state, table = load_state(paths), plan.config.logs if plan else LogsTable()
    logs = paths.located(state.logs if state else "")

    def lineage_curve(run: Run) -> Iterator[Point]:
        """A branch's curve begins with its ancestors', each up to the step where it was left."""
        parts = [(run, math.inf)]
        while state and (point := run.branch) and point.pinned and _continues(run, point.pinned):
            run = state.runs[run.awaits[0]]
            parts.append((run, min(point.pinned, parts[-1][1])))
        after = -1.0
        for each, until in reversed(parts):
            yield from (p for p in curve_of(each, paths, logs, table) if after < p[0] <= until)
            after = until

    for run in (e.run for e in entries if e.run and e.row and not e.report.stale):
        for step, attempt, train_loss, val_loss in lineage_curve(run):
            yield run.idx, attempt, step, train_loss, val_loss


def _continues(branch: Run, step: int) -> bool:
    """A fine-tune takes only its parent's weights, and counts its steps anew."""
    starts = (a.progress.first_step for a in branch.attempts if a.progress.first_step is not None)
    return next(starts, -2) >= step - 1


def curve_of(run: Run, paths: Paths, logs: Path, table: LogsTable) -> Curve:
    """The Trainer's state has the last word, since its log prints no step beside a loss."""
    curve = _reported_curve(run, paths, logs, table)
    if not run.attempts:
        return curve

    def attempt_at(step: int) -> int:
        """The last attempt that began at or before the step."""
        starts = enumerate((attempt.progress.first_step for attempt in run.attempts), 1)
        numbers = (number for number, start in starts if start is not None and start <= step)
        return max(numbers, default=1)

    inherited = run.branch.pinned if run.branch and run.branch.into else None
    progress, began = latest_progress(run.attempts), run.attempts[0].started
    for name, losses in saved_losses(progress, paths.located(run.folder), began, inherited).items():
        if losses:
            curve = curve.corrected(name, losses, attempt_at)
    return curve


def _reported_curve(run: Run, paths: Paths, logs: Path, table: LogsTable) -> Curve:
    """The run's losses from its logs, and from its metric files those that the logs lack."""
    curve = read_curve([attempt_log(logs, run.key, a.number) for a in run.attempts], table.patterns)
    filed = Curve()
    for place, attempt in enumerate(run.attempts):
        sources = sources_of(run, attempt, run.attempts[:place], paths, logs, settings_of(table))
        if not (metric_files := sources.metric_files(keeps_losses=True)):
            return curve
        until = attempt.updated if attempt.ended else time.time()
        metric_files.close(until, sources.saved_spans())
        later = Curve()
        for loss in metric_files.losses:
            later.add(place + 1, *loss)
        filed = filed.continued_by(later)
    has_train = any(train is not None for _, _, train, _ in curve)
    has_val = any(val is not None for _, _, _, val in curve)
    for step, number, train, val in filed:
        if train is not None and not has_train:
            curve.add(number, step, "train_loss", train)
        if val is not None and not has_val:
            curve.add(number, step, "val_loss", val)
    return curve
