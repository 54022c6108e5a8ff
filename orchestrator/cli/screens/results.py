"""The results as a table."""

from collections.abc import Sequence

from orchestrator.api.overview import Overview
from orchestrator.cli.screens.telling import telling_by_name
from orchestrator.cli.screens.text import Column, clip, hours, loss, number, table, width_of
from orchestrator.results.naming import RESULTS, beside
from orchestrator.results.rows import Entry
from orchestrator.results.table import Record, own_columns

TELLING_ROOM = 20


def results_screen(overview: Overview, width: int) -> tuple[list[str], list[str]]:
    """The table's lines, and the names of the columns that it leaves out.

    It has the results, the columns that tell rows apart, and the trainer's metrics if they fit.
    """
    entries = [entry for entry in overview.entries if not entry.report.removed]
    theirs = own_columns(overview.plan) if overview.plan else []
    filled = _result_columns(entries, theirs)
    ours = {name: filled[name] for name in (*RESULTS, "val_step") if name in filled}
    first = Column("idx", [str(entry.idx) for entry in entries], right=True)
    for spare in ["attempts", "step", "gpu_hours", *["train_loss"] * ("val_loss" in ours)]:
        if width_of([first, *ours.values()]) + TELLING_ROOM > width + 2:
            ours.pop(spare, None)
    telling = telling_by_name(overview.plan, entries, width + 2 - width_of([first, *ours.values()]))
    shown = [first, *telling.values(), *ours.values()]
    hidden = []
    for column in (column for name, column in filled.items() if name not in ours):
        if width_of([*shown, column]) <= width + 2:
            shown.append(column)
        else:
            hidden.append(column.header)
    return table(shown), hidden + [name for name in theirs if name not in telling]


def _result_columns(entries: Sequence[Entry], theirs: Sequence[str]) -> dict[str, Column]:
    """As the sheet has them, less those that say nothing, such as one attempt for every row."""
    results = [
        entry.sheet_cells() | {name: cell.value for name, cell in entry.standing.items()}
        for entry in entries
    ]
    names = dict.fromkeys(name for cells in results for name in cells)
    headers = beside(theirs, names)
    columns = {name: _column(headers[name], [each.get(name) for each in results]) for name in names}
    dull = {"attempts": {"", "0", "1"}, "gpu_hours": {"", "0"}}
    return {n: c for n, c in columns.items() if not set(c.cells) <= dull.get(n, {""})}


def records_screen(records: Sequence[Record]) -> list[str]:
    names = records[0] if records else ()
    return table([_column(name, [record[name] for record in records]) for name in names])


def _column(name: str, values: Sequence[object]) -> Column:
    def spell(value: object) -> str:
        if isinstance(value, float) and "loss" in name:
            return loss(value)
        return hours(value) if isinstance(value, float) and name == "gpu_hours" else number(value)

    numeric = not any(isinstance(value, str) for value in values)
    return Column(name, [clip(spell(value), 40) for value in values], right=numeric)
