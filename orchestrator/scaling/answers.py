"""What `fit` returns: a law with its intervals and predictions, or groups compared."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError
from orchestrator.model.units import count
from orchestrator.scaling import isoflop
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.diagnostics import Unpinned
from orchestrator.scaling.forms import Z_95, Form
from orchestrator.scaling.holdout import Holdout
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, PARAMETERS, Floats, Law, interval
from orchestrator.scaling.multipliers import Multiplier
from orchestrator.scaling.pairs import Pairs
from orchestrator.scaling.runs import Excluded, Runs

_MOST_PARAMS_OR_TOKENS = 1e30
_ENOUGH_PAIRS = 6  # With fewer, even winning all of them happens by chance over 5% of the time.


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
class BestRun:
    """The best size and tokens for a budget, by the law that predicts."""

    params: Estimate
    tokens: Estimate
    loss: Estimate  # Its interval is for one real run.


@dataclass(frozen=True)
class Optimum:
    """The best size and tokens for a budget, by the plain law, IsoFLOP minima and `form`."""

    flops: float
    params: Estimate
    tokens: Estimate
    loss: Estimate
    isoflop_params: float | None
    isoflop_tokens: float | None
    form: BestRun

    @property
    def form_params(self) -> float:
        return self.form.params.value

    @property
    def form_tokens(self) -> float:
        return self.form.tokens.value

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"form_params": self.form_params, "form_tokens": self.form_tokens}


@dataclass(frozen=True)
class Prediction:
    """The loss of a run that has not been made."""

    params: float
    tokens: float
    loss: Estimate  # Its interval is for one real run.
    law: Estimate  # Its interval is for the law alone.
    decades_ahead: float  # How far its compute lies beyond that of the fit's largest run.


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
    unpinned: list[Unpinned]
    cautions: list[str]  # All other warnings.
    typed: list[int]  # The rows in the fit whose loss the user typed.
    form: Form
    form_holdout: Holdout | None
    options: FitTable
    # With `by`, this is the baseline's fit, and `groups` has every group's.
    group: str | None = None
    groups: dict[str, "Fit"] = field(default_factory=dict)
    multiplier: Multiplier | None = None
    comparison: "Comparison | None" = None

    def __repr__(self) -> str:
        law = ", ".join(f"{name}={float(getattr(self.law, name)):.4g}" for name in PARAMETERS)
        return f"<Fit of {self.name} on {len(self.runs)} runs: {law}>"

    @property
    def doubts(self) -> list[str]:
        """Why the runs do not pin the plain law down."""
        return [reason.text for reason in self.unpinned]

    @property
    def pairs(self) -> dict[str, Pairs]:
        return self.comparison.pairs if self.comparison else {}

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
        by_form = self.form.optima(np.array([flops], float))
        by_parabolas = frontier.optimal_params(flops) if frontier else None
        return Optimum(
            flops,
            Estimate.of(law.optimal_params(flops), resampled.optimal_params(flops)),
            Estimate.of(law.optimal_tokens(flops), resampled.optimal_tokens(flops)),
            Estimate.of(law.optimal_loss(flops), resampled.optimal_loss(flops)),
            by_parabolas,
            by_parabolas and flops / FLOPS_PER_PARAM_TOKEN / by_parabolas,
            BestRun(*(Estimate(*lines.ravel().tolist()) for lines in astuple(by_form))),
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
            "predictions": [optimum.to_dict() for optimum in self.optima(budgets)],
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
        if self.comparison:
            keys = self.comparison.to_dict(budgets) | keys
        return keys


class Verdict(StrEnum):
    """How a group's loss compares with the baseline's."""

    LOWER = "lower"
    HIGHER = "higher"
    NO_DIFFERENCE_SHOWS = "no_difference_shows"
    TOO_FEW_RUNS = "too_few_runs"


@dataclass(frozen=True, eq=False)
class Comparison:
    """The groups of a table, each against the baseline. Any of them may lack a law."""

    name: str
    columns: Columns
    options: FitTable
    baseline: str
    pairs: dict[str, Pairs]  # For each other group. It is empty if the groups are not compared.
    groups: dict[str, Fit]  # Those that have a law.
    without_law: dict[str, str]  # Why each of the others has none.
    unlike_data: list[str]  # The columns of datasets or tokenizers in which the rows differ.
    is_asked: bool  # False if the rows were split because they are of several kinds.
    blank: int  # The number of rows that are in no group.

    def __repr__(self) -> str:
        return f"<Comparison of {self.name} by {self.options.by}, against {self.baseline}>"

    def multiplier(self, name: str) -> Multiplier | None:
        """The group's multiplier, or None if it cannot be estimated."""
        found = self.groups[name].multiplier if name in self.groups else None
        return found if found and not found.cannot_be_estimated else None

    def verdict(self, name: str) -> Verdict:
        """The pairs decide. If they are few and show no difference, the multiplier decides."""
        pairs, multiplier = self.pairs[name], self.multiplier(name)
        if pairs.differs and pairs.difference:
            return Verdict.LOWER if pairs.difference < 0 else Verdict.HIGHER
        are_few = pairs.n < _ENOUGH_PAIRS or not pairs.cover_most_runs
        if are_few and multiplier and multiplier.differs:
            return Verdict.LOWER if multiplier.value > 1 else Verdict.HIGHER
        is_one_sided = pairs.n > 0 and pairs.n in (pairs.won, pairs.lost)
        if is_one_sided or (pairs.n < _ENOUGH_PAIRS and not multiplier):
            return Verdict.TOO_FEW_RUNS
        return Verdict.NO_DIFFERENCE_SHOWS

    @property
    def why_split(self) -> str | None:
        if self.is_asked:
            return None
        return (
            f"The rows differ in `{self.options.by}`, so each has a law of its own."
            f" If that does not matter, pass --pool {self.options.by}."
        )

    @property
    def scale_warning(self) -> str | None:
        if not self.unlike_data:
            return None
        return (
            f"With another `{'` or `'.join(self.unlike_data)}`, losses are on different scales,"
            " unless all were scored on the same text with the same tokenizer."
        )

    @property
    def blank_warning(self) -> str | None:
        rows = count(self.blank, "row")
        return f"No `{self.options.by}` in {rows}, so no group." if self.blank else None

    @property
    def warnings(self) -> list[str]:
        """The warnings about the comparison itself. Each law has its own as well."""
        of_pairs = [text for pairs in self.pairs.values() for text in pairs.warnings]
        lacks = [f"No law for {name}: {why}" for name, why in self.without_law.items()]
        found = [self.why_split, self.scale_warning, self.blank_warning, *of_pairs, *lacks]
        return list(dict.fromkeys(filter(None, found)))

    def to_dict(self, budgets: Iterable[float] = ()) -> dict[str, Any]:
        """What `sweep fit --by --json` prints, apart from the baseline's law."""
        budgets = list(budgets)
        return {
            "by": self.options.by,
            "baseline": self.baseline,
            "pairs": {
                name: {"verdict": self.verdict(name)} | pairs.to_dict()
                for name, pairs in self.pairs.items()
            },
            "unlike_data": self.unlike_data,
            "without_law": self.without_law,
            "warnings": self.warnings,
            "where": self.options.where or None,
            "columns": asdict(self.columns),
            "groups": {name: each.to_dict(budgets) for name, each in self.groups.items()},
        }
