"""`fit`: a table's scaling law, with its intervals, its predictions and its warnings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from orchestrator.model.errors import InputError
from orchestrator.model.units import count, name_rows
from orchestrator.scaling import isoflop
from orchestrator.scaling.columns import CannotFit, Columns, find_columns, is_training_loss
from orchestrator.scaling.law import (
    FLOPS_PER_PARAM_TOKEN,
    MAX_EXPONENT,
    MIN_EXPONENT,
    PARAMETERS,
    Floats,
    Law,
    interval,
    solve,
)
from orchestrator.scaling.runs import Excluded, Exclusion, Runs, select_runs, typed_rows
from orchestrator.scaling.table import Row, Source, load

RESAMPLES = 1000

# Runs above this share of the largest budget are held out. The extra 1% keeps a budget of exactly
# a tenth in the fit, however its cells were rounded.
_TOP_DECADE = 0.1 * 1.01

_FEWEST_RUNS = len(PARAMETERS) + 1
_FEWEST_VALUES = 3  # A power law and its floor need three points along each axis.
_WIDE = 2.0  # An interval is too wide if its high end is this many times its low end.
_NO_EFFECT = 1e-3
_COLLINEAR = 0.995
_POOR_HOLDOUT_PCT = 5.0
_MOST_KINDS = 5


@dataclass(frozen=True)
class Estimate:
    """A fitted value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: Floats, samples: Floats) -> "Estimate":
        return cls(float(value), *interval(samples).ravel().tolist())


@dataclass(frozen=True)
class Optimum:
    """The best size and tokens for a budget, by the law and by the IsoFLOP parabolas."""

    flops: float
    params: Estimate
    tokens: Estimate
    loss: Estimate
    isoflop_params: float | None
    isoflop_tokens: float | None


@dataclass(frozen=True)
class Holdout:
    """The error on the top decade of compute, of a law that was fitted without those runs."""

    n: int
    error_pct: float  # The mean of the absolute errors.
    bias_pct: float  # Above 0 when the predicted losses are too high.


@dataclass(frozen=True, eq=False)
class Fit:
    name: str
    columns: Columns
    runs: Runs
    excluded: list[Excluded]
    law: Law
    objective: float
    resampled: Law
    holdout: Holdout | None  # None with too few runs below the top decade.
    curves: list[isoflop.Curve]
    doubts: list[str]  # Why the runs do not pin the law down.
    cautions: list[str]  # All other warnings.
    typed: list[int]  # The rows in the fit whose loss the user typed.

    def __repr__(self) -> str:
        law = ", ".join(f"{name}={float(getattr(self.law, name)):.4g}" for name in PARAMETERS)
        return f"<Fit of {self.name} on {len(self.runs)} runs: {law}>"

    @property
    def pinned(self) -> bool:
        return not self.doubts

    @property
    def minima(self) -> list[isoflop.Minimum]:
        return [curve.minimum for curve in self.curves if curve.minimum]

    @property
    def frontier(self) -> isoflop.Frontier | None:
        return isoflop.frontier_through(self.minima)

    def estimate(self, name: str) -> Estimate:
        """The estimate of E, A, B, alpha, beta or size_exponent."""
        return Estimate.of(getattr(self.law, name), getattr(self.resampled, name))

    def stderr(self, name: str) -> float:
        return float(getattr(self.resampled, name).std(ddof=1))

    def predict(self, flops: float) -> Optimum:
        if not FLOPS_PER_PARAM_TOKEN < flops < np.inf:
            raise InputError(f"{flops:g} is not a budget. Give FLOPs, such as 1e21.")
        law, resampled, frontier = self.law, self.resampled, self.frontier
        by_parabolas = frontier.optimal_params(flops) if frontier else None
        return Optimum(
            flops,
            Estimate.of(law.optimal_params(flops), resampled.optimal_params(flops)),
            Estimate.of(law.optimal_tokens(flops), resampled.optimal_tokens(flops)),
            Estimate.of(law.optimal_loss(flops), resampled.optimal_loss(flops)),
            by_parabolas,
            by_parabolas and flops / FLOPS_PER_PARAM_TOKEN / by_parabolas,
        )

    def optima(self, budgets: Iterable[float] = ()) -> list[Optimum]:
        """The optimum for each budget: by default the largest that was run, and ten times that."""
        largest = float(f"{self.runs.flops.max():.1e}")
        return [self.predict(flops) for flops in list(budgets) or [largest, 10 * largest]]

    def to_dict(self, budgets: Iterable[float] = ()) -> dict[str, Any]:
        """What `sweep fit --json` prints."""
        estimates = {name: self.estimate(name) for name in (*PARAMETERS, "size_exponent")}
        return {
            **{name: estimate.value for name, estimate in estimates.items()},
            "objective": self.objective,
            "n": len(self.runs),
            "typed": self.typed,
            "stderr": {name: self.stderr(name) for name in estimates},
            "interval": {name: [e.low, e.high] for name, e in estimates.items()},
            "holdout_error_pct": self.holdout and self.holdout.error_pct,
            "holdout": self.holdout and asdict(self.holdout),
            "pinned": self.pinned,
            "warnings": self.doubts + self.cautions,
            "predictions": [asdict(optimum) for optimum in self.optima(budgets)],
            "isoflop": {
                "size_exponent": self.frontier and self.frontier.size_exponent,
                "minima": [asdict(minimum) for minimum in self.minima],
            },
            "columns": asdict(self.columns),
            "excluded": [
                {"idx": e.row.idx, "line": e.row.line, "reason": e.reason, "detail": e.detail}
                for e in self.excluded
            ],
        }


