"""`history`: what happened, in order. It reads only the sweep's files, and asks no backend."""

from __future__ import annotations

import heapq
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from datetime import time as TimeOfDay
from functools import cache
from operator import attrgetter, itemgetter
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from orchestrator.commands.masking import Masker, secrets_of_rows
from orchestrator.commands.ownership import check_sheet, submitted_state
from orchestrator.model.errors import InputError
from orchestrator.model.event import Event
from orchestrator.model.state import Run
from orchestrator.model.units import parse_duration
from orchestrator.passes.observe import read_outcomes
from orchestrator.policy.settle import absorb
from orchestrator.policy.spend import hours_lost
from orchestrator.results.events import end_of, start_of
from orchestrator.results.selection import Rows, pick_rows
from orchestrator.store.journal import read_events
from orchestrator.store.paths import Paths
from orchestrator.store.privacy import keep_private

Since = str | float | datetime | timedelta | None
"""`12h`, `2026-03-01 18:00` or `18:00`; or seconds since 1970, as an event's `time`."""


class HistorySummary(Struct, frozen=True):
    """Totals of the listed events. `done`, `failed` and `preempted` do not count stages."""

    done: int
    failed: int
    preempted: int
    gpu_hours_lost: float
    counts: dict[str, int]  # How many there are of each kind of event.


class History(Struct, frozen=True):
    sweep: str
    since: float | None
    summary: HistorySummary
    events: list[Event]  # The oldest first.
    warnings: list[str]

    def __repr__(self) -> str:
        return f"<History of {self.sweep}: {len(self.events):,} events>"

    def as_json(self) -> dict[str, object]:
        events = [asdict(event) for event in self.events]
        return asdict(self) | {"summary": asdict(self.summary), "events": events}


def history(paths: Paths, sheet: Path, rows: Rows, since: Since, last: int | None) -> History:
    start = _moment(since)
    if last is not None and last < 1:
        raise InputError(f"last must be 1 or more, and not {last}.")
    state = submitted_state(paths)
    check_sheet(paths, state, sheet)
    keep_private(paths, state)
    outcomes = read_outcomes(paths, state, None)
    runs = [absorb(run, outcomes.get(key, ())) for key, run in state.runs.items()]
    events, warnings = [], []
    try:
        events = read_events(paths, last if rows is None else None)
    except OSError as error:
        warnings.append(f"Only attempts are shown: {paths.history}: {error.strerror}.")
    if rows is not None:
        known = {*state.unstarted, *(run.idx for run in runs), *(each.idx for each in events)}
        picked = pick_rows(rows, {idx for idx in known if idx is not None})
        runs = [run for run in runs if run.idx in picked]
        events = [each for each in events if each.idx is None or each.idx in picked]
    events = [each for each in events if each.time >= (start or 0)]
    events += _of_attempts(runs, start or 0, last)
    events.sort(key=attrgetter("time"))
    events = events[-last:] if last else events
    return History(paths.name, start, _summary(events, runs), _masked(events), warnings)


def latest_events(paths: Paths, runs: Collection[Run], last: int) -> list[Event]:
    """At least the `last` newest events, for a caller that has already read the runs."""
    events = _of_attempts(runs, 0, last)
    with suppress(OSError):
        events += read_events(paths, last + len(runs))
    return _masked(sorted(events, key=attrgetter("time")))


def _masked(events: Sequence[Event]) -> list[Event]:
    """The journal was masked when it was written, but this shell may know other secrets."""
    mask = cache(Masker(secrets_of_rows()))
    return [replace(each, detail=mask(each.detail)) for each in events]


def _of_attempts(runs: Collection[Run], start: float, last: int | None) -> list[Event]:
    """The starts and ends of attempts. Describing one is slow, so only the newest `last` are."""
    attempts = [(a.updated, run, a) for run in runs for a in run.attempts if a.updated >= start]
    ended = [each for each in attempts if each[2].ended]
    begun = [(a.started, run, a) for _, run, a in attempts if a.started >= start]
    if last:
        ended, begun = (heapq.nlargest(last, each, key=itemgetter(0)) for each in (ended, begun))
    return [start_of(run, a) for _, run, a in begun] + [end_of(run, a) for _, run, a in ended]


def _summary(events: Sequence[Event], runs: Collection[Run]) -> HistorySummary:
    of_rows = Counter(each.event for each in events if not each.stage)
    first = events[0].time if events else time.time()
    lost = sum(hours_lost(run, first) for run in runs if len(run.attempts) > 1)
    counts = dict(Counter(each.event for each in events))
    return HistorySummary(of_rows["done"], of_rows["failed"], of_rows["preempted"], lost, counts)


def _moment(since: Since) -> float | None:
    if isinstance(since, datetime):
        return since.timestamp()
    if isinstance(since, timedelta):
        return time.time() - since.total_seconds()
    if not isinstance(since, str):
        return since
    text = since.strip().lower()
    # Slurm's forms are left out, since nobody means 18 minutes by `18:00`, or minutes by `12`.
    if text[-1:].isalpha() and (seconds := parse_duration(text)) is not None:
        return time.time() - seconds
    if text in ("today", "yesterday"):
        day = date.today() - timedelta(days=1 if text == "yesterday" else 0)
        return datetime.combine(day, TimeOfDay()).timestamp()
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.upper()).timestamp()
    with suppress(ValueError):
        moment = datetime.combine(date.today(), datetime.strptime(text, "%H:%M").time())
        return (moment if moment <= datetime.now() else moment - timedelta(days=1)).timestamp()
    raise InputError(
        f"--since: {since!r} is not a time. Write 12h, 2d, 18:00, yesterday or '2026-03-01 18:00'."
    )
