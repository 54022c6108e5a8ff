"""`fit`: a table's scaling law, with its intervals, its predictions and its warnings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError, nearest
from orchestrator.model.units import count
from orchestrator.results.likeness import grouped, is_of_the_data, values_in
from orchestrator.results.table import Result, Table
from orchestrator.scaling import isoflop
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.diagnostics import other_warnings, unpinned_reasons
from orchestrator.scaling.forms import Z_95, Form, choose_form
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, PARAMETERS, Floats, Law, interval, solve
from orchestrator.scaling.mixtures import mixture, places, unlike_columns
from orchestrator.scaling.multipliers import Multiplier, multiplier
from orchestrator.scaling.runs import Excluded, Exclusion, Runs, select_runs
from orchestrator.scaling.sources import Source, join, load_all, options_for
from orchestrator.sheet import column_name, parse_value

RESAMPLES = 1000

# Runs above this share of the largest budget are held out. The extra 1% keeps a budget of exactly
# a tenth in the fit, however its cells were rounded.
_TOP_DECADE = 0.1 * 1.01

_FEWEST_RUNS = len(PARAMETERS) + 1
_FEWEST_VALUES = 3  # A power law and its floor need three points along each axis.
_MOST_GROUPS = 20
_FORM_RESAMPLES = 100  # These give only a spread, which takes fewer than the ends of an interval.
_MOST_PARAMS_OR_TOKENS = 1e30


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
    """The best size and tokens for a budget, by the plain law and by two checks on it."""

    flops: float
    params: Estimate
    tokens: Estimate
    loss: Estimate
    isoflop_params: float | None
    isoflop_tokens: float | None
    form_params: float  # By the form that predicts losses.
    form_tokens: float


@dataclass(frozen=True)
class Prediction:
    """The loss of a run that has not been made."""

    params: float
    tokens: float
    loss: Estimate  # Its interval is for one real run.
    law: Estimate  # Its interval is for the law alone.
    decades_ahead: float  # Of compute, beyond the largest run in the fit.


@dataclass(frozen=True)
class Holdout:
    """The error on the top decade of compute, of a law that was fitted without those runs."""

    n: int
    error_pct: float  # The mean of the absolute errors.
    bias_pct: float  # Above 0 when the predicted losses are too high.
    size_error_pct: float | None  # Of the optimal size, against those runs' IsoFLOP minima.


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
    form: Form
    form_holdout: Holdout | None
    options: FitTable
    # With `by`, this is the baseline's fit, and `groups` has every group's.
    group: str | None = None
    groups: dict[str, "Fit"] = field(default_factory=dict)
    multiplier: Multiplier | None = None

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

    def at(self, params: float, tokens: float) -> Prediction:
        if not all(1 <= amount < _MOST_PARAMS_OR_TOKENS for amount in (params, tokens)):
            raise InputError(
                f"{params:g},{tokens:g} is not a run. Give parameters and tokens, such as 7e9,2e12."
            )
        form, loss = self.form, float(self.form.law.loss(params, tokens))
        spreads = form.run_spread(params, tokens), form.law_spread(params, tokens)
        reaches = np.exp(Z_95 * np.ravel(spreads)).tolist()
        of_run, of_law = (Estimate(loss, loss / reach, loss * reach) for reach in reaches)
        return Prediction(params, tokens, of_run, of_law, float(form.decades_ahead(params, tokens)))

    def predictions(self) -> list[Prediction]:
        return [self.at(params, tokens) for params, tokens in self.options.at]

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
            float(self.form.law.optimal_params(flops)),
            float(self.form.law.optimal_tokens(flops)),
        )

    def optima(self, budgets: Iterable[float] = ()) -> list[Optimum]:
        """The optimum for each budget: by default the largest that was run, and ten times that."""
        largest = float(f"{self.runs.flops.max():.1e}")
        return list(
            map(self.predict, [*budgets] or self.options.predict or [largest, 10 * largest])
        )

    def to_dict(self, budgets: Iterable[float] = ()) -> dict[str, Any]:
        """What `sweep fit --json` prints."""
        estimates = {name: self.estimate(name) for name in (*PARAMETERS, "size_exponent")}
        budgets, held = list(budgets), self.form_holdout
        keys = {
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
            "form": {
                "name": self.form.name,
                "why": self.form.why,
                **{name: float(value) for name, value in asdict(self.form.law).items()},
                "size_exponent": float(self.form.law.size_exponent),
                "holdout_error_pct": held and held.error_pct,
                "holdout": held and asdict(held),
            },
            "at": [asdict(prediction) for prediction in self.predictions()],
            "where": self.options.where or None,
            "isoflop": {
                "size_exponent": self.frontier and self.frontier.size_exponent,
                "minima": [asdict(minimum) for minimum in self.minima],
            },
            "columns": asdict(self.columns),
            "excluded": [
                {"idx": e.row.idx, "line": e.row.line, "reason": e.reason, "detail": e.detail}
                | ({"table": e.row.table} if e.row.table else {})
                for e in self.excluded
            ],
        }
        if m := self.multiplier:
            verdicts = {"differs": m.differs, "changes_with_scale": m.changes_with_scale}
            keys["multiplier"] = asdict(m) | verdicts
        if self.groups:
            groups = {name: each.to_dict(budgets) for name, each in self.groups.items()}
            keys |= {"by": self.options.by, "baseline": self.group, "groups": groups}
        return keys


def fit(
    table: "Source | Sequence[Source]",
    *,
    params: str | None = None,
    tokens: str | None = None,
    flops: str | None = None,
    loss: str | None = None,
    params_unit: float | str | None = None,
    tokens_unit: float | str | None = None,
    where: str | None = None,
    pool: str | Sequence[str] = (),
    drop_worst: int | None = None,
    by: str | None = None,
    baseline: str | float | None = None,
    predict: Iterable[float] = (),
    at: Iterable[tuple[float, float]] = (),
    resamples: int = RESAMPLES,
) -> Fit:
    """Fits a scaling law to a file, a DataFrame or a Sweep, or to a list of them.

    The keywords are `sweep fit`'s options, and the config's `[fit]` gives those that are left out.
    Raises InputError when a column cannot be found or too few runs have finished.
    """
    if (drop_worst or 0) < 0 or resamples < 2:
        raise InputError("drop_worst must be at least 0, and resamples at least 2.")
    tables = load_all(table)
    options = options_for(
        tables[0],
        params=params,
        tokens=tokens,
        flops=flops,
        loss=loss,
        params_unit=params_unit,
        tokens_unit=tokens_unit,
        where=where,
        pool=pool,
        drop_worst=drop_worst,
        by=by,
        baseline=baseline,
        predict=predict,
        at=at,
    )
    joined, columns = join(tables, options)
    if options.baseline is not None and not options.by:
        raise InputError("--baseline names one group. Give the column of groups with --by.")
    if kinds := unlike_columns(joined, columns, options):
        return _law_for_each(joined, columns, options, resamples, kinds)
    return (_compare if options.by else _fit)(joined, columns, options, resamples)


def _law_for_each(
    table: Table, columns: Columns, options: FitTable, resamples: int, kinds: list[str]
) -> Fit:
    """Unlike rows are never pooled unasked. Raises CannotFit unless each kind gives a law."""
    if len(kinds) == 1 and not options.by:
        by_kind = msgspec.structs.replace(options, by=kinds[0])
        with suppress(InputError):
            each = _compare(
                table, columns, by_kind, resamples, compared=not is_of_the_data(kinds[0])
            )
            if len(each.groups) == len(grouped(places(table, columns, options), values_in(kinds))):
                said = f"The rows differ in `{kinds[0]}`, so each has a law of its own."
                said += f" If that does not matter, pass --pool {kinds[0]}."
                return replace(each, cautions=[said, *each.cautions])
    raise mixture(table, places(table, columns, options), kinds, options)


def _fit(
    table: Table,
    columns: Columns,
    options: FitTable,
    resamples: int,
    group: set[Result] | None = None,
) -> Fit:
    runs, excluded = select_runs(
        table, columns, where=options.where, drop_worst=options.drop_worst, group=group
    )
    _require_enough(table.name, runs, excluded)
    solution = solve(runs.params, runs.tokens, runs.loss, resamples=resamples)
    curves = isoflop.find_curves(runs)
    holdout, form_holdout = _hold_out_top_decade(runs, curves)
    cautions = other_warnings(table, runs, columns, holdout.error_pct if holdout else None)
    return Fit(
        name=table.name,
        columns=columns,
        runs=runs,
        excluded=excluded,
        law=solution.law,
        objective=solution.objective,
        resampled=solution.resampled,
        holdout=holdout,
        curves=curves,
        doubts=list(unpinned_reasons(runs, solution.law, solution.resampled)),
        cautions=[*table.warnings, *cautions],
        typed=sorted(row.idx for seeds in runs.rows for row in seeds if columns.is_typed(row)),
        form=choose_form(runs, solution, resamples=min(resamples, _FORM_RESAMPLES)),
        form_holdout=form_holdout,
        options=options,
    )


def _compare(
    table: Table, columns: Columns, options: FitTable, resamples: int, *, compared: bool = True
) -> Fit:
    """A group with too few runs is left out with a warning, unless it is the baseline."""
    groups, blank = _groups(table, options)
    baseline = _baseline(table, list(groups), options)
    warnings = [f"No `{options.by}` in {count(blank, 'row')}, so no group."] if blank else []
    fits = {}
    for name, rows in groups.items():
        try:
            named = replace(table, name=f"{table.name}, {name}")
            fits[name] = replace(_fit(named, columns, options, resamples, rows), group=name)
        except CannotFit as error:
            if name == baseline:
                raise
            warnings.append(str(error))
    base, few = fits[baseline], min(resamples, 2 * _FORM_RESAMPLES)
    for name, each in fits.items() if compared else ():
        fits[name] = replace(each, multiplier=multiplier(base.runs, each.runs, resamples=few))
    return replace(base, name=table.name, groups=fits, cautions=base.cautions + warnings)


def _groups(table: Table, options: FitTable) -> tuple[dict[str, set[Result]], int]:
    """The rows for each value of `by`, and how many rows have none."""
    by = column_name(options.by or "")
    if by not in table.columns:
        raise InputError(f"{table.name}: no column `{by}`. {nearest(by, table.columns, 'column')}")
    by_value = defaultdict(set)
    for row in table.where(options.where).rows:
        by_value[row.values.get(by)].add(row)
    blank = len(by_value.pop(None, ()))
    if not by_value:
        raise CannotFit(f"{table.name}: no row has a `{by}` to be grouped by.")
    if len(by_value) > _MOST_GROUPS:
        raise InputError(
            f"{table.name}: `{by}` has {len(by_value):,} values, and --by compares at most"
            f" {_MOST_GROUPS}. Choose some with --where."
        )
    return {str(value): rows for value, rows in by_value.items()}, blank


def _baseline(table: Table, names: list[str], options: FitTable) -> str:
    if options.baseline is None:
        return names[0]
    asked = str(options.baseline)
    for name in sorted(names, key=lambda name: name != asked):
        if parse_value(name) == parse_value(asked):
            return name
    raise InputError(
        f"{table.name}: no row has {asked!r} as its `{options.by}`."
        f" The groups are {', '.join(names)}."
    )


def _hold_out_top_decade(
    runs: Runs, curves: list[isoflop.Curve]
) -> tuple[Holdout, Holdout] | tuple[None, None]:
    """The errors of the plain law, and of the form that the remaining runs choose."""
    limit = _TOP_DECADE * runs.budget.max()
    is_top = runs.budget > limit
    below, top = runs.take(np.flatnonzero(~is_top)), runs.take(np.flatnonzero(is_top))
    if _shortage(below):
        return None, None
    minima = [c.minimum for c in curves if c.minimum and c.runs.budget.min() > limit]

    def tested(law: Law) -> Holdout:
        errors = 100 * (law.loss(top.params, top.tokens) / top.loss - 1)
        sizes = [100 * abs(law.optimal_params(m.flops) / m.params - 1) for m in minima]
        size_error = float(np.mean(sizes)) if sizes else None
        return Holdout(len(top), float(np.abs(errors).mean()), float(errors.mean()), size_error)

    plain = solve(below.params, below.tokens, below.loss)
    return tested(plain.law), tested(choose_form(below, plain).law)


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
        if said := {e.detail for e in excluded if e.reason is Exclusion.UNFINISHED}:
            left_out += f" Their statuses: {', '.join(sorted(said)[:5])}."
        raise CannotFit(f"{name}: {lack}.{left_out} Add runs, or wait for more to finish.")
