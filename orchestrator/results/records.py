"""A sweep's table as plain dicts, for JSON, exports and DataFrames, and its means by group."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from orchestrator.model.vocabulary import Outcome
from orchestrator.results.likeness import column_names, grouped, values_in
from orchestrator.results.table import Result, Table, plain
from orchestrator.sheet.values import Spelt

Record = dict[str, Any]


def records(table: Table, *, as_typed: bool = False, spellings: bool = False) -> list[Record]:
    """`1.3B` is a number, unless `as_typed`.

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
        if isinstance(value, Spelt) and value.text != str(plain(value)):
            texts[name] = value.text
        elif cell and isinstance(value, str) and name not in table.sources and cell.value == value:
            texts[name] = str(value) if cell.text.startswith("=") else cell.text  # As in ="007".
    typed = entry.typed_results.items()
    return texts | {table.ours[n]: c.text for n, c in typed if isinstance(c.value, Spelt)}


def aggregated(table: Table, by: Sequence[str]) -> list[Record]:
    """The mean and standard deviation of each loss, and the count, over the rows that finished."""
    by, lines = column_names(table, by, "--by") or ["idx"], []
    for rows in grouped(table.rows, values_in(by)):
        line: Record = {name: rows[0].values.get(name) for name in by}
        for name in ("train_loss", "val_loss"):
            column = table.ours[name]
            done = (row for row in rows if row.standing_in(column).outcome is Outcome.FINISHED)
            losses = [loss for row in done if (loss := row.number(column)) is not None]
            line[f"{name}_mean"] = fmean(losses) if losses else None
            line[f"{name}_std"] = stdev(losses) if len(losses) > 1 else None
        standings = [row.standing_in(table.ours["val_loss"]).outcome for row in rows]
        finished = standings.count(Outcome.FINISHED) + standings.count(Outcome.VALIDATED_EARLY)
        lines.append(line | {"count": finished})
    return lines
