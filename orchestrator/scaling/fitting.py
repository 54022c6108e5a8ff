"""`fit` and `compare`: from a table to its scaling law, or to a law for each of its groups."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError
from orchestrator.results.likeness import grouped, seed_columns, values_in
from orchestrator.results.table import Table
from orchestrator.scaling import isoflop
from orchestrator.scaling.answers import Comparison, Fit
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.diagnostics import other_warnings, tally_left_out, unpinned_reasons
from orchestrator.scaling.forms import choose_form
from orchestrator.scaling.groups import choose_baseline, split_rows
from orchestrator.scaling.holdout import hold_out_top_decade, shortage
from orchestrator.scaling.law import solve
from orchestrator.scaling.mixtures import mixture, places, unlike_columns, unlike_data
from orchestrator.scaling.multipliers import multiplier
from orchestrator.scaling.pairs import Selection, match_pairs
from orchestrator.scaling.runs import Exclusion, select_runs
from orchestrator.scaling.sources import Source, join, load_all, options_for

RESAMPLES = 1000

_FORM_RESAMPLES = 100  # A standard deviation needs fewer refits than the ends of an interval do.


class NoBaselineLaw(CannotFit):
    """The baseline has too few runs for a law, but the groups could be compared."""

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison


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
    Raises InputError when a column cannot be found or too few runs have finished. To compare
    groups that may be too small for a law, use `compare`.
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
        return _of_baseline(_law_for_each(joined, columns, options, resamples, kinds))
    if options.by:
        return _of_baseline(_compare(joined, columns, options, resamples))
    selection = select_runs(joined, columns, options)
    if lack := _why_no_law(selection):
        raise CannotFit(f"{joined.name}: {lack}")
    return _fit(joined, columns, options, resamples, selection)


def compare(table: "Source | Sequence[Source]", *, by: str, **options: Any) -> Comparison:
    """Compares the groups of a table, also if they are too small for a law.

    It takes the keywords of `fit`.
    """
    if not by:
        raise InputError("compare needs `by`, the column of groups.")
    try:
        comparison = fit(table, by=by, **options).comparison
    except NoBaselineLaw as error:
        return error.comparison
    assert comparison
    return comparison


def _of_baseline(comparison: Comparison) -> Fit:
    if comparison.baseline not in comparison.groups:
        name = comparison.baseline
        message = f"{comparison.name}, {name}: {comparison.without_law[name]}"
        has_answers = comparison.groups or any(pairs.n for pairs in comparison.pairs.values())
        raise NoBaselineLaw(message, comparison) if has_answers else CannotFit(message)
    base = comparison.groups[comparison.baseline]
    return replace(
        base,
        name=comparison.name,
        groups=comparison.groups,
        comparison=comparison,
        cautions=comparison.warnings + base.cautions,
    )


def _law_for_each(
    table: Table, columns: Columns, options: FitTable, resamples: int, kinds: list[str]
) -> Comparison:
    """Unlike rows are never pooled unasked. Raises CannotFit unless each kind gives a law."""
    rows = places(table, columns, options)
    if len(kinds) == 1 and not options.by:
        by_kind = msgspec.structs.replace(options, by=kinds[0])
        with suppress(InputError):
            each = _compare(table, columns, by_kind, resamples, is_asked=False)
            are_all_fitted = len(each.groups) == len(grouped(rows, values_in(kinds)))
            if are_all_fitted and each.baseline in each.groups:
                return each
    raise mixture(table, rows, kinds, options)


def _compare(
    table: Table, columns: Columns, options: FitTable, resamples: int, *, is_asked: bool = True
) -> Comparison:
    """A law for each group, and its pairs. Datasets are compared only if that `is_asked`."""
    groups, blank = split_rows(table, options)
    baseline = choose_baseline(table, list(groups), options)
    selections, laws, without_law = {}, {}, {}
    for name, rows in groups.items():
        selections[name] = selection = select_runs(table, columns, options, rows)
        if lack := _why_no_law(selection):
            without_law[name] = lack
        else:
            named = replace(table, name=f"{table.name}, {name}")
            laws[name] = replace(_fit(named, columns, options, resamples, selection), group=name)
    data = unlike_data(table, columns, options)
    are_compared = is_asked or options.by not in data
    pairs, seeds, few = {}, seed_columns(table), min(resamples, 2 * _FORM_RESAMPLES)
    compared = selections if are_compared else {}
    for name, selection in compared.items():
        if name != baseline:
            names = name, baseline
            pairs[name] = match_pairs(selection, selections[baseline], names, columns, seeds)
        if name in laws and baseline in laws:
            found = multiplier(laws[baseline].runs, laws[name].runs, pairs.get(name), resamples=few)
            laws[name] = replace(laws[name], multiplier=found)
    return Comparison(
        table.name, columns, options, baseline, pairs, laws, without_law, data, is_asked, blank
    )


def _fit(
    table: Table, columns: Columns, options: FitTable, resamples: int, selection: Selection
) -> Fit:
    runs, excluded = selection
    solution = solve(runs.params, runs.tokens, runs.loss, resamples=resamples)
    curves = isoflop.find_curves(runs)
    holdout, form_holdout = hold_out_top_decade(runs, curves)
    cautions = other_warnings(
        table, runs, columns, form_holdout.error_pct if form_holdout else None
    )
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
        unpinned=list(unpinned_reasons(runs, solution.law, solution.resampled)),
        cautions=[*table.warnings, *cautions],
        typed=sorted(row.idx for seeds in runs.rows for row in seeds if columns.is_typed(row)),
        form=choose_form(runs, solution, resamples=min(resamples, _FORM_RESAMPLES)),
        form_holdout=form_holdout,
        options=options,
    )


def _why_no_law(selection: Selection) -> str | None:
    runs, excluded = selection
    if not (lack := shortage(runs)):
        return None
    left_out = f" Left out: {tally}." if (tally := tally_left_out(excluded)) else ""
    if said := {e.detail for e in excluded if e.reason is Exclusion.UNFINISHED}:
        left_out += f" Their statuses: {', '.join(sorted(said)[:5])}."
    if said := {e.detail for e in excluded if e.reason is Exclusion.CHECKPOINT}:
        left_out += f" A checkpoint is left out if {min(said)}."
    return f"{lack}.{left_out} Add runs, or wait for more to finish."
