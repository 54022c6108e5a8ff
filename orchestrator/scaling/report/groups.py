"""The groups of rows that the page shows one at a time, each with its best row and its rates.

A table of one kind of run is a single group with no name.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from msgspec import structs

from orchestrator.config.file import FitTable, PruneTable
from orchestrator.model.errors import InputError
from orchestrator.model.vocabulary import RECIPE, Outcome
from orchestrator.results.likeness import (
    column_names,
    grouped,
    kinds_in,
    unlike_kinds,
    values_in,
    with_missing_sizes,
)
from orchestrator.results.table import Result, Table
from orchestrator.scaling.answers import Comparison, Fit
from orchestrator.scaling.columns import FLOPS_NAMES, PARAMS_NAMES, Columns
from orchestrator.scaling.mixtures import unlike_columns
from orchestrator.scaling.runs import Excluded, Runs, by_setting, select_runs
from orchestrator.scaling.tuning import Best, best

_RATE_NAMES = ("lr", "learning_rate", "max_lr", "peak_lr")
_NO_VALUE = "(empty)"


@dataclass(frozen=True)
class Winner:
    """The settings with the lowest mean loss."""

    rows: list[Result]  # The seeds that finished.
    seeds: int  # The number of seeds, finished or not.
    value: float  # The mean of their cells, which is an accuracy if the loss is 1 minus one.


@dataclass
class RowGroup:
    name: str
    table: Table  # Its rows that `--where` matches.
    fit: Fit | None = None
    runs: Runs | None = None  # What a fit uses, or would use. None if the sizes are not known.
    excluded: Sequence[Excluded] = ()
    winner: Winner | None = None
    rates: Best | None = None


def group_columns(
    table: Table, options: FitTable, columns: Columns | None, score: Columns | None
) -> list[str]:
    """The column of `--by`, and those by which the rows are too unlike to share a law."""
    by = column_names(table, options.by or (), "--by")
    if columns:
        return [*by, *unlike_columns(table, columns, options)]
    if not score:
        return by
    rows = [row for row in table.where(options.where).rows if score.loss_of(row) is not None]
    pooled = column_names(table, options.pool, "--pool")
    kinds = unlike_kinds(table, dict.fromkeys(rows, (1, 1)), by, pooled, [score.loss])
    # Without sizes there are no laws to keep apart, and two recipes can be ranked by their losses.
    return [*by, *(name for name in kinds if not RECIPE.search(name))]


def row_groups(
    table: Table,
    by: Sequence[str],
    options: FitTable,
    columns: Columns | None,
    fit: Fit | None,
    comparison: Comparison | None,
) -> list[RowGroup]:
    """The first is the one that the page opens with: the baseline, or else one with results."""
    wanted = table.where(options.where)
    named: dict[str, list[Result]] = {}
    for rows in grouped(wanted.rows, values_in(by) if comparison else kinds_in(by)) or [[]]:
        name = " · ".join(str(row.values.get(c, _NO_VALUE)) for row in rows[:1] for c in by)
        named.setdefault(name, []).extend(rows)
    fits = comparison.groups if comparison else {"": fit}
    groups = [RowGroup(n, replace(table, rows=rows), fits.get(n)) for n, rows in named.items()]
    if columns:
        unfiltered = structs.replace(options, where=None)  # Each group has only matching rows.
        for group in groups:
            group.runs, group.excluded = select_runs(group.table, columns, unfiltered)
    baseline = comparison.baseline if comparison else options.baseline
    return sorted(groups, key=lambda group: (group.name != baseline, not group.runs))


def is_awaited(row: Result) -> bool:
    """Whether it is known to be running or waiting."""
    return row.completion is not None and row.completion.outcome is Outcome.AWAITED


def winner_of(table: Table, score: Columns) -> Winner | None:
    """As in `best`, settings of which a seed diverged or was pruned come after all the others."""
    amounts = [score.params, score.tokens, score.flops, *PARAMS_NAMES, *FLOPS_NAMES]
    sizes = [name for name in dict.fromkeys(amounts) if name and name in table.columns]
    scores = (score.loss, score.other_loss)
    settings = replace(table, columns=[name for name in table.columns if name not in scores])
    ranked = []
    rows = [row for row in table.rows if not row.is_trunk]
    for rivals in grouped(
        with_missing_sizes(settings, rows, sizes, [], score.has_result), values_in(sizes)
    ):
        for seeds in by_setting(settings, rivals, sizes):
            losses = {row: score.loss_of(row) or 0 for row in seeds if score.has_result(row)}
            if losses:
                outcomes = {score.completion_of(row).outcome for row in seeds}
                mean = fmean(losses.values())
                rank = Outcome.DIVERGED in outcomes, Outcome.PRUNED in outcomes, mean
                value = 1 - mean if score.one_minus else mean
                ranked.append((rank, Winner(list(losses), len(seeds), value)))
    return min(ranked, key=lambda each: each[0])[1] if ranked else None


def rates_of(table: Table, score: Columns, options: FitTable, prune: PruneTable) -> Best | None:
    """The best values of what `[prune]` tunes, or else of a column named like a learning rate."""
    over = prune.over or next(filter(table.filled, _RATE_NAMES), None)
    if not over or score.one_minus:
        return None
    with suppress(InputError):
        given = {key: getattr(options, key) for key in ("loss", "pool", "params", "tokens")}
        found = best(table, over=over, by=prune.by or None, **given)
        found.groups[:] = [g for g in found.groups if g.trials and len(g.values(found.over[0])) > 1]
        values = (t.row.number(found.over[0]) or 0 for group in found.groups for t in group.trials)
        if min(values, default=0) > 0:
            return found
    return None
