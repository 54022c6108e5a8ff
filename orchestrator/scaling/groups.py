"""The groups of `--by`, and which of them is the baseline."""

from collections import defaultdict

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError, nearest
from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import CannotFit
from orchestrator.sheet import column_name, parse_value

_MOST_GROUPS = 20


def split_rows(table: Table, options: FitTable) -> tuple[dict[str, set[Result]], int]:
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


def choose_baseline(table: Table, names: list[str], options: FitTable) -> str:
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
