"""The content of a live page, made again from each new status of its sweep."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from itertools import groupby, islice
from typing import Any

import pandas as pd

from orchestrator.model.attempt import Attempt
from orchestrator.model.event import Event
from orchestrator.model.state import Status
from orchestrator.model.units import brief_ranges, brief_time
from orchestrator.results.frames import attempts_frame
from orchestrator.results.table import Table
from orchestrator.results.view import Entry
from orchestrator.scaling.report import (
    Laws,
    Report,
    charts_of_runs,
    laws_of,
    report_of_results,
    without_secrets,
)
from orchestrator.scaling.report.groups import is_awaited
from orchestrator.scaling.report.live_curves import LiveCurves
from orchestrator.scaling.report.page import Content, content_of, templates
from orchestrator.scaling.report.run_charts import CURVES
from orchestrator.scaling.sources import options_for
from orchestrator.store.paths import Paths

HISTORY_LINES = 50

_MOST_LISTED = 50  # The page lists so many of the rows that are not done.
_LISTED = (Status.RUNNING, Status.FAILED, Status.QUEUED, Status.WAITING)
_REST_AFTER_A_FIT = 20  # The wait before the next fit, as a multiple of the last one's CPU time.


@dataclass(frozen=True)
class OpenedRun:
    """The training of an opened row, or one of its stages. Its texts are masked."""

    entry: Entry
    attempts: Sequence[Attempt]
    error: str
    log: str
    why_no_log: str


class LiveReport:
    """`given` are the options of `fit`."""

    def __init__(self, paths: Paths, given: dict[str, Any]) -> None:
        self._name, self._given, self._curves = paths.name, given, LiveCurves(paths)
        self._report: Report | None = None
        self._laws = Laws()
        self._fitted: object = None  # What the laws were fitted to.
        self._may_fit_at = 0.0
        self._is_law_behind = False

    @property
    def is_behind(self) -> bool:
        """Whether the last content left a fit or some curves for a later one."""
        return self._is_law_behind or self._curves.is_behind

    def content(self, overview: Any, events: Sequence[Event]) -> Content:
        """`overview` is the sweep's status, and `events` the end of its history."""
        if overview.plan is None and self._report:
            made = replace(self._report, notices=overview.notices(), made=pd.Timestamp.now("UTC"))
        else:
            made = self._report = self._report_of(overview)
        runs = (each for entry in overview.entries for each in _not_done(entry))
        listed = sorted(runs, key=lambda entry: _LISTED.index(entry.report.status))
        history = list(islice(_grouped(events), HISTORY_LINES))
        more, is_sheet_old = len(listed[_MOST_LISTED:]), overview.plan is None
        now = _macros().now(listed[:_MOST_LISTED], more, overview.finish, history, is_sheet_old)
        return content_of(made, now)

    def _report_of(self, overview: Any) -> Report:
        table = without_secrets(replace(overview.table(), name=self._name))
        options = options_for(table, **self._given)
        made = report_of_results(table, options, self._laws_of(table), overview)
        curves = self._curves.update(overview.entries, overview.plan)
        attempts = attempts_frame([run for entry in overview.entries for run in entry.runs])
        charts = charts_of_runs(made, curves, attempts)
        caption = "Each row across its attempts, in brief."
        charts = [replace(c, caption=caption) if c.family == CURVES else c for c in charts]
        made.charts[:0] = charts
        return made

    def _laws_of(self, table: Table) -> Laws:
        """A fit takes seconds, so it is made again only for new results, and after a rest."""
        ended = [(row.values, row.completion) for row in table.rows if not is_awaited(row)]
        inputs = table.options, ended
        # Why there is no law also depends on the rows that have not ended.
        is_wanted = inputs != self._fitted or not (self._laws.fit or self._laws.comparison)
        if is_wanted and time.monotonic() >= self._may_fit_at:
            began = time.thread_time()
            self._laws, self._fitted = laws_of(table, self._given), inputs
            self._may_fit_at = time.monotonic() + _REST_AFTER_A_FIT * (time.thread_time() - began)
        self._is_law_behind = inputs != self._fitted
        return self._laws


def opened_row(idx: int, runs: Sequence[OpenedRun]) -> str:
    return str(_macros().opened(idx, runs))


def _not_done(entry: Entry) -> Iterator[Entry]:
    """A stage is listed once its row has trained, or if it is at work."""
    for each in entry.with_stages:
        is_news = each is entry or entry.report.status is Status.DONE or each.report.attempts
        if is_news and each.report.status in _LISTED:
            yield each


def _grouped(events: Sequence[Event]) -> Iterator[tuple[Event, list[int]]]:
    """The newest first. Rows to which the same thing happened at the same moment share a line."""
    for _, alike in groupby(reversed(events), lambda e: (e.time, e.stage, e.event, e.by, e.detail)):
        group = list(alike)
        yield group[0], sorted(each.idx for each in group if each.idx is not None)


@cache
def _macros() -> Any:
    def iso(moment: float) -> str:
        return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")

    names = {"iso": iso, "brief_ranges": brief_ranges, "brief_time": brief_time}
    return templates().get_template("live.html.j2").make_module(names)
