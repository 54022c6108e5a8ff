"""Tables that hold runs of several kinds, such as datasets, which no one law describes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from orchestrator.config.file import FitTable
from orchestrator.model.vocabulary import HYPERPARAMETER, MEASUREMENT
from orchestrator.results.likeness import (
    Place,
    column_names,
    grouped,
    is_of_the_data,
    unlike_kinds,
    values_in,
)
from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.runs import run_column, why_left_out
from orchestrator.scaling.sources import SHEET_COLUMN
from orchestrator.sheet import column_name

_MOST_SHOWN = 4
_CLEAR_LEAD = 1.005  # A loss that is lower by this factor did not win by the luck of its seed.
# The best value of these changes with the run's size and length, so each size gets other values.
_MOVES_WITH_SCALE = re.compile(r"(?:^|_)(?:lr|learning_rate|batch|bs|warmup|cooldown|steps|iters)")


def places(table: Table, columns: Columns, options: FitTable) -> dict[Result, Place]:
    """The parameters and tokens of each row that a fit could use."""
    rows = (row for row in table.where(options.where).rows if not why_left_out(row, columns))
    return {row: (columns.params_of(row) or 0, columns.tokens_of(row) or 0) for row in rows}


def unlike_columns(table: Table, columns: Columns, options: FitTable) -> list[str]:
    """The columns by which the rows follow different laws, apart from `by` and those pooled."""
    # Every column follows from the name of a run, so pooling its checkpoints must excuse no other.
    of_runs = run_column(table, columns)
    pooled = [name for name in column_names(table, options.pool, "--pool") if name != of_runs]
    by = [column_name(options.by)] if options.by else []
    rows = places(table, columns, options)
    kinds = unlike_kinds(table, rows, by, pooled, _fitted(table, columns))
    parts = grouped(rows, values_in([*by, *kinds]))
    return kinds + [
        name
        for name in _scale_free_hyperparameters(table)
        if name not in (*by, *kinds, *pooled)
        and any(_has_an_untried_winner(name, part, rows, columns) for part in parts)
    ]


def _scale_free_hyperparameters(table: Table) -> list[str]:
    return [
        name
        for name in filter(HYPERPARAMETER.search, table.columns)
        if not (_MOVES_WITH_SCALE.search(name) or MEASUREMENT.search(name))
        and (table.settings is None or name in table.settings)
    ]


def _has_an_untried_winner(
    column: str, rows: list[Result], places: dict[Result, Place], columns: Columns
) -> bool:
    """Whether a value clearly beat another wherever both ran, and is missing where that other won.

    The best run of each place would then be of one recipe at some sizes and of another at the rest.
    """
    tried: dict[Place, dict[float, float]] = defaultdict(dict)  # The lowest loss of each value.
    for row in rows:
        if (value := row.number(column)) is not None and (loss := columns.loss_of(row)):
            losses = tried[places[row]]
            losses[value] = min(loss, losses.get(value, math.inf))
    winners = [(min(losses, key=losses.__getitem__), losses) for losses in tried.values()]
    contested = {winner for winner, losses in winners if len(losses) > 1}
    for better, worse in product(contested, {winner for winner, _ in winners}):
        leads = [at[worse] / at[better] for at in tried.values() if better in at and worse in at]
        is_missing = any(winner == worse and better not in losses for winner, losses in winners)
        if is_missing and len(leads) > 1 and min(leads) > _CLEAR_LEAD:
            return True
    return False


def unlike_data(table: Table, columns: Columns, options: FitTable) -> list[str]:
    """The datasets and tokenizers in which the rows differ, even if they are compared or pooled."""
    rows, by = places(table, columns, options), column_name(options.by or "")
    kinds = unlike_kinds(table, rows, [], [], _fitted(table, columns))
    return list(filter(is_of_the_data, kinds)) or list(filter(is_of_the_data, [by]))


def _fitted(table: Table, columns: Columns) -> list[str]:
    used = {columns.params, columns.tokens, columns.flops, columns.loss, columns.other_loss}
    if any(row.table for row in table.rows):  # The user gave several tables in order to pool them.
        used.add(SHEET_COLUMN)
    return list(filter(None, used))


def mixture(table: Table, rows: Iterable[Result], kinds: list[str], options: FitTable) -> CannotFit:
    """The refusal of a table whose kinds cannot each have a law."""
    column, *others = kinds
    values = list(dict.fromkeys(row.values.get(column) for row in rows))
    shown = ["empty" if each is None else str(each)[:30] for each in values[:_MOST_SHOWN]]
    if len(values) > _MOST_SHOWN:
        shown.append("…")
    some = next(each for each in values if each is not None)
    also = "".join(f" and `{each}`" for each in others[:_MOST_SHOWN])
    cures = [f'Choose one with --where "{column} == {some!r:.60}"']
    if not options.by:
        cures.append(f"compare them with --by {column}")
    return CannotFit(
        f"{table.name}: the rows differ in `{column}` ({', '.join(shown)}){also}, so they may "
        f"follow different laws. {', '.join(cures)}, or pass --pool {column} if that "
        "does not matter."
    )
