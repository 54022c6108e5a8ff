"""A run's losses at every step, from all that its attempts wrote."""

import time
from pathlib import Path

from orchestrator.config.file import LogsTable
from orchestrator.model.state import Run
from orchestrator.results.reparse import settings_of, sources_of
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.trainer_logs.curves import Curve, read_curve


def curve_of(run: Run, paths: Paths, logs: Path, table: LogsTable) -> Curve:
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
