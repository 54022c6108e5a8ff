"""`[prune]`: which rows are stopped because another will end with a lower loss.

Only a row with a higher value of `over` can beat another. A high learning rate often trails until
late and then wins, but a low one that has fallen behind does not catch up. The runs of one value,
such as its seeds, are a team, which wins and is stopped only as a whole.
"""

import math
from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason, latest_progress
from orchestrator.model.curve import BriefCurve, Series, loss_at
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import name_rows

EARLIEST, LATEST = 0.2, 0.9  # The stretch of a run in which it may be stopped.
VAL_CHECKS, TRAIN_CHECKS = 2, 8  # The rival must lead at so many of the latest points.
SIGMAS = 4  # And on average by so many standard errors.
_NOISE_POINTS = 40
_FEWEST_BENDS = 4  # With fewer, the shape of a curve cannot be told from noise.
_MARKS = [percent / 100 for percent in range(20, 90, 5)]  # Where in a run the leaders are noted.
_LEADERS = 3  # At each mark.
_GIVEN_UP = (Status.FAILED, Status.CANCELLED)

Team = list[Run]
Curves = Mapping[str, BriefCurve | None]


class Lead(NamedTuple):
    step: int
    loss: float
    rivals_loss: float
    kind: str


class _Rival(NamedTuple):
    team: Team
    curve: BriefCurve  # At each step, the worst loss of its runs.
    latest: dict[str, float]  # By the kind of loss, the worst of its runs' latest.


class _Leaders:
    """The few teams with the lowest losses at each mark.

    To compare each team with every higher one would take time in the square of their number.
    """

    def __init__(self) -> None:
        self._rivals: list[_Rival] = []
        self._at: dict[tuple[str, int, float], list[tuple[float, int]]] = {}

    def add(self, rival: _Rival) -> None:
        for mark, loss in _losses_at_marks(rival.curve):
            leaders = self._at.setdefault(mark, [])
            insort(leaders, (loss, len(self._rivals)))
            del leaders[_LEADERS:]
        self._rivals.append(rival)

    def so_far(self, curve: BriefCurve) -> list[_Rival]:
        """Those at the marks that this curve has passed, in the order in which they were added."""
        marks = (mark for mark, _ in _losses_at_marks(curve))
        places = {place for mark in marks for _, place in self._at.get(mark, ())}
        return [self._rivals[place] for place in sorted(places)]


def curves_needed(state: State) -> set[str]:
    return {run.key for teams in _contests(state) for team in teams for run in team}


def prune(state: State, curves: Curves) -> State:
    """The state with the runs that are beaten cancelled."""
    beaten, trunks = [], _trunks(state)
    for teams in _contests(state):
        leaders = _Leaders()
        for team in teams:
            own = [curve for run in team if (curve := curves[run.key])]
            if len(own) < len(team):
                continue
            if _may_be_stopped(team, trunks):
                beaten += _beaten(team, own, leaders.so_far(own[0]))
            if _may_win(team) and (rival := _as_rival(team, own)):
                leaders.add(rival)
    return state.with_runs(beaten) if beaten else state


def _contests(state: State) -> Iterator[list[Team]]:
    """Each group's teams by falling value, from the first that may win to the last that may lose.

    Only runs of one length compete. A run that has not begun may be of any, so its team waits.
    """
    groups: dict[tuple[str, int], dict[float, Team]] = {}
    waiting = set()
    for run in state.runs.values():
        if contest := run.contest:
            if total := _length(run):
                by_value = groups.setdefault((contest.group, total), {})
                by_value.setdefault(contest.value, []).append(run)
            else:
                waiting.add((contest.group, contest.value))
    trunks = _trunks(state)
    for (group, _), by_value in groups.items():
        values = (value for value in by_value if (group, value) not in waiting)
        teams = [by_value[value] for value in sorted(values, reverse=True)]
        first = next((n for n, team in enumerate(teams) if _may_win(team)), len(teams))
        losers = [n for n, team in enumerate(teams) if n > first and _may_be_stopped(team, trunks)]
        if losers:
            yield teams[first : losers[-1] + 1]


def _length(run: Run) -> int | None:
    """Its target, from its log or else from `[logs] last_step`."""
    stated = run.attempts[-1].last_step if run.attempts else None
    return latest_progress(run.attempts).total_steps or stated


def _trunks(state: State) -> set[str]:
    return {key for run in state.runs.values() if run.branch for key in run.awaits}


def _beaten(team: Team, curves: Sequence[BriefCurve], rivals: Sequence[_Rival]) -> list[Run]:
    """All of the team's live runs, cancelled, if one rival leads every run of it. Else none."""
    for rival in rivals:
        leads = []
        for curve in curves:
            found = lead(curve, rival.curve)
            # A rival that is further on may have blown up since.
            if not found or rival.latest[found.kind] >= found.loss:
                break
            leads.append(found)
        else:
            who = name_rows([run.idx for run in rival.team], 3)
            live = (each for each in zip(team, leads, strict=True) if each[0].status not in ENDED)
            return [_pruned(run, rival.team, who, found) for run, found in live]
    return []


