"""A sweep's table as plain dicts, for JSON, exports and DataFrames, and its means by group."""

import math
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from orchestrator.model.vocabulary import Outcome
from orchestrator.results.arranging import Names
from orchestrator.results.columns import COUNT, MEAN, STD, UNLIKE
from orchestrator.results.likeness import column_names, differ, grouped, other_settings, values_in
from orchestrator.results.table import Result, Table, plain
from orchestrator.sheet.values import AsTyped

Record = dict[str, Any]


def records(table: Table, *, as_typed: bool = False, spellings: bool = False) -> list[Record]:
    """A dict for each row. A cell such as `1.3B` is a number, or its text with `as_typed`.

    With `spellings`, each metric is also there under the trainer's own name, such as `eval/acc`.
    """
    blank = dict.fromkeys(table.columns)
    lines = [blank | row.values | (_as_typed(row, table) if as_typed else {}) for row in table.rows]
    entries = [row.entry for row in table.rows if row.entry]
    if not (spellings and entries):
        return lines
    current = [{} if entry.report.stale else entry.report.metrics for entry in entries]
    names = entries[0].metric_names
    others = dict.fromkeys(m for each in current for m in each if m not in blank and names[m] != m)
    return [
        line | {metric: metrics.get(metric) for metric in others}
        for line, metrics in zip(lines, current, strict=True)
    ]


def _as_typed(result: Result, table: Table) -> Record:
    entry, texts = result.entry, {}
    if entry is None or entry.row is None:
        return {}
    for name in result.values.keys() & entry.row.scope.keys() - table.result_names.keys():
        value, cell = entry.row.scope[name], entry.row.cells.get(name)
        if isinstance(value, AsTyped) and value.text != str(plain(value)):
            texts[name] = value.text
        elif cell and isinstance(value, str) and name not in table.sources and cell.value == value:
            texts[name] = str(value) if cell.text.startswith("=") else cell.text  # As in ="007".
    typed = entry.typed_results.items()
    return texts | {table.ours[n]: c.text for n, c in typed if isinstance(c.value, AsTyped)}


def aggregated(table: Table, by: Names, pool: Names = ()) -> list[Record]:
    """For each group, the mean and deviation of each loss, metric and score of its finished rows.

    `NAME_count` is added where a mean is of fewer rows than `count`, and `also_differ_in` where
    those rows differ in more than their seeds and what is pooled.
    """
    by = column_names(table, by, "--by") or ["idx"]
    pooled = column_names(table, pool or table.options.pool, "--pool")
    groups = grouped(table.rows, values_in(by))
    finished = [[row for row in rows if _has_finished(row, table)] for rows in groups]
    lines: list[Record] = [{name: rows[0].values.get(name) for name in by} for rows in groups]
    losses = {name: table.ours[name] for name in ("train_loss", "val_loss")}
    for name, column in losses.items():
        _add_means(lines, finished, name, column)
    for line, rows in zip(lines, finished, strict=True):
        line["count"] = len(rows)
    for column in _metric_columns(table):
        if column not in by:
            _add_means(lines, finished, column, column)
    unlike = other_settings(table, list(chain(*finished)), by, pooled)
    if unlike:
        for line, rows in zip(lines, finished, strict=True):
            line[UNLIKE] = ", ".join(name for name in unlike if differ(rows, name)) or None
    return lines


def _has_finished(row: Result, table: Table) -> bool:
    outcome = row.completion_in(table.ours["val_loss"]).outcome
    return outcome in (Outcome.FINISHED, Outcome.VALIDATED_EARLY)


def _metric_columns(table: Table) -> list[str]:
    entries = (each for row in table.rows if row.entry for each in row.entry.with_stages)
    names = dict.fromkeys(name for entry in entries for name in entry.metrics)
    return [table.ours[name] for name in names if name in table.ours]


def _add_means(lines: list[Record], groups: list[list[Result]], name: str, column: str) -> None:
    counts = []
    for line, rows in zip(lines, groups, strict=True):
        done = (row for row in rows if row.completion_in(column).outcome is Outcome.FINISHED)
        values = [value for row in done if (value := row.number(column)) is not None]
        line[name + MEAN], line[name + STD] = _mean_and_deviation(values)
        counts.append(len(values))
    if any(0 < count < len(rows) for count, rows in zip(counts, groups, strict=True)):
        for line, count in zip(lines, counts, strict=True):
            line[name + COUNT] = count


def _mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    """`statistics.stdev` computes with fractions, which is too slow for thousands of scores."""
    if len(values) < 2:
        return next(iter(values), None), None
    mean = values[0] if min(values) == max(values) else fmean(values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
