"""Giving running rows their forecasts, from a bounded number of files."""

import math
from itertools import chain, islice

from msgspec.structs import replace

from orchestrator.model.state import Status
from orchestrator.policy.forecast import EARLIEST, FEWEST, Forecaster
from orchestrator.results.view import Entry
from orchestrator.store.curves import load_curve
from orchestrator.store.paths import Paths

MOST_READ = 64  # Curves of finished rows. On Lustre, each file costs several round trips.


def with_forecasts(paths: Paths, entries: list[Entry]) -> list[Entry]:
    running = {e.idx: e.run.key for e in entries if e.run and _is_far_enough(e)}
    lengths = {e.report.total_steps or 1 for e in entries if e.idx in running}
    keys = _nearest_finished(entries, lengths)
    if len(keys) < FEWEST:
        return entries
    finished = [curve for key in keys if (curve := load_curve(paths, key))]
    if len(finished) < FEWEST:
        return entries
    forecaster = Forecaster(finished)
    return [
        replace(entry, report=replace(entry.report, forecast=forecaster.forecast(curve)))
        if entry.idx in running and (curve := load_curve(paths, running[entry.idx]))
        else entry
        for entry in entries
    ]


def _is_far_enough(entry: Entry) -> bool:
    row = entry.report
    if row.status is not Status.RUNNING or row.diverging or not _is_plain(entry):
        return False
    return (row.step or 0) >= EARLIEST * (row.total_steps or 1)


def _is_plain(entry: Entry) -> bool:
    """Whether it trains from step 0 to a known end, and is what the sheet asks for."""
    row = entry.report
    has_loss = row.train_loss is not None or row.val_loss is not None
    return has_loss and bool(row.total_steps) and not (row.parent or row.stale or row.ended_early)


def _nearest_finished(entries: list[Entry], lengths: set[int]) -> list[str]:
    """The lengths take turns to choose the finished run that is most like them, newest first."""
    if not lengths:
        return []
    done = [
        (math.log(e.report.total_steps or 1), e.run.attempts[-1].updated, e.run.key)
        for e in entries
        if e.run and e.run.status is Status.DONE and _is_plain(e)
    ]
    done.sort(key=lambda each: -each[1])
    spread = sorted(lengths)[:: math.ceil(len(lengths) / MOST_READ)]
    choices = (_by_nearness(done, math.log(length)) for length in spread)
    return list(islice(dict.fromkeys(chain(*zip(*choices, strict=True))), MOST_READ))


def _by_nearness(done: list[tuple[float, float, str]], length: float) -> list[str]:
    return [key for *_, key in sorted(done, key=lambda each: abs(each[0] - length))[:MOST_READ]]