def _as_rival(team: Team, curves: Sequence[BriefCurve]) -> _Rival | None:
    if len({(curve.start, curve.total_steps) for curve in curves}) > 1:
        return None
    kinds = {"validation": [c.val for c in curves], "training": [c.train for c in curves]}
    latest = {kind: max(s[-1][1] for s in each) for kind, each in kinds.items() if all(each)}
    val, train = map(_worst, kinds.values())
    return _Rival(team, replace(curves[0], val=val, train=train), latest)


def _worst(series: Sequence[Series]) -> Series:
    """The highest loss at each step that all of them have reached."""
    worst = series[0]
    for other in series[1:]:
        both = ((step, loss, loss_at(other, step)) for step, loss in worst)
        worst = [(step, max(loss, theirs)) for step, loss, theirs in both if theirs is not None]
    return worst


def _losses_at_marks(curve: BriefCurve) -> Iterator[tuple[tuple[str, int, float], float]]:
    for kind, series in (("validation", curve.val), ("training", curve.train)):
        for mark in _MARKS if series else ():
            step = math.floor(curve.start + mark * (curve.total_steps - curve.start))
            if (loss := loss_at(series, max(step, series[0][0]))) is None:
                break
            yield (kind, curve.start, mark), loss


def lead(own: BriefCurve, rival: BriefCurve) -> Lead | None:
    """The rival's lead at the latest steps that both have reached, if it is beyond doubt."""
    if (own.start, own.total_steps) != (rival.start, rival.total_steps):
        return None
    # An evaluation before training or after it does not make a curve of validation losses.
    validated = all(any(0 < c.fraction(s) < LATEST for s, _ in c.val) for c in (own, rival))
    ours, theirs = (own.val, rival.val) if validated else (own.train, rival.train)
    checks = VAL_CHECKS if validated else TRAIN_CHECKS
    pairs = ((s, x, other) for s, x in reversed(ours) if (other := loss_at(theirs, s)) is not None)
    both = list(islice(pairs, checks))
    if len(both) < checks or own.fraction(both[0][0]) < EARLIEST:
        return None
    if any(loss <= other for _, loss, other in both):
        return None
    both = [*both, *islice(pairs, _NOISE_POINTS - checks)][::-1]
    gaps = [loss - other for _, loss, other in both]
    # Training losses also wander with the data, which shows only between points further apart.
    noise = max(_noise(gaps, lag) for lag in ((1,) if validated else (1, 4)))
    margin = SIGMAS * noise / math.sqrt(checks)
    if fmean(gaps[-checks:]) <= margin:
        return None
    shown = both[-1:] if validated else both[-checks:]
    loss, rivals_loss = fmean(each[1] for each in shown), fmean(each[2] for each in shown)
    return Lead(round(both[-1][0]), loss, rivals_loss, "validation" if validated else "training")


def _noise(gaps: Sequence[float], lag: int) -> float:
    """The standard deviation of one gap, from second differences, which remove a steady trend."""
    if len(gaps) - 2 * lag < _FEWEST_BENDS:
        return 0
    bends = (abs(a - 2 * b + c) for a, b, c in zip(gaps, gaps[lag:], gaps[2 * lag :], strict=False))
    return median(bends) / (0.6745 * math.sqrt(6))


def _may_be_stopped(team: Team, trunks: set[str]) -> bool:
    """One seed that is done, or must go on, keeps the others going too."""
    live = [run for run in team if run.status not in _GIVEN_UP]
    return bool(live) and all(run.key not in trunks and _is_stoppable(run) for run in live)


def _is_stoppable(run: Run) -> bool:
    assert run.contest
    if run.status in (*ENDED, Status.UNKNOWN) or run.beaten_by is not None or run.contest.trunk:
        return False
    progress = latest_progress(run.attempts)
    start = (run.branch and run.branch.pinned) or 0
    step, total = progress.step or 0, _length(run) or math.inf
    if start > min(step, total - 1):  # A branch that counts its steps anew.
        start = 0
    return step > start and step - start < LATEST * (total - start) and not progress.finished


def _may_win(team: Team) -> bool:
    return all(
        run.status not in _GIVEN_UP and run.progressed and not run.attempts[-1].diverging
        for run in team
    )


def _pruned(run: Run, rivals: Team, who: str, lead: Lead) -> Run:
    theirs = f"{lead.rivals_loss:.5g}" if len(rivals) == 1 else f"at most {lead.rivals_loss:.5g}"
    why = (
        f"beaten by {who}, whose {lead.kind} loss at step {lead.step} was {theirs} "
        f"against {lead.loss:.5g}"
    )
    stopped = run.dismiss(Status.CANCELLED, Fault(Reason.PRUNED, why))
    return replace(stopped, beaten_by=rivals[0].idx)
