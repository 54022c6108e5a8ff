"""`best`: each group's best settings, and the best settings for a run not yet made."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, variance
from typing import Any

import numpy as np
from scipy.special import stdtrit

from orchestrator.model.errors import InputError, nearest
from orchestrator.scaling.columns import (
    FLOPS_NAMES,
    PARAMS_NAMES,
    CannotFit,
    Columns,
    find_columns,
    find_loss,
    find_tokens,
    usual_column,
)
from orchestrator.scaling.fitting import Estimate
from orchestrator.scaling.runs import Exclusion, by_setting, trunk_rows, typed_rows, why_no_result
from orchestrator.scaling.table import Row, Source, Table, load
from orchestrator.sheet import Value, column_name

Settings = dict[str, Value]

_NEAR_BEST = 0.0025  # Trials within this share of the best score together locate the optimum.
_LEAST_SPREAD = 0.1  # In the logarithm. Even a fine grid locates an optimum no better.
_STILL_TO_COME = re.compile(r"\b(?:new|waiting|queued|pending|running|progress|preempt|unknown)")


@dataclass(frozen=True)
class Trial:
    """One choice of settings, with the score of each seed that finished."""

    settings: Settings
    scores: dict[Row, float]
    diverged: bool  # Under some other seed.

    @property
    def score(self) -> float:
        return fmean(self.scores.values())

    @property
    def row(self) -> Row:
        return next(iter(self.scores))


@dataclass
class Group:
    """The rows that compete."""

    by: dict[str, Value | None]
    trials: list[Trial] = field(default_factory=list)  # The best first.
    beaten: list[Row] = field(default_factory=list)  # Diverged or pruned.
    waiting: list[Row] = field(default_factory=list)  # Not yet run, running or stale.
    failed: list[Row] = field(default_factory=list)  # Ended with no result, which proves nothing.

    @property
    def best(self) -> Settings | None:
        return self.trials[0].settings if self.trials else None

    @property
    def loss(self) -> float | None:
        return self.trials[0].score if self.trials else None

    @property
    def idx(self) -> int | None:
        return self.trials[0].row.idx if self.trials else None

    @property
    def tried(self) -> list[Row]:
        return [*(row for trial in self.trials for row in trial.scores), *self.beaten]

    def values(self, name: str) -> list[float]:
        """The numbers that were tried for a setting, in rising order."""
        return sorted({number for row in self.tried if (number := row.number(name)) is not None})

    @property
    def at_edge(self) -> list[str]:
        return [
            name
            for name, value in (self.best or {}).items()
            if not isinstance(value, str)
            and not self.values(name)[0] < value < self.values(name)[-1]
        ]

    @property
    def within_noise(self) -> bool | None:
        """Whether a t-test at 95% cannot tell the best two apart. None if there are no seeds."""
        two = self.trials[:2]
        repeated = [trial.scores.values() for trial in self.trials if len(trial.scores) > 1][:2]
        if len(two) < 2 or not repeated:
            return None
        freedom = sum(len(scores) - 1 for scores in repeated)
        pooled = sum(variance(scores) * (len(scores) - 1) for scores in repeated) / freedom
        error = math.sqrt(pooled * sum(1 / len(trial.scores) for trial in two))
        return bool(abs(two[0].score - two[1].score) <= stdtrit(freedom, 0.975) * error)

    def centre(self, name: str) -> float:
        """The mean logarithm of a setting over the trials that are nearly the best."""
        first = self.trials[0]
        near = [
            trial.row.number(name) or 0
            for trial in self.trials
            if abs(trial.score - first.score) <= _NEAR_BEST * abs(first.score)
            and trial.diverged == first.diverged
        ]
        if near[0] <= 0:
            raise CannotFit(
                f"--at fits a power law, but a best `{name}` is {first.settings[name]}, which is no"
                " number above 0. Leave it out of --over, and choose its value with --where."
            )
        return fmean(math.log(value) for value in near if value > 0)

    def to_dict(self) -> dict[str, Any]:
        second = self.trials[1] if len(self.trials) > 1 else None
        return {
            "by": self.by,
            "best": self.best,
            "loss": self.loss,
            "idx": self.idx,
            "at_edge": self.at_edge,
            "seeds": len(self.trials[0].scores) if self.trials else 0,
            "second": second and {"best": second.settings, "loss": second.score},
            "within_noise": self.within_noise,
            "waiting": [row.idx for row in self.waiting],
            "failed": [row.idx for row in self.failed],
        }


@dataclass(frozen=True)
class Best:
    table: Table
    by: list[str]
    over: list[str]
    loss: str
    groups: list[Group]
    trunks: list[Row]  # Left out, since their branches compete.
    params: str | None = None
    tokens: str | None = None
    maximize: bool = False

    def at(self, params: float, tokens: float) -> dict[str, Estimate]:
        """Each setting for such a run, from a power law in size and tokens through the groups."""
        if not (0 < params < math.inf and 0 < tokens < math.inf):
            raise InputError("--at needs parameters and tokens above 0, such as 7e9,140e9.")
        columns = find_columns(self.table, params=self.params, tokens=self.tokens, loss=self.loss)
        groups: dict[tuple[float, float], Group] = {}
        for group in (each for each in self.groups if each.trials):
            row = group.trials[0].row
            size, length = columns.params_of(row), columns.tokens_of(row)
            if size and length and groups.setdefault((size, length), group) is not group:
                raise CannotFit(
                    "--at needs one group for each size and token count. Choose one kind of run"
                    " with --where."
                )
        if len(groups) < 2:
            raise CannotFit(
                "--at needs results for two sizes or token counts. Tune another, and name the"
                " columns that tell them apart in --by."
            )
        places = np.log(np.array(list(groups)) / [params, tokens])
        return {name: _extrapolate(places, list(groups.values()), name) for name in self.over}

    def to_dict(self, at: Iterable[tuple[float, float]] = ()) -> dict[str, Any]:
        return {
            "loss_column": self.loss,
            "groups": [group.to_dict() for group in self.groups],
            "at": [
                {"params": n, "tokens": d, "best": {k: asdict(v) for k, v in self.at(n, d).items()}}
                for n, d in at
            ],
        }


def best(
    source: Source,
    *,
    over: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    loss: str | None = None,
    maximize: bool = False,
    where: str | None = None,
    params: str | None = None,
    tokens: str | None = None,
) -> Best:
    """The best values of `over` among the rows that share those of `by`, with seeds averaged."""
    table = load(source)
    if maximize and not loss:
        raise InputError("--maximize needs --loss, to name the score that is better when higher.")
    named = table.options  # The columns that `[fit]` names.
    params, tokens = params or named.params, tokens or named.tokens
    if not loss and named.loss:
        loss, maximize = named.loss.removeprefix("1-"), named.loss.startswith("1-")
    over, score = column_names(table, over, "--over"), score_columns(table, loss)
    by = column_names(table, by, "--by") if by is not None else _sizes(table, over, params, tokens)
    if not over or set(over) & set(by):
        raise InputError("--over needs the columns that you tune, and none that is in --by.")
    rows = [row for row in table.where(where).rows if all(name in row.values for name in over)]
    if not rows:
        which = "no row that --where matches" if where else "no row"
        raise InputError(f"{table.name}: {which} has a value for {' and '.join(over)}.")
    trunks = trunk_rows(table)
    rivals = [row for row in rows if row not in trunks] or rows
    groups = _groups(table, rivals, by, over, score)
    for group in groups:
        group.trials.sort(key=lambda t: (t.diverged, -t.score if maximize else t.score))
    left_out = [row for row in rows if row in trunks and rivals is not rows]
    return Best(table, by, over, score.loss, groups, left_out, params, tokens, maximize)


def unspelt(cells: dict[str, Any]) -> dict[str, Any]:
    """With `1.3B` as a plain number, which JSON would otherwise get as text."""
    return {name: v + 0 if isinstance(v, int | float) else v for name, v in cells.items()}


def column_names(table: Table, given: str | Sequence[str], option: str) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    names = [column_name(part) for text in texts for part in text.split(",") if part.strip()]
    for name in names:
        if name not in table.columns:
            cure = nearest(name, table.columns, "column")
            raise InputError(f"{option}: {table.name} has no column {name!r}. {cure}")
    return list(dict.fromkeys(names))


def _sizes(table: Table, over: list[str], params: str | None, tokens: str | None) -> list[str]:
    """The columns that group the rows by default, which are those that `fit` would read."""
    found = (
        table.numeric(params) if params else usual_column(table, PARAMS_NAMES),
        table.numeric(tokens) if tokens else find_tokens(table) or usual_column(table, FLOPS_NAMES),
    )
    return [name for name in found if name and name not in over]


def score_columns(table: Table, loss: str | None) -> Columns:
    """Only the loss is named. It may still be empty, as when every row is running."""
    if loss:
        [name] = column_names(table, [loss.replace(",", " ")], "--loss")
    elif table.best_filled(column for column in table.columns if "loss" in column.split("_")):
        name = find_loss(table)
    elif not (name := next((c for c in table.columns if c.endswith("val_loss")), "")):
        name = find_loss(table)  # It raises the error that asks for --loss.
    twin = name.removeprefix("sweep_") if name.startswith("sweep_") else f"sweep_{name}"
    only_ours = loss and name.startswith("sweep_")
    return Columns("", None, None, name, 1, 1, None if only_ours else twin)


def _groups(
    table: Table, rows: list[Row], by: list[str], over: list[str], score: Columns
) -> list[Group]:
    groups: dict[tuple[Value | None, ...], Group] = {}
    cells: dict[tuple[tuple[Value | None, ...], ...], list[Row]] = defaultdict(list)
    typed, scores, diverged = typed_rows(table, score), {}, set()
    for row in rows:
        key = tuple(map(row.values.get, by))
        group = groups.setdefault(key, Group(unspelt(dict(zip(by, key, strict=True)))))
        cells[key, tuple(map(row.values.get, over))].append(row)
        reason, detail = why_no_result(row, score, row in typed) or (None, "")
        value = score.loss_of(row)
        if reason is None and value is not None:
            scores[row] = value
        elif reason is Exclusion.DIVERGED or _says(row, score, "diverged"):
            diverged.add(row)
            group.beaten.append(row)
        elif _says(row, score, "pruned"):
            group.beaten.append(row)
        elif (
            reason is Exclusion.STALE
            or _STILL_TO_COME.search(detail.partition("(")[0])
            or (reason is None and _is_unrun(row, score))
        ):
            group.waiting.append(row)
        else:
            group.failed.append(row)
    for (key, _), alike in cells.items():
        for seeds in by_setting(alike, table.columns):
            if done := {row: scores[row] for row in seeds if row in scores}:
                settings = unspelt({name: seeds[0].values[name] for name in over})
                groups[key].trials.append(Trial(settings, done, not diverged.isdisjoint(seeds)))
    return _with_unplaced_rows(list(groups.values()))


def _says(row: Row, score: Columns, word: str) -> bool:
    cells = row.result("reason"), row.result("status"), row.values.get(score.loss_column(row))
    return word in (str(cell).lower() for cell in cells)


def _is_unrun(row: Row, score: Columns) -> bool:
    return score.loss_column(row) not in row.values and not _says(row, score, "done")


def _with_unplaced_rows(groups: list[Group]) -> list[Group]:
    """A trainer may report `params` only at its end, so a running row may join several groups."""
    kept = []
    for group in groups:
        known = {name: value for name, value in group.by.items() if value is not None}
        homes = [] if group.trials or known == group.by else groups
        homes = [home for home in homes if home.trials and known.items() <= home.by.items()]
        for home in homes:
            home.waiting += group.waiting
        kept += [] if homes else [group]
    return kept


def _extrapolate(places: Any, groups: list[Group], name: str) -> Estimate:
    """`places` has each group's ln size and ln tokens, less those of the run to predict for."""
    centres = np.array([group.centre(name) for group in groups])
    target, places = -places.mean(axis=0), places - places.mean(axis=0)
    # Where size and tokens rose together, `rcond` keeps their rounding from being fitted.
    slopes, _, rank, _ = np.linalg.lstsq(places, centres - centres.mean(), rcond=0.05)
    misses = centres - centres.mean() - places @ slopes
    # The grids' spacing stands in for the scatter, with the weight of two groups.
    gaps = [np.diff(np.log([v for v in group.values(name) if v > 0])) for group in groups]
    spacing = np.median(steps) if len(steps := np.concatenate(gaps)) else math.log(4)
    freedom = len(groups) - 1 - rank + 2
    scatter = (misses @ misses + 2 * max(spacing / math.sqrt(12), _LEAST_SPREAD) ** 2) / freedom
    # An exponent that the groups leave open is taken to lie within about 1 of 0.
    covariance = np.linalg.inv(places.T @ places / scatter + np.eye(2) / 0.5**2)
    spread = math.sqrt(scatter * (1 + 1 / len(groups)) + target @ covariance @ target)
    middle, half = centres.mean() + target @ slopes, stdtrit(freedom, 0.975) * spread
    return Estimate(math.exp(middle), math.exp(middle - half), math.exp(middle + half))
