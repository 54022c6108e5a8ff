"""`[prune]`: which rows are stopped because another will end with a lower loss.

Only a row with a higher value of `over` can beat another. A high learning rate often trails until
late and then wins, but a low one that has fallen behind does not catch up.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason, latest_progress
from orchestrator.model.curve import BriefCurve, loss_at
from orchestrator.model.state import ENDED, Run, State, Status

EARLIEST, LATEST = 0.2, 0.9  # The stretch of a run in which it may be stopped.
VAL_CHECKS, TRAIN_CHECKS = 2, 8  # The rival must lead at so many of the latest points.
SIGMAS = 4  # And on average by so many standard errors.
_NOISE_POINTS = 40
_FEWEST_BENDS = 4  # With fewer, the shape of a curve cannot be told from noise.


class Lead(NamedTuple):
    step: int
    loss: float
    rivals_loss: float
    kind: str


def contests(state: State) -> Iterator[tuple[Run, list[list[Run]]]]:
    """Each run that may be stopped, with its rivals: the runs of each higher value, highest first.

    Runs of one value, such as seeds, win only together, so one lucky seed stops nothing.
    """
    groups: dict[str, list[tuple[float, Run]]] = {}
    for run in state.runs.values():
        if run.contest:
            groups.setdefault(run.contest.group, []).append((run.contest.value, run))
    if not groups:
        return
    trunks = {key for run in state.runs.values() if run.branch for key in run.awaits}
    for group in groups.values():
        group.sort(key=lambda each: -each[0])
        totals = {run.key: latest_progress(run.attempts).total_steps for _, run in group}
        for value, run in group:
            if run.key in trunks or not _may_be_stopped(run):
                continue
            lengths = (None, totals[run.key])  # A run that has not begun may be of the same length.
            higher = (each for each in group if each[0] > value and totals[each[1].key] in lengths)
            teams = ([r for _, r in team] for _, team in groupby(higher, lambda each: each[0]))
            if rivals := [team for team in teams if all(map(_may_win, team))]:
                yield run, rivals


def curves_needed(state: State) -> set[str]:
    return {r.key for run, rivals in contests(state) for team in ([run], *rivals) for r in team}


def prune(state: State, curves: Mapping[str, BriefCurve | None]) -> State:
    """The state with the runs that are beaten cancelled."""
    beaten = []
    for run, rivals in contests(state):
        for team in rivals:
            leads = [lead(curves[run.key], curves[rival.key]) for rival in team]
            if leads[0] and all(leads):
                beaten.append(_pruned(run, team[0], leads[0]))
                break
    return state.with_runs(beaten) if beaten else state


def lead(own: BriefCurve | None, rival: BriefCurve | None) -> Lead | None:
    """The rival's lead at the latest steps that both have reached, if it is beyond doubt."""
    if not (own and rival) or (own.start, own.total_steps) != (rival.start, rival.total_steps):
        return None
    # An evaluation before training or after it does not make a curve of validation losses.
    validated = all(any(0 < c.fraction(s) < LATEST for s, _ in c.val) for c in (own, rival))
    ours, theirs = (own.val, rival.val) if validated else (own.train, rival.train)
    checks = VAL_CHECKS if validated else TRAIN_CHECKS
    both = [(s, loss, other) for s, loss in ours if (other := loss_at(theirs, s)) is not None]
    if len(both) < checks or own.fraction(both[-1][0]) < EARLIEST:
        return None
    gaps = [loss - other for _, loss, other in both]
    # Training losses also wander with the data, which shows only between points further apart.
    noise = max(_noise(gaps[-_NOISE_POINTS:], lag) for lag in ((1,) if validated else (1, 4)))
    margin = SIGMAS * noise / math.sqrt(checks)
    if min(gaps[-checks:]) <= 0 or fmean(gaps[-checks:]) <= margin:
        return None
    shown = both[-1:] if validated else both[-checks:]
    loss, rivals_loss = fmean(each[1] for each in shown), fmean(each[2] for each in shown)
    if theirs[-1][1] >= loss:  # The rival is further on, and has blown up since.
        return None
    return Lead(round(both[-1][0]), loss, rivals_loss, "validation" if validated else "training")


def _noise(gaps: Sequence[float], lag: int) -> float:
    """The standard deviation of one gap, from second differences, which remove a steady trend."""
    if len(gaps) - 2 * lag < _FEWEST_BENDS:
        return 0
    bends = (abs(a - 2 * b + c) for a, b, c in zip(gaps, gaps[lag:], gaps[2 * lag :], strict=False))
    return median(bends) / (0.6745 * math.sqrt(6))


def _may_be_stopped(run: Run) -> bool:
    assert run.contest
    if run.status in (*ENDED, Status.UNKNOWN) or run.beaten_by is not None or run.contest.trunk:
        return False
    progress = latest_progress(run.attempts)
    start = (run.branch and run.branch.pinned) or 0
    step, total = progress.step or 0, progress.total_steps or math.inf
    if start > min(step, total - 1):  # A branch that counts its steps anew.
        start = 0
    return step > start and step - start < LATEST * (total - start) and not progress.finished


def _may_win(run: Run) -> bool:
    if run.status in (Status.FAILED, Status.CANCELLED):
        return False
    return run.progressed and not run.attempts[-1].diverging


def _pruned(run: Run, rival: Run, lead: Lead) -> Run:
    why = (
        f"beaten by row {rival.idx}, whose {lead.kind} loss at step {lead.step} was "
        f"{lead.rivals_loss:.5g} against {lead.loss:.5g}"
    )
    return replace(run.dismiss(Status.CANCELLED, Fault(Reason.PRUNED, why)), beaten_by=rival.idx)
