"""Tells the cells that a user typed into the result columns from those that we wrote there.

Write-back never writes a figure without a count above 0 under `attempts`. So the figures on a line
that lacks this count were typed, whatever has become of its row since.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from orchestrator.model.attempt import Reason
from orchestrator.model.state import Run, Status
from orchestrator.plan.rows import Plan
from orchestrator.results.columns import STALE, STATUSES
from orchestrator.sheet import Cell

Cells = dict[str, Cell]  # A line's cells in the result columns, by the name of the result.

# What write-back puts on a line whose row is new, is stale, or has had no attempt yet.
_NEW = {("status", str(Status.NEW))}
_NEW_OR_STALE = _NEW | {("status", STALE)}
_IMPORTED = {("status", str(Status.DONE)), ("imported", "yes")}
_BEFORE_AN_ATTEMPT = {
    ("attempts", "0"),
    *(("status", word) for word in STATUSES - {Status.DONE}),
    *(("reason", word) for word in Reason),
}


def typed_results(
    plan: Plan, columns: Mapping[str, str], runs: Mapping[int, Sequence[Run]], stages: Iterable[str]
) -> dict[int, Cells]:
    """By index, the typed cells of the rows that had not run when they were typed."""
    ours = {name: column for name, column in columns.items() if column not in plan.inputs}
    for stage in stages:  # A stage has a status before its row has an attempt.
        ours.pop(f"{stage}_status", None)
    if not any(column in row.line.cells for column in ours.values() for row in plan.rows):
        return {}
    started = {idx for idx, history in runs.items() if any(run.attempts for run in history)}
    lines = {
        row.idx: {name: cell for name, c in ours.items() if (cell := row.line.cells.get(c))}
        for row in plan.rows
    }
    counts_are_gone = not any("attempts" in cells for cells in lines.values())
    any_is_stale = any(_status(lines[idx]) == STALE for idx in runs.keys() & lines.keys())
    originals = defaultdict(list)
    for idx in runs.keys() & lines.keys():
        if idx in started or not _counts_attempts(lines[idx]):
            originals[_copy_key(lines[idx])].append(lines[idx])

    def typed(idx: int, cells: Cells) -> Cells:
        if "attempts" not in cells:
            if idx in started and counts_are_gone:  # The user deleted the `attempts` column.
                return {}
            return _without(cells, _NEW_OR_STALE if any_is_stale else _NEW)
        if idx in runs and not _counts_attempts(cells):
            cells = _without(cells, _IMPORTED) if any(run.imported for run in runs[idx]) else cells
            return _without(cells, _BEFORE_AN_ATTEMPT)
        # If no row has started, the counts came with a filled sheet given to `submit --new`.
        if idx in started or (idx in runs and not started):
            return {}
        return _less_what_was_copied(cells, originals[_copy_key(cells)])

    return {idx: found for idx, cells in lines.items() if (found := typed(idx, cells))}


def _without(cells: Cells, written: set[tuple[str, str]]) -> Cells:
    return {name: cell for name, cell in cells.items() if (name, cell.text) not in written}


def _status(cells: Cells) -> str | None:
    return cells["status"].text if "status" in cells else None


def _counts_attempts(cells: Cells) -> bool:
    return "attempts" in cells and cells["attempts"].value != 0


def _copy_key(cells: Cells) -> Hashable:
    """What a copied line shares with its original, and hardly any other line does."""
    return cells.get("attempts"), cells.get("gpu_hours")


def _less_what_was_copied(cells: Cells, originals: Sequence[Cells]) -> Cells:
    """The cells that did not come with copying a line. A copy has every figure of its original."""
    for original in originals:
        own = {name: cell for name, cell in cells.items() if original.get(name) != cell}
        if own.keys() <= {"status", "reason"}:
            return _without(own, _NEW)
    return cells
