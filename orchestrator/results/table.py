"""Rows as a plain table: the user's columns, then the results. Exports and fits are made of it."""

from collections.abc import Sequence
from typing import Any

from orchestrator.plan.config import RESOURCE_NAMES
from orchestrator.plan.rows import Plan, Row
from orchestrator.results.naming import beside
from orchestrator.results.rows import Entry
from orchestrator.sheet.values import Spelt

Record = dict[str, Any]


def own_columns(plan: Plan) -> list[str]:
    """The user's columns that hold something, and the values that are derived from them."""
    derived = [name for name in plan.config.values if plan.values.formulas[name].reads]
    filled = {name for row in plan.rows for name in row.cells}
    return list(dict.fromkeys([*(name for name in plan.columns if name in filled), *derived]))


def table(entries: Sequence[Entry], plan: Plan, *, as_typed: bool = False) -> list[Record]:
    """A record for each row of the sheet. `1.3B` is a number, unless `as_typed`."""
    theirs = own_columns(plan)
    rows = [(entry.row, entry.results(as_typed=as_typed)) for entry in entries if entry.row]
    names = dict.fromkeys(name for _, results in rows for name in results)
    columns = beside(theirs, names)
    return [
        {"idx": row.idx}
        | {name: _own_value(row, name, plan, as_typed) for name in theirs}
        | {columns[name]: _plain(results.get(name)) for name in names}
        for row, results in rows
    ]


def records(entries: Sequence[Entry], plan: Plan, *, as_typed: bool = False) -> list[Record]:
    """The table for programs, which also find a metric under the trainer's own spelling."""
    lines = table(entries, plan, as_typed=as_typed)
    rows = [entry for entry in entries if entry.row]
    current = [{} if entry.report.stale else entry.report.metrics for entry in rows]
    spellings = dict.fromkeys(m for metrics in current for m in metrics if m not in lines[0])
    renamed = [metric for metric in spellings if rows[0].metric_names[metric] != metric]
    return [
        line | {metric: metrics.get(metric) for metric in renamed}
        for line, metrics in zip(lines, current, strict=True)
    ]


def _own_value(row: Row, name: str, plan: Plan, as_typed: bool) -> object:
    value, cell = row.scope[name], row.cells.get(name)
    if isinstance(value, Spelt) and value.text != str(_plain(value)):
        # In `1.3B` the letter is a magnitude. `007`, `1.10` among words and a time are no amounts.
        is_amount = not value.text[-1].isdigit() and name not in RESOURCE_NAMES
        return _plain(value) if is_amount and not as_typed else value.text
    if as_typed and cell and isinstance(value, str) and name not in plan.config.values:
        return _plain(value) if cell.text.startswith("=") else cell.text  # As in ="007".
    return _plain(value)


def _plain(value: object) -> object:
    """A cell as one of JSON's own types."""
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None
