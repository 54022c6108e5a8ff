"""The input of a fit: one table or several joined, and its options, with `[fit]` as defaults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import msgspec

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError
from orchestrator.passes.observe import observe
from orchestrator.plan.rows import Plan
from orchestrator.results.entries import entries
from orchestrator.results.foreign import table_of_file, table_of_frame
from orchestrator.results.table import Result, Table, table_of
from orchestrator.scaling.columns import CannotFit, Columns, find_columns, is_training_loss
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

if TYPE_CHECKING:
    from pandas import DataFrame

SHEET_COLUMN = "sheet"  # In joined tables, the name of the table that a row came from.

_LISTS = ("predict", "at", "pool")


@runtime_checkable
class SweepLike(Protocol):
    """The part of `orchestrator.Sweep` that a fit and a report read."""

    paths: Paths

    @property
    def name(self) -> str: ...
    def attempts(self) -> DataFrame: ...
    def status(self) -> Any: ...


Source: TypeAlias = "Table | SweepLike | DataFrame | PathLike[str] | str"


def load(source: Source) -> Table:
    if isinstance(source, Table):
        return source
    if isinstance(source, str | PathLike):
        return _of_its_sweep(Path(source)) or table_of_file(Path(source))
    if isinstance(source, SweepLike):
        table: Table = source.status().table()
        return replace(table, name=source.name)
    return table_of_frame(source, "the table")


def _of_its_sweep(path: Path) -> Table | None:
    """A sweep's own sheet is read through its state, since its cells may be behind or edited."""
    sheet = path.expanduser().resolve()
    paths = Paths.of_sheet(sheet)
    state = load_state(paths)
    if state is None or ((own := paths.located(state.sheet)) != sheet and own.exists()):
        return None
    state = observe(paths, state).state
    plan = Plan.load(sheet, state)
    rows = [entry for entry in entries(paths, state, plan) if entry.row]
    return replace(table_of(rows, plan), name=path.name)


def load_all(sources: Source | Sequence[Source]) -> list[Table]:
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
    if isinstance(given.get("pool"), str):
        given["pool"] = [given["pool"]]
    given |= {name: tuple(given.get(name, ())) or getattr(table.options, name) for name in _LISTS}
    if given.keys() & {"tokens", "flops"}:
        given = {"tokens": None, "flops": None} | given
    if given.get("by", table.options.by) != table.options.by:
        given = {"baseline": None} | given
    return msgspec.structs.replace(table.options, **given)


def join(tables: list[Table], options: FitTable) -> tuple[Table, Columns]:
    """One table with all the rows, in the columns and units of the first."""
    asked = ("params", "tokens", "flops", "loss", "params_unit", "tokens_unit")
    found = [find_columns(t, **{name: getattr(options, name) for name in asked}) for t in tables]
    if len(tables) == 1:
        return tables[0], found[0]
    if len({is_training_loss(each.loss) for each in found}) > 1:
        each = "; ".join(f"{t.name} has `{c.loss}`" for t, c in zip(tables, found, strict=True))
        raise CannotFit(
            f"A training loss and a validation loss follow no one law: {each}. Name a loss that "
            "they all have with --loss."
        )
    first, rows, warnings = found[0], [], list(tables[0].warnings)
    for table, own in zip(tables, found, strict=True):
        for row in table.rows:
            row = row if own == first else _converted(row, own, first)
            values = {SHEET_COLUMN: table.name, **row.values}
            rows.append(replace(row, values=values, table=table.name))
        if own != first:
            warnings.append(f"In {table.name}, {own}.")
        if table.options not in (tables[0].options, FitTable()):
            warnings.append(f"The [fit] of {table.name} is not used: only the first table's is.")
    name = " + ".join(table.name for table in tables)
    columns = dict.fromkeys([*(c for table in tables for c in table.columns), SHEET_COLUMN])
    known = [table.settings for table in tables if table.settings is not None]
    joined = replace(tables[0], name=name, columns=list(columns), rows=rows)
    settings = frozenset().union(*known) if len(known) == len(tables) else None
    return replace(joined, settings=settings, warnings=tuple(warnings)), first


def _converted(row: Result, own: Columns, first: Columns) -> Result:
    """The row in the columns and units of the first table."""
    loss = own.loss_column(row)
    params, tokens = own.params_of(row), own.tokens_of(row)
    flops = params and tokens and FLOPS_PER_PARAM_TOKEN * params * tokens
    cells = {
        first.params: params and params / first.params_unit,
        first.tokens: tokens and tokens / first.tokens_unit,
        first.flops: own.budget_of(row) or flops if first.tokens else flops,
        first.other_loss: None,
        first.loss: row.values.get(loss),
    }
    kept = {name: value for name, value in row.values.items() if name not in cells}
    filled = {name: value for name, value in cells.items() if name and value is not None}
    unfinished = row.unfinished_columns.get(loss)
    return replace(
        row,
        values=kept | filled,
        typed=frozenset([first.loss] if loss in row.typed else []),
        unfinished_columns={first.loss: unfinished} if unfinished else {},
    )
