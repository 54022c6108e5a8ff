"""`fit`: a table's scaling law, with its intervals and its predictions for a budget."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from orchestrator.model.errors import InputError
from orchestrator.scaling import isoflop
from orchestrator.scaling.columns import Columns, find_columns
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, PARAMETERS, Floats, Law, interval, solve
from orchestrator.scaling.runs import Excluded, Runs, select_runs, typed_rows
from orchestrator.scaling.table import Source, load
from orchestrator.scaling.warnings import other_warnings, require_enough, shortage, unpinned_reasons

RESAMPLES = 1000

# Runs above this share of the largest budget are held out. The extra 1% keeps a budget of exactly
# a tenth in the fit, however its cells were rounded.
_TOP_DECADE = 0.1 * 1.01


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
    def frontier(self) -> isoflop.Frontier | None:
        return isoflop.frontier_through(self.curves)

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
                "minima": [asdict(curve.minimum) for curve in self.curves if curve.minimum],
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
    require_enough(table.name, runs, excluded)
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
        doubts=list(unpinned_reasons(runs, solution.law, solution.resampled)),
        cautions=list(other_warnings(runs, excluded, columns, holdout.error_pct if holdout else 0)),
        typed=sorted(row.idx for seeds in runs.rows for row in seeds if row in typed),
    )


def _hold_out_top_decade(runs: Runs) -> Holdout | None:
    is_top = runs.budget > _TOP_DECADE * runs.budget.max()
    below, top = runs.take(np.flatnonzero(~is_top)), runs.take(np.flatnonzero(is_top))
    if shortage(below):
        return None
    law = solve(below.params, below.tokens, below.loss).law
    errors = 100 * (law.loss(top.params, top.tokens) / top.loss - 1)
    return Holdout(len(top), float(np.abs(errors).mean()), float(errors.mean()))