def fit(
    table: Source,
    *,
    params: str | None = None,
    tokens: str | None = None,
    flops: str | None = None,
    loss: str | None = None,
    params_unit: float | str | None = None,
    where: str | None = None,
    drop_worst: int = 0,
    resamples: int = RESAMPLES,
) -> Fit:
    """Fits L = E + A/N^α + B/D^β to a file, a DataFrame or a Sweep.

    The keywords are `sweep fit`'s options. Raises InputError when a column cannot be found or too
    few runs have finished.
    """
    if drop_worst < 0 or resamples < 2:
        raise InputError("drop_worst must be at least 0, and resamples at least 2.")
    table = load(table)
    columns = find_columns(
        table, params=params, tokens=tokens, flops=flops, loss=loss, params_unit=params_unit
    )
    runs, excluded = select_runs(table, columns, where=where, drop_worst=drop_worst)
    _require_enough(table.name, runs, excluded)
    solution = solve(runs.params, runs.tokens, runs.loss, resamples=resamples)
    holdout = _hold_out_top_decade(runs)
    typed = typed_rows(table, columns)
    return Fit(
        name=table.name,
        columns=columns,
        runs=runs,
        excluded=excluded,
        law=solution.law,
        objective=solution.objective,
        resampled=solution.resampled,
        holdout=holdout,
        curves=isoflop.find_curves(runs),
        doubts=list(_unpinned_reasons(runs, solution.law, solution.resampled)),
        cautions=list(_other_warnings(runs, excluded, columns, holdout)),
        typed=sorted(row.idx for seeds in runs.rows for row in seeds if row in typed),
    )


def _hold_out_top_decade(runs: Runs) -> Holdout | None:
    is_top = runs.budget > _TOP_DECADE * runs.budget.max()
    below, top = runs.take(np.flatnonzero(~is_top)), runs.take(np.flatnonzero(is_top))
    if _shortage(below):
        return None
    law = solve(below.params, below.tokens, below.loss).law
    errors = 100 * (law.loss(top.params, top.tokens) / top.loss - 1)
    return Holdout(len(top), float(np.abs(errors).mean()), float(errors.mean()))


def _shortage(runs: Runs) -> str | None:
    """Why these runs are too few to fit, or None if they are enough."""
    if len(runs) < _FEWEST_RUNS:
        return f"a fit needs {_FEWEST_RUNS} finished runs, and has {len(runs)}"
    for values, what in (runs.params, "model sizes"), (runs.tokens, "token counts"):
        if len(set(values)) < _FEWEST_VALUES:
            return f"a fit needs {_FEWEST_VALUES} different {what}, and has {len(set(values))}"
    return None


def _require_enough(name: str, runs: Runs, excluded: list[Excluded]) -> None:
    if lack := _shortage(runs):
        reasons = [left_out.reason for left_out in excluded]
        tally = ", ".join(f"{reasons.count(why)} {why}" for why in Exclusion if why in reasons)
        left_out = f" Left out: {tally}." if tally else ""
        raise CannotFit(f"{name}: {lack}.{left_out} Add runs, or wait for more to finish.")


