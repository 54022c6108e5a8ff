"""What goes into our columns of the sheet."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from orchestrator.plan.config import load_config
from orchestrator.plan.rows import Plan, typed_index
from orchestrator.records.state import State, Status
from orchestrator.results.columns import RESULTS, STATUSES, claim_columns
from orchestrator.results.rows import STALE, Entry, RowStatus, entries
from orchestrator.sheet import Delayed, Edits, Line, Sheet, Value, column_name, write_back
from orchestrator.store.paths import Paths

UPLOAD_PATIENCE = 10 * 60


def write_results(
    paths: Paths, state: State, save: Callable[[State], None], known: Plan | None = None
) -> str | None:
    """Merge results into the sheet as it now is. Returns what the user should be told, if any."""
    sheet_path = paths.located(state.sheet)
    config = known.config if known else load_config(sheet_path)

    def merge(sheet: Sheet) -> Edits:
        nonlocal state
        plan = known if known and known.sheet == sheet else Plan(sheet, config, state)
        everything = entries(paths, state, plan)
        rows = [entry for entry in everything if entry.row]
        if len(rows) < len(everything) and _may_be_arriving(sheet):
            raise Delayed(f"{sheet.path} may be half-saved: it ends in the middle of a line.")
        cells = [result_cells(entry.report) for entry in rows]
        columns = claim_columns(
            state.columns, (name for each in cells for name in each), rows, plan
        )
        if columns != state.columns:
            # Before the sheet has them, or they would pass for the user's.
            save(state := replace(state, columns=columns))
        return _edits(rows, cells, state)

    written = write_back(sheet_path, merge, paths.backup(sheet_path))
    if written == sheet_path:
        return None
    return (
        f"{sheet_path.name} is protected or signed, or has a formula or merged cell where a result "
        f"belongs. So results go to {written.name}."
    )


def _may_be_arriving(sheet: Sheet) -> bool:
    return sheet.breaks_off and time.time() - sheet.path.stat().st_mtime < UPLOAD_PATIENCE


def result_cells(report: RowStatus) -> dict[str, Value | None]:
    if report.stale or report.status is Status.NEW:
        return dict.fromkeys(RESULTS) | {"status": STALE if report.stale else str(Status.NEW)}
    cells: dict[str, Value | None] = {name: getattr(report, name) for name in RESULTS}
    cells |= {"status": str(report.status), "reason": report.reason and str(report.reason)}
    cells["gpu_hours"] = 0 if report.gpu_hours == 0 else report.gpu_hours
    if report.val_is_old and report.status is not Status.RUNNING:
        cells["val_step"] = report.val_step
    for metric, value in report.metrics.items():
        name = column_name(metric)
        taken = name in cells or name in ("idx", "val_step")
        cells[f"trainer_{name}" if taken else name] = int(value) if value % 1 == 0 else value
    return cells


def _edits(rows: Sequence[Entry], cells: Sequence[dict[str, Value | None]], state: State) -> Edits:
    edits: Edits = {}
    for entry, results in zip(rows, cells, strict=True):
        assert entry.row
        line = entry.row.line
        index: dict[str, Value | None] = {}
        if entry.runs or entry.idx in state.unstarted:
            index["idx"] = entry.idx
        elif typed_index(line) not in (None, entry.idx):  # A copied row. Only `submit` numbers it.
            index["idx"] = None
        ours = {column: results.get(name) for name, column in state.columns.items()}
        if not entry.runs and not _is_a_copy(line, state):  # What stands there was typed.
            ours = {column: value for column, value in ours.items() if column not in line.cells}
        edits[line.number] = index | ours
    return edits


def _is_a_copy(line: Line, state: State) -> bool:
    """Whether the line of a row that never ran came with another row's results."""
    status = line.cells.get(state.columns["status"])
    return status is not None and status.text != Status.NEW and status.text in STATUSES
