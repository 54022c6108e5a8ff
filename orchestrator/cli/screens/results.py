"""The results as a table."""

from collections.abc import Sequence

from orchestrator.api.overview import Overview
from orchestrator.cli.screens.telling import telling_columns
from orchestrator.cli.screens.text import Column, clip, hours, loss, number, table, width_of
from orchestrator.results.columns import RESULTS
from orchestrator.results.table import Record
from orchestrator.results.write_back import result_cells

TELLING_ROOM = 20


def results_screen(overview: Overview, width: int) -> list[str]:
    """The results, the columns that tell rows apart, and the trainer's metrics if they fit."""
    entries = [entry for entry in overview.entries if not entry.report.removed]
    results = [result_cells(entry.report) for entry in entries]
    names = dict.fromkeys(name for cells in results for name in cells)
    columns = {name: _column(name, [cells.get(name) for cells in results]) for name in names}
    if all(cell in ("", "1") for cell in columns.get("attempts", Column("", [])).cells):
        columns.pop("attempts", None)
    filled = [c for c in columns.values() if any(cell not in ("", "0") for cell in c.cells)]
    ours = [column for column in filled if column.header in (*RESULTS, "val_step")]
    first = Column("idx", [str(entry.idx) for entry in entries], right=True)
    spare = ["attempts", "step", "gpu_hours", *["train_loss"] * (columns.get("val_loss") in ours)]
    while spare and width_of([first, *ours]) + TELLING_ROOM > width + 2:
        ours = [column for column in ours if column.header != spare[0]]
        del spare[0]
    telling = telling_columns(overview.plan, entries, width + 2 - width_of([first, *ours]))
    shown = [first, *telling, *ours]
    for column in filled:
        fits = width_of([*shown, column]) <= width + 2
        if fits and column.header not in (each.header for each in shown):
            shown.append(column)
    return table(shown)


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
