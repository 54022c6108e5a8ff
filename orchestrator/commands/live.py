"""`report --live`: answering a live page's requests, where the sweep's files are. It only reads."""

import gzip
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.commands.history import latest_events
from orchestrator.commands.masking import masked_log
from orchestrator.commands.show import excerpt_of
from orchestrator.commands.status import Overview, overview
from orchestrator.model.errors import SweepError, explain
from orchestrator.model.live import LiveReply, LiveRequest
from orchestrator.model.secrets import redacted
from orchestrator.model.state import Status
from orchestrator.policy.looks import LookBudget
from orchestrator.scaling.report.live import HISTORY_LINES, LiveReport, OpenedRun, opened_row
from orchestrator.scaling.report.page import page_of
from orchestrator.store.environment import own_secrets
from orchestrator.store.paths import Paths, sources_of
from orchestrator.trainer_logs.tail import last_lines

_LOG_LINES = 60
_LINES_BEFORE = 60  # They are read but not shown, since a private key may begin in them.
_LOG_BYTES = 1 << 19  # A progress bar may fill megabytes with one line.
_ROW_EVERY = 2.0  # Seconds for which an opened row is not read again.


class LiveFeed:
    """Answers a live page, and reads the sweep only while one asks. Calls must not overlap.

    `given` are the options of `fit`. Raises SweepError if no report can be made with them.
    """

    def __init__(self, paths: Paths, sheet: Path, given: dict[str, Any]) -> None:
        self._paths, self._sheet, self._report = paths, sheet, LiveReport(paths, given)
        self._watched = [paths.state, paths.attempts, *sources_of(sheet)]
        self._failure: str | None = None
        self._row = (-1, 0.0, LiveReply())  # The row that was last opened: its index and its time.
        self._look()
        now = time.monotonic()
        self._budget = LookBudget(now, self._found.shared, now)

    def __call__(self, request: LiveRequest) -> LiveReply:
        if request.kind == "row":
            idx, made, _ = self._row
            if idx != request.idx or time.monotonic() - made > _ROW_EVERY:
                html = opened_row(request.idx, list(self._opened(request.idx)))
                self._row = request.idx, time.monotonic(), _reply(html.encode(errors="replace"))
            return self._row[2]
        self._look_if_due()
        if request.kind == "page":
            name, version = self._paths.name, self._version
            page = page_of(name, self._content, has_charts=True, live_version=version)
            return _reply(page.encode(errors="replace"))
        if self._failure:
            return LiveReply(failure=self._failure)
        return LiveReply() if request.seen == self._version else self._update

    def _look_if_due(self) -> None:
        began, budget = time.monotonic(), self._budget
        is_settled = self._found.settled and not (self._report.is_behind or self._failure)
        if not budget.is_due(began, has_news=self._mtimes() != self._seen, is_settled=is_settled):
            return
        cpu, self._failure = time.thread_time(), "sweep report --live has printed an error."
        try:
            self._look()
            self._failure, budget.shared = None, self._found.shared
        except (SweepError, OSError) as error:  # A file may be half-saved, or its disk away.
            self._failure = redacted(explain(error), own_secrets().values())
        finally:
            budget.spend(began, time.monotonic(), time.thread_time() - cpu)

    def _mtimes(self) -> list[int | None]:
        """A pass or an edit changes one of these files, and an attempt's start changes a folder."""
        return list(map(_changed_at, self._watched))

    def _look(self) -> None:
        self._seen = self._mtimes()
        found = overview(self._paths, self._sheet)
        runs = [run for entry in found.entries for each in entry.with_stages for run in each.runs]
        events = latest_events(self._paths, runs, HISTORY_LINES)
        self._content = content = self._report.content(found, events)
        self._found, self._version = found, os.urandom(8).hex()
        update = {"version": self._version, "html": content.html.encode(errors="replace").decode()}
        parts = {"data": msgspec.Raw(content.data), "charts": msgspec.Raw(content.drawings)}
        self._update = _reply(msgspec.json.encode(update | parts))
        self._watch_logs(found)

    def _watch_logs(self, found: Overview) -> None:
        log = next(filter(None, (row.log for row in found.rows)), None)
        if log and (folder := Path(log).parent) not in self._watched:
            self._watched.append(folder)
            self._seen.append(_changed_at(folder))

    def _opened(self, idx: int) -> Iterator[OpenedRun]:
        entries = (e for row in self._found.entries if row.idx == idx for e in row.with_stages)
        for entry in entries:
            row, run = entry.report, entry.run
            error, log, why_no_log = [], [], "It has not started, so it has no log."
            try:
                if row.log:
                    why_no_log = "Its log is empty."
                    log = last_lines(Path(row.log), _LINES_BEFORE + _LOG_LINES, _LOG_BYTES)[0]
                    error = excerpt_of(entry)
            except OSError as failure:
                why_no_log = f"Its log cannot be read: {failure.strerror}."
            is_done = row.status is Status.DONE
            if row.error and not (is_done or any(row.error in line for line in error)):
                error.append(row.error)
            error_text, log_text = (
                "\n".join(masked_log(self._paths, entry, lines)[-_LOG_LINES:])
                for lines in (error, log)
            )
            yield OpenedRun(entry, run.attempts if run else (), error_text, log_text, why_no_log)


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def _reply(body: bytes) -> LiveReply:
    return LiveReply(gzip.compress(body, 1))
