"""Telling what the user typed into the result columns from what write-back put there.

A cell is ours if we ever wrote it on that row, or if it came with the copy of a line of ours.
"""

from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache

from orchestrator.model.state import State, Status
from orchestrator.plan.rows import Plan
from orchestrator.results.columns import FIGURES, STALE
from orchestrator.sheet import Cell, Value, canonical
from orchestrator.store.paths import Paths
from orchestrator.store.written_cells import WrittenCells

Cells = dict[str, Cell]  # A line's cells in the result columns, by the name of the result.
Figures = Mapping[str, Value | None]

_WORDS = ("status", "reason")
_COMMON = (*_WORDS, "attempts", "step", "val_step")  # Many rows have the same.
_TELLING_DIGITS = 4  # A number of so many is not typed by chance as another row has it.


class UserCells:
    """`figures` has, by row, what its run measured, also if the row is stale."""

    def __init__(
        self, paths: Paths, state: State, plan: Plan, figures: Mapping[int, Figures]
    ) -> None:
        self.written, self._figures = WrittenCells(paths), figures
        ours = {name: c for name, c in state.columns.items() if c not in plan.inputs}
        self._lines = {
            row.idx: {name: cell for name, c in ours.items() if (cell := row.line.cells.get(c))}
            for row in plan.rows
        }
        if not self.written.exists:
            self._take_over(state)
        for idx, cells in self._lines.items():  # A spreadsheet saves a number as it shows it.
            own = figures.get(idx, {})
            self.remember(idx, {n: c.value for n, c in cells.items() if _rounds(c, own.get(n))})

    def remember(self, idx: int, cells: Figures) -> None:
        self.written.add(idx, ((n, _spelt(v)) for n, v in cells.items() if v is not None))

    @cached_property
    def typed(self) -> dict[int, Cells]:
        """By row."""
        return {idx: found for idx in self._lines if (found := self._typed_on(idx))}

    def is_behind(self, idx: int) -> bool:
        """Whether the row's line still shows figures from before those that its run has now."""
        own, typed = self._figures.get(idx, {}), self.typed.get(idx, {})
        shown = (each for each in self._lines[idx].items() if each[0] not in typed)
        return any(name in FIGURES and not _rounds(cell, own.get(name)) for name, cell in shown)

    def _typed_on(self, idx: int) -> Cells:
        cells = self._lines[idx]
        rows = {name: self.written.rows_with(name, _spelt(c.value)) for name, c in cells.items()}
        others = {name: each for name, each in rows.items() if idx not in each}
        if "status" in cells and cells["status"].text == Status.NEW:
            others.pop("status", None)
        copied = _copied(others, cells) if others else ()
        return {name: cells[name] for name in others if name not in copied}

    def _take_over(self, state: State) -> None:
        """Results that stand in the sheet from before any were remembered, or from another sweep.

        Write-back never wrote a figure without a count above 0 under `attempts`.
        """
        runs = state.runs_by_row()
        started = {idx for idx, history in runs.items() if any(run.attempts for run in history)}
        for idx, cells in self._lines.items():
            ours = {name: cell.value for name, cell in cells.items()}
            if "attempts" not in ours:  # The user may have deleted that column.
                is_all_ours = idx in started and "status" in ours
            else:
                is_all_ours = ours["attempts"] != 0 and (idx in started or not started)
            if is_all_ours:
                self.remember(idx, ours)
            elif idx in runs:
                marks = [name for name in ours if name.endswith((*_WORDS, "attempts", "imported"))]
                self.remember(idx, {name: ours[name] for name in marks if "attempts" in ours})
                self.remember(idx, {"status": STALE})


def _copied(rows: Mapping[str, Collection[int]], cells: Cells) -> Collection[str]:
    """Of cells that were not written on their own row, those that are another row's line."""
    figures = [name for name in rows if name not in _COMMON and not name.endswith("_status")]
    if all(rows.values()) and "attempts" in rows:
        return rows.keys()
    for name in (name for name in figures if name != "gpu_hours"):
        for source in rows[name]:
            alike = [each for each in rows if source in rows[each]]
            if _digits(cells[name]) >= _TELLING_DIGITS or len({*alike} - {*_WORDS}) > 1:
                return alike
    return ()


@lru_cache(maxsize=1 << 10, typed=True)  # Most cells are words and counts that many rows have.
def _spelt(value: Value) -> str:
    """With no more digits than a spreadsheet keeps."""
    return f"{value:.8g}" if isinstance(value, float) and abs(value) < 1e8 else canonical(value)


def _digits(cell: Cell) -> int:
    return len(canonical(cell.value).replace(".", "").strip("-0"))


def _rounds(cell: Cell, figure: Value | None) -> bool:
    """Whether the cell is the figure, perhaps with fewer digits."""
    if not (isinstance(figure, int | float) and isinstance(cell.value, int | float)):
        return False
    if cell.value == figure:
        return True
    decimals = len(canonical(cell.value).partition(".")[2])
    return decimals > 0 and abs(cell.value - figure) <= 0.5 / 10**decimals
