"""`best`: each group's best settings, and the best settings for a run not yet made."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, variance
from typing import Any

import numpy as np
from scipy.special import stdtrit

from orchestrator.model.errors import InputError
from orchestrator.model.vocabulary import Outcome
from orchestrator.results.likeness import (
    column_names,
    grouped,
    other_settings,
    values_in,
    with_missing_sizes,
)
from orchestrator.results.table import Result, Table, plain
from orchestrator.scaling.answers import Estimate
from orchestrator.scaling.columns import (
    FLOPS_NAMES,
    PARAMS_NAMES,
    CannotFit,
    Columns,
    find_columns,
    find_tokens,
    loss_columns,
    usual_column,
)
from orchestrator.scaling.sources import Source, load, options_for
from orchestrator.sheet import Value

Settings = dict[str, Value]

_NEAR_BEST = 0.0025  # Trials within this share of the best score together locate the optimum.
_LEAST_SPREAD = 0.1  # Even a fine grid locates the logarithm of an optimum no better than this.


@dataclass(frozen=True)
class Trial:
    """One choice of settings, with the score of each seed that finished."""

    settings: Settings
    scores: dict[Result, float]
    # If another seed diverged or was pruned, the mean is only that of the lucky seeds.
    diverged: bool
    pruned: bool = False

    @property
    def score(self) -> float:
        return fmean(self.scores.values())

    @property
    def row(self) -> Result:
        return next(iter(self.scores))


@dataclass
class Group:
    """The rows that compete."""

    by: dict[str, Value | None]
    trials: list[Trial] = field(default_factory=list)  # The best first.
    beaten: list[Result] = field(default_factory=list)  # Diverged or pruned.
    waiting: list[Result] = field(default_factory=list)  # Not yet run, running or stale.
    failed: list[Result] = field(default_factory=list)  # Ended with no result.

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
    def tried(self) -> list[Result]:
        return [*(row for trial in self.trials for row in trial.scores), *self.beaten]

    def values(self, name: str) -> list[float]:
        """The numbers that were tried for a setting, in rising order."""
        return sorted({number for row in self.tried if (number := row.number(name)) is not None})

    @property
    def at_edge(self) -> list[str]:
        return [
            name
            for name, value in (self.best or {}).items()
            if not isinstance(value, str | bool)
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
            and (trial.diverged, trial.pruned) == (first.diverged, first.pruned)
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
    trunks: list[Result]  # Left out, since their branches compete.
    params: str | None = None
    tokens: str | None = None
    maximize: bool = False

    def at(self, params: float, tokens: float) -> dict[str, Estimate]:
        """Each setting for such a run, from a power law in size and tokens through the groups."""
        if not (0 < params < math.inf and 0 < tokens < math.inf):
            raise InputError("--at needs parameters and tokens above 0, such as 7e9,140e9.")
        units = {name: getattr(self.table.options, name) for name in ("params_unit", "tokens_unit")}
        named = {"params": self.params, "tokens": self.tokens, "loss": self.loss}
        if not self.tokens:
            named["flops"] = self.table.options.flops
        columns = find_columns(self.table, **named, **units)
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
    pool: str | Sequence[str] = (),
    params: str | None = None,
    tokens: str | None = None,
    params_unit: str | None = None,
    tokens_unit: str | None = None,
) -> Best:
    """The best values of `over` among rows that differ in nothing else, with seeds averaged.

    `by` names the first columns that tell groups apart. Those in `pool` never do.
    """
    table = load(source)
    if maximize and not loss:
        raise InputError("--maximize needs --loss, to name the score that is better when higher.")
    named = options_for(table, params_unit=params_unit, tokens_unit=tokens_unit)
    table = replace(table, options=named)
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
    rivals = [row for row in rows if not row.is_trunk]
    trunks = [row for row in rows if row.is_trunk]
    if not rivals:  # With no branch to compete, the trunks do.
        rivals, trunks = trunks, []
    pooled = column_names(table, pool or named.pool, "--pool")
    scores = [score.loss, score.other_loss or ""]
    settings = replace(table, columns=[c for c in table.columns if c not in scores])
    rivals = with_missing_sizes(settings, rivals, by, [*over, *pooled], score.has_result)
    unlike = other_settings(settings, rivals, by, [*over, *pooled])
    by = [name for name in (*by, *unlike) if name not in pooled]
    groups = _groups(rivals, by, over, score)
    for group in groups:
        group.trials.sort(key=lambda t: (t.diverged, t.pruned, -t.score if maximize else t.score))
    return Best(table, by, over, score.loss, groups, trunks, params, tokens, maximize)


def plain_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """The cells with `1.3B` as a plain number, which JSON would otherwise get as text."""
    return {name: plain(value) for name, value in cells.items()}


def _sizes(table: Table, over: list[str], params: str | None, tokens: str | None) -> list[str]:
    """The columns that group the rows by default, which are those that `fit` would read."""
    found = (
        table.numeric(params) if params else usual_column(table, PARAMS_NAMES),
        table.numeric(tokens) if tokens else find_tokens(table) or usual_column(table, FLOPS_NAMES),
    )
    return [name for name in found if name and name not in over]


def score_columns(table: Table, loss: str | None) -> Columns:
    """Columns that name only the loss, which may still be empty, as when every row is running."""
    named = loss and column_names(table, [loss.replace(",", " ")], "--loss")[0]
    has_losses = table.best_filled(name for name in table.columns if "loss" in name.split("_"))
    if not (named or has_losses):
        named = next((name for name in table.columns if name.endswith("val_loss")), None)
    name, twin = loss_columns(table, named)
    return Columns("", None, None, name, 1, 1, twin)


def _groups(rows: list[Result], by: list[str], over: list[str], score: Columns) -> list[Group]:
    groups = []
    for rivals in grouped(rows, values_in(by)):
        groups.append(
            group := Group(plain_cells({name: rivals[0].values.get(name) for name in by}))
        )
        for seeds in grouped(rivals, values_in(over)):
            scores, outcomes = {}, set()
            for row in seeds:
                outcomes.add(outcome := score.completion_of(row).outcome)
                if outcome is Outcome.FINISHED and (value := score.loss_of(row)) is not None:
                    scores[row] = value
                elif outcome in (Outcome.DIVERGED, Outcome.PRUNED):
                    group.beaten.append(row)
                elif outcome in (Outcome.AWAITED, Outcome.STALE):
                    group.waiting.append(row)
                else:
                    group.failed.append(row)
            if scores:
                settings = plain_cells({name: seeds[0].values[name] for name in over})
                beaten = Outcome.DIVERGED in outcomes, Outcome.PRUNED in outcomes
                group.trials.append(Trial(settings, scores, *beaten))
    return _with_unplaced_rows(groups)


def _with_unplaced_rows(groups: list[Group]) -> list[Group]:
    """A running row whose size is still unknown is awaited by each group that it may join."""
    kept = []
    for group in groups:
        known = {name: value for name, value in group.by.items() if value is not None}
        homes = [] if group.trials or known == group.by else groups
        homes = [home for home in homes if home.trials and known.items() <= home.by.items()]
        for home in homes:
            home.waiting += group.waiting
        if not homes or group.beaten or group.failed:
            kept.append(group)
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