def _unpinned_reasons(runs: Runs, law: Law, resampled: Law) -> Iterator[str]:
    """Reasons not to trust the exponents. A law with none is pinned down."""
    correlation = np.corrcoef(np.log(runs.params), np.log(runs.tokens))[0, 1]
    if correlation > _COLLINEAR:
        yield (
            "Size and tokens grow together in every run, so their effects cannot be told apart."
            " Train some sizes on more tokens and on fewer."
        )
    if correlation < -_COLLINEAR:
        yield "The runs share one budget, which says little about any other. Add budgets."
    terms = (
        ("alpha", "model sizes", law.loss(runs.params, np.inf)),
        ("beta", "token counts", law.loss(np.inf, runs.tokens)),
    )
    for name, axis, losses in terms:
        low, high = interval(getattr(resampled, name)).ravel()
        if np.ptp(losses) < _NO_EFFECT * runs.loss.min():
            yield f"The loss does not fall over these {axis}, so {name} means nothing."
        elif getattr(law, name) in (MIN_EXPONENT, MAX_EXPONENT):
            yield f"The loss follows no power law over these {axis}: {name} ran to its limit."
        elif high > _WIDE * low:
            yield (
                f"Any {name} from {low:.2f} to {high:.2f} fits about as well."
                f" Add runs over a wider range of {axis}."
            )
    if law.E == 0:
        yield "The loss shows no floor yet (E is 0), so predictions far ahead will be too low."


def _other_warnings(
    runs: Runs, excluded: list[Excluded], columns: Columns, holdout: Holdout | None
) -> Iterator[str]:
    """What else a reader should know before using the law."""
    if holdout and holdout.error_pct > _POOR_HOLDOUT_PCT:
        yield (
            "The law predicts its own largest runs poorly. Look at the residuals in"
            " `sweep report` for outliers, repeated epochs or badly tuned runs."
        )
    if is_training_loss(columns.loss):
        yield f"`{columns.loss}` is a training loss, which is noisier than a validation loss."
    if runs.loss.max() <= 1 and np.cov(np.log(runs.flops), runs.loss)[0, 1] > 0:
        other = columns.loss if columns.one_minus else f"1-{columns.loss}"
        yield f"L rises with compute, as an accuracy does. The law falls, so use --loss {other}."
    if not 0.8 < np.median(runs.budget / runs.flops) < 1.25:
        yield (
            f"`{columns.flops}` is not 6 × parameters × tokens, which is what a budget means in"
            " these predictions."
        )
    yield from _mixtures(runs, [e for e in excluded if e.reason is Exclusion.BEATEN])
    rows = [row for seeds in runs.rows for row in seeds]
    yield from _kept_values(rows, columns)
    yield from _commits(rows)


def _kept_values(rows: list[Row], columns: Columns) -> Iterator[str]:
    """After `submit --keep`, a row's size or tokens may not be those that gave its loss."""
    used = {columns.params, columns.tokens or columns.flops}
    edits = defaultdict(list)
    for row in rows:
        for name, (then, now) in row.provenance.kept.items():
            if not used.isdisjoint(row.provenance.feeds.get(name, ())):
                edits[name].append((row.idx, then, now))
    for name, [(idx, then, now), *others] in edits.items():
        likewise = f" Likewise {name_rows([each[0] for each in others], 40)}." if others else ""
        yield (
            f"Row {idx} trained with `{name}` {then or 'empty'}, but `submit --keep` made it"
            f" {now or 'empty'}, which this fit uses.{likewise} Undo the edit,"
            " or leave it out with --where."
        )


def _commits(rows: list[Row]) -> Iterator[str]:
    by_commit = defaultdict(list)
    for row in rows:
        if commit := row.provenance.commit:
            head, _, state = commit.partition("-")
            by_commit[head[:8] + " with uncommitted changes" * (state == "dirty")].append(row.idx)
    if len(by_commit) > 1:
        groups = [f"{commit} ({name_rows(indexes, 20)})" for commit, indexes in by_commit.items()]
        more = ", and more" * (len(groups) > _MOST_KINDS)
        yield (
            f"The runs come from different commits of the code: {', '.join(groups[:_MOST_KINDS])}"
            f"{more}. If training changed between them, they follow different laws."
        )


def _mixtures(runs: Runs, beaten: list[Excluded]) -> Iterator[str]:
    """Warn if many runs were beaten and a text column, such as the dataset, may explain why."""
    if len(beaten) < len(runs) / 2:
        return
    rows = [seeds[0] for seeds in runs.rows] + [left_out.row for left_out in beaten]
    for column in rows[0].values:
        kinds = {row.values.get(column) for row in rows}
        if 1 < len(kinds) <= _MOST_KINDS and all(isinstance(kind, str) for kind in kinds):
            yield (
                f"The rows mix {count(len(kinds), 'kind')} of `{column}`. For a law of one kind,"
                f' use --where "{column} == {rows[0].values[column]!r}".'
            )
