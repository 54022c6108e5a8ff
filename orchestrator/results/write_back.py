"""Which columns of the sheet are ours, and what goes in them."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from orchestrator.plan.config import RESOURCE_NAMES, load_config
from orchestrator.plan.rows import Plan, typed_index
from orchestrator.records.state import State, Status
from orchestrator.results.rows import STALE, Entry, RowStatus, entries
from orchestrator.sheet import Edits, Sheet, Value, column_name, write_back
from orchestrator.store.paths import Paths

RESULTS = ("status", "reason", "attempts", "step", "train_loss", "val_loss", "gpu_hours")


def write_results(
    paths: Paths, state: State, save: Callable[[State], None], known: Plan | None = None
) -> str | None:
    """Merge results into the sheet as it now is. Returns what the user should be told, if any."""
    sheet_path = paths.located(state.sheet)
    config = known.config if known else load_config(sheet_path)

    def merge(sheet: Sheet) -> Edits:
        nonlocal state
        plan = known if known and known.sheet == sheet else Plan(sheet, config, state)
        rows = [entry for entry in entries(paths, state, plan) if entry.row]
        cells = [result_cells(entry.report) for entry in rows]
        columns = claim_columns(state.columns, (name for each in cells for name in each), plan)
        if columns != state.columns:
            # Before the sheet has them, or they would pass for the user's.
            save(state := replace(state, columns=columns))
        return _edits(rows, cells, state)

    written = write_back(sheet_path, merge, paths.backup(sheet_path))
    if written == sheet_path:
        return None
    return f"{sheet_path.name} cannot be changed without harm, so results go to {written.name}."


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


def claim_columns(ours: dict[str, str], names: Iterable[str], plan: Plan) -> dict[str, str]:
    """A column for each result: its own name if that is free or empty, else `sweep_NAME`."""
    unclaimed = [name for name in dict.fromkeys(names) if name not in ours]
    if not unclaimed:
        return ours
    taken = {name for line in plan.sheet.lines for name in line.cells}
    taken |= {*plan.values.reach(plan.reads), *RESOURCE_NAMES, "command", *ours.values()}
    columns = dict(ours)
    for name in unclaimed:
        column = name
        while column in taken:
            column = f"sweep_{column}"
        columns[name] = column
        taken.add(column)
    return columns


def columns_of_another_sweep(sheet: Sheet) -> dict[str, str]:
    """Our columns in a sheet that has been written to before; empty if it has not."""
    present = {column.name for column in sheet.columns}
    found = {n: c for n in RESULTS for c in (n, f"sweep_{n}") if c in present}
    if "status" not in found or len(found) + ("idx" in present) < 5:  # Some may have been deleted.
        return {}
    statuses = {cell.text for line in sheet.lines if (cell := line.cells.get(found["status"]))}
    return found if statuses & {*Status, STALE} else {}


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
        edits[line.number] = index | {col: results.get(name) for name, col in state.columns.items()}
    return edits
