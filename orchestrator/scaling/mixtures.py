"""Tables that hold runs of several kinds, such as datasets, which no one law describes."""

from collections.abc import Iterable

from orchestrator.config.file import FitTable
from orchestrator.results.likeness import Place, column_names, is_of_the_data, unlike_kinds
from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.runs import why_left_out
from orchestrator.scaling.sources import SHEET_COLUMN
from orchestrator.sheet import column_name

_MOST_SHOWN = 4


def places(table: Table, columns: Columns, options: FitTable) -> dict[Result, Place]:
    """Of each row that a fit could use."""
    rows = (row for row in table.where(options.where).rows if not why_left_out(row, columns))
    return {row: (columns.params_of(row) or 0, columns.tokens_of(row) or 0) for row in rows}


def unlike_columns(table: Table, columns: Columns, options: FitTable) -> list[str]:
    """To give several tables is to pool them."""
    pooled = column_names(table, options.pool, "--pool")
    by = [column_name(options.by)] if options.by else []
    return unlike_kinds(table, places(table, columns, options), by, pooled, _fitted(table, columns))


def unlike_data(table: Table, columns: Columns, options: FitTable) -> list[str]:
    """The datasets and tokenizers in which the rows differ, even if they are compared or pooled."""
    rows, by = places(table, columns, options), column_name(options.by or "")
    kinds = unlike_kinds(table, rows, [], [], _fitted(table, columns))
    return list(filter(is_of_the_data, kinds)) or list(filter(is_of_the_data, [by]))


def _fitted(table: Table, columns: Columns) -> list[str]:
    used = {columns.params, columns.tokens, columns.flops, columns.loss, columns.other_loss}
    used |= {SHEET_COLUMN} if any(row.table for row in table.rows) else set()
    return list(filter(None, used))


def mixture(table: Table, rows: Iterable[Result], kinds: list[str], options: FitTable) -> CannotFit:
    column, *others = kinds
    values = list(dict.fromkeys(row.values.get(column) for row in rows))
    shown = ["empty" if each is None else str(each)[:30] for each in values[:_MOST_SHOWN]]
    shown += ["…"] if values[_MOST_SHOWN:] else []
    some = next(each for each in values if each is not None)
    also = "".join(f" and `{each}`" for each in others[:_MOST_SHOWN])
    cures = [f'Choose one with --where "{column} == {some!r:.60}"']
    cures += [] if options.by else [f"compare them with --by {column}"]
    return CannotFit(
        f"{table.name}: the rows differ in `{column}` ({', '.join(shown)}){also}, so they may "
        f"follow different laws. {', '.join(cures)}, or pass --pool {column} if that "
        "does not matter."
    )
