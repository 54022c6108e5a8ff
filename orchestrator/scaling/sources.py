"""What a fit is asked: one table or several joined, and its options laid over `[fit]`."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import msgspec

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError
from orchestrator.scaling.columns import Columns, find_columns
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN
from orchestrator.scaling.table import Row, Source, Table, load
from orchestrator.sheet import Value

SHEET_COLUMN = "sheet"  # In joined tables, the name of the table that a row came from.

_LISTS = ("predict", "at")


def load_all(sources: "Source | Sequence[Source]") -> list[Table]:
    """Tables that share a name are called by their paths, or else numbered."""
    listed: list[Any] = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise InputError("There is no table to fit. Give at least one.")
    tables = list(map(load, listed))
    names = [table.name for table in tables]
    for place, source in enumerate(listed):
        if names.count(names[place]) > 1:
            is_path = isinstance(source, str | PathLike)
            name = str(source) if is_path else f"{names[place]} {place + 1}"
            tables[place] = replace(tables[place], name=name)
    return tables


def options_for(table: Table, **given: Any) -> FitTable:
    """The options that were given, and the table's `[fit]` for the rest."""
    given = {name: value for name, value in given.items() if value is not None}
    given |= {name: tuple(given.get(name, ())) or getattr(table.options, name) for name in _LISTS}
    if given.keys() & {"tokens", "flops"}:
        given = {"tokens": None, "flops": None} | given
    if given.get("by", table.options.by) != table.options.by:
        given = {"baseline": None} | given
    return msgspec.structs.replace(table.options, **given)


def join(tables: list[Table], options: FitTable) -> tuple[Table, Columns]:
    """One table with all the rows, in the columns and units of the first."""
    asked = ("params", "tokens", "flops", "loss", "params_unit")
    found = [find_columns(t, **{name: getattr(options, name) for name in asked}) for t in tables]
    if len(tables) == 1:
        return tables[0], found[0]
    first, rows, warnings = found[0], [], list(tables[0].warnings)
    for table, own in zip(tables, found, strict=True):
        for row in table.rows:
            values = row.values if own == first else _converted(row, own, first)
            rows.append(replace(row, values={SHEET_COLUMN: table.name, **values}, table=table.name))
        if own != first:
            warnings.append(f"In {table.name}, {own}.")
        if table.options not in (tables[0].options, FitTable()):
            warnings.append(f"The [fit] of {table.name} is not used: only the first table's is.")
    name = " + ".join(table.name for table in tables)
    columns = dict.fromkeys([*(c for table in tables for c in table.columns), SHEET_COLUMN])
    return Table(name, list(columns), rows, tables[0].options, tuple(warnings)), first


def _converted(row: Row, own: Columns, first: Columns) -> dict[str, Value]:
    params, tokens = own.params_of(row), own.tokens_of(row)
    flops = params and tokens and FLOPS_PER_PARAM_TOKEN * params * tokens
    cells = {
        first.params: params and params / first.params_unit,
        first.tokens: tokens and tokens / first.tokens_unit,
        first.flops: own.budget_of(row) or flops if first.tokens else flops,
        first.other_loss: None,
        first.loss: row.values.get(own.loss_column(row)),
    }
    kept = {name: value for name, value in row.values.items() if name not in cells}
    return kept | {name: value for name, value in cells.items() if name and value is not None}
