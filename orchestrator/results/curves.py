"""What runs logged at every step, from all that their attempts wrote."""

import math
import pickle
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from orchestrator.config.file import LogsTable
from orchestrator.frameworks.curves import read_curve
from orchestrator.frameworks.huggingface.trainer_state import saved_history
from orchestrator.model.attempt import latest_progress
from orchestrator.model.state import Run
from orchestrator.plan.rows import Plan
from orchestrator.results.arranging import Names, chosen_columns
from orchestrator.results.columns import free_name, metric_names, result_headers
from orchestrator.results.reparse import settings_of, sources_of
from orchestrator.results.table import user_columns
from orchestrator.results.view import Entry
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.store.state_file import load_state
from orchestrator.trainer_logs.curves import Curve, Point
from orchestrator.trainer_logs.reports import Figures
from orchestrator.trainer_logs.series import Series, Spool

CurveLine = tuple[int, int, int, float | None, float | None]
CURVE_COLUMNS = ["idx", "attempt", "step", "train_loss", "val_loss"]


class _Stretch(NamedTuple):
    """The steps of a row's curve that one run trained: its own run, or an ancestor."""

    idx: int
    run: Run
    after: float
    until: float


def curve_lines(paths: Paths, entries: Sequence[Entry], plan: Plan | None) -> Iterator[CurveLine]:
    """A line of the losses for each step. Only one run's curve is in memory at a time."""
    reader = _Reader(paths, plan)
    for idx, run, after, until in reader.stretches(entries):
        for step, attempt, train_loss, val_loss in reader.curve(run):
            if after < step <= until:
                yield idx, attempt, step, train_loss, val_loss


class Curves:
    """Every metric at every step: a line for each step, with a cell for each of `columns`.

    The columns are known only once every log has been read, so the curves wait in a spool.
    Given `columns`, it has only those, and only the steps at which one of their figures was logged.
    """

    def __init__(
        self, paths: Paths, entries: Sequence[Entry], plan: Plan | None, columns: Names = ()
    ) -> None:
        self._spool = Spool()
        self._read: list[tuple[_Stretch, range, Series]] = []
        reader, metrics = _Reader(paths, plan, self._spool), dict[str, None]()
        for stretch in reader.stretches(entries):
            curve = reader.curve(stretch.run)
            assert curve.series
            series, curve.series = curve.series, None
            metrics |= dict.fromkeys(series.names)
            self._read.append((stretch, self._spool.put(pickle.dumps(curve)), series))
        headers = _headers(list(metrics), entries, plan)
        self._keys = {name: name for name in CURVE_COLUMNS} | {h: m for m, h in headers.items()}
        self.columns = chosen_columns(columns, self._keys)
        self._is_whole = not columns

    def __iter__(self) -> Iterator[Sequence[Any]]:
        if self._is_whole:
            return self._lines(list(self._keys.values())[len(CURVE_COLUMNS) :])
        others = [name for name in self.columns if name not in CURVE_COLUMNS]
        places = [[*CURVE_COLUMNS, *others].index(name) for name in self.columns]
        figures = [place for place in places if place >= CURVE_COLUMNS.index("train_loss")]
        return (
            [line[place] for place in places]
            for line in self._lines([self._keys[name] for name in others])
            if not figures or any(line[place] is not None for place in figures)
        )

    def _lines(self, metrics: Sequence[str]) -> Iterator[Sequence[Any]]:
        for (idx, run, after, until), place, series in self._read:
            curve: Curve = pickle.loads(self._spool.get(place))
            for step, point, figures in _side_by_side(curve, series):
                if after < step <= until:
                    attempt, *losses = point[1:] if point else (_attempt_at(run, step), None, None)
                    values = map(figures.get, metrics)
                    cells = [x if x is None or math.isfinite(x) else None for x in values]
                    yield idx, attempt, step, *losses, *cells


def _side_by_side(curve: Curve, series: Series) -> Iterator[tuple[int, Point | None, Figures]]:
    """Merges the losses and the other metrics by step."""
    points = iter(curve)
    point = next(points, None)
    for step, figures in series:
        while point and point[0] < step:
            yield point[0], point, {}
            point = next(points, None)
        if point and point[0] == step:
            yield step, point, figures
            point = next(points, None)
        else:
            yield step, None, figures
    yield from ((each[0], each, {}) for each in chain([point] if point else [], points))


def _headers(metrics: Sequence[str], entries: Sequence[Entry], plan: Plan | None) -> dict[str, str]:
    """The name that each metric has in `results`, or would have if it were there."""
    known = entries[0].metric_names if entries else {}
    names = {**metric_names(set(metrics) - known.keys(), others=known.values()), **known}
    headers = result_headers(user_columns(plan) if plan else (), names.values())
    return {each: free_name(headers[names[each]], CURVE_COLUMNS, "trainer_") for each in metrics}


class _Reader:
    """Reads the curves of runs: every metric if it has a spool, and otherwise only the losses."""

    def __init__(self, paths: Paths, plan: Plan | None, spool: Spool | None = None) -> None:
        self._paths, self._spool, self._state = paths, spool, load_state(paths)
        self._table = plan.config.logs if plan else LogsTable()
        self._logs = paths.located(self._state.logs if self._state else "")

    def stretches(self, entries: Sequence[Entry]) -> Iterator[_Stretch]:
        """A branch's curve begins with its ancestors', each up to the step where it was left."""
        for own in (e.run for e in entries if e.run and e.row and not e.report.stale):
            run, parts = own, [(own, math.inf)]
            while self._state and (step := _continues_from(run)):
                run = self._state.runs[run.awaits[0]]
                parts.append((run, min(step, parts[-1][1])))
            after = -1.0
            for each, until in reversed(parts):
                yield _Stretch(own.idx, each, after, until)
                after = until

    def curve(self, run: Run) -> Curve:
        """Hugging Face's saved state overrides its log, which prints no step beside a loss."""
        logs = [attempt_log(self._logs, run.key, attempt.number) for attempt in run.attempts]
        curve = read_curve(logs, self._table.patterns, self._spool)
        if not run.attempts:
            return curve
        if self._table.files:
            curve.fill_from(self._of_metric_files(run))
        inherited = run.branch.pinned if run.branch and run.branch.into else None
        progress, folder = latest_progress(run.attempts), self._paths.located(run.folder)
        saved = Curve(self._spool)
        for step, figures in saved_history(progress, folder, run.attempts[0].started, inherited):
            saved.add_figures(_attempt_at(run, step), step, figures)
        return curve.corrected(saved)

    def _of_metric_files(self, run: Run) -> Curve:
        curve, settings = Curve(self._spool), settings_of(self._table)
        for place, attempt in enumerate(run.attempts):
            earlier = run.attempts[:place]
            sources = sources_of(run, attempt, earlier, self._paths, self._logs, settings)
            if files := sources.metric_files(keeps_losses=True, spool=self._spool):
                files.close(
                    attempt.updated if attempt.ended else time.time(), sources.saved_spans()
                )
                curve = curve.continued_by(files.curve())
        return curve


def _continues_from(run: Run) -> int | None:
    """The parent's step that a branch goes on from. None for a fine-tune, which counts from 0."""
    step = run.branch.pinned if run.branch else None
    starts = (a.progress.first_step for a in run.attempts if a.progress.first_step is not None)
    return step if step and next(starts, -2) >= step - 1 else None


def _attempt_at(run: Run, step: int) -> int:
    """The last attempt that began at or before the step."""
    starts = enumerate((attempt.progress.first_step for attempt in run.attempts), 1)
    return max((n for n, start in starts if start is not None and start <= step), default=1)
