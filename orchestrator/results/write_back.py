"""Write-back: which columns of the sheet hold the results, and what goes into each cell."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatch

from msgspec.structs import replace

from orchestrator.config.file import load_config
from orchestrator.model.attempt import Reason
from orchestrator.model.state import State
from orchestrator.model.units import name_rows
from orchestrator.plan.rows import Plan, typed_index
from orchestrator.plan.staleness import with_settings_recorded
from orchestrator.results.columns import ORIGIN_COLUMNS, OUR_PREFIX, RESULTS, STATUSES, free_name
from orchestrator.results.entries import entries
from orchestrator.results.settled import SettledRows
from orchestrator.results.view import Entry
from orchestrator.sheet import Cell, Delayed, Edits, Line, Sheet, Value, canonical, write_back
from orchestrator.sheet.cells import most_columns
from orchestrator.store.paths import Paths

UPLOAD_SECONDS = 10 * 60  # For this long, a sheet that ends mid-line may still be uploading.
MOST_UNASKED, FEW = 24, 8  # Of the metrics of the trainer, and of each stage.
_FILLED_AT_MOST = 0.9  # Of the columns that can be read. The rest is left for the user's.
_OUR_WORDS: dict[str, set[str]] = {"status": STATUSES, "reason": set(Reason)}


def write_results(
    paths: Paths, state: State, save: Callable[[State], None], known: Plan | None = None
) -> str | None:
    """Merge results into the sheet as it now is. Returns what the user should be told, if any."""
    sheet_path = paths.located(state.sheet)
    config = known.config if known else load_config(sheet_path)
    moved: list[int] = []
    inputs = {"command"}

    def merge(sheet: Sheet) -> Edits:
        nonlocal state, moved
        moved, settled = [], SettledRows(paths, sheet, config, state)
        if not known and (rest := settled.plan_the_rest()):
            plan, rows = rest
            inputs.update(plan.inputs)
            edits = {
                e.row.line.number: _line_edits(e, e.sheet_cells(), state) for e in rows if e.row
            }
            _remember(rows, edits, state)
            settled.save(_unsettled(rows, edits))
            return edits
        plan = known if known and known.sheet == sheet else Plan(sheet, config, state)
        inputs.update(plan.inputs)
        if (recorded := with_settings_recorded(state, plan)) != state:
            save(state := recorded)
        everything = entries(paths, state, plan)
        rows = [entry for entry in everything if entry.row]
        if len(rows) < len(everything) and _may_be_uploading(sheet):
            raise Delayed(f"{sheet.path} may be half-saved: it ends in the middle of a line.")
        cells = [entry.sheet_cells() for entry in rows]
        columns = _claim_columns(
            state.columns, _worth_a_column(rows, cells, state, plan), rows, plan
        )
        if has_new_columns := columns != state.columns:
            # Record new columns before writing them, or after a crash they would seem the user's.
            save(state := replace(state, columns=columns))
            rows = [entry for entry in entries(paths, state, plan) if entry.row]
        asked = {OUR_PREFIX + name for name in ORIGIN_COLUMNS} & {
            each.name for each in sheet.columns
        }
        asked -= {*plan.inputs, *state.columns.values()}
        edits = {}
        for entry, results in zip(rows, cells, strict=True):
            assert entry.row
            if aside := _moved_aside(entry, results, state, plan):
                moved.append(entry.idx)
            edits[entry.row.line.number] = _line_edits(entry, results, state) | aside
            if asked:
                edits[entry.row.line.number] |= _provenance_edits(entry, asked)
        _remember(rows, edits, state)
        # What is asked for, such as the last checkpoint, may change while the run does not.
        if not (has_new_columns or asked) and settled.note_the_whole(plan, rows):
            settled.save(_unsettled(rows, edits))
        return edits

    backup = paths.backup(sheet_path)
    written = write_back(sheet_path, merge, backup, config.tab, config.encoding, inputs=inputs)
    if written != sheet_path:
        return (
            f"{sheet_path.name} is protected or signed, has a formula or merged cell where a "
            "result belongs, has a setting whose formula may read a result, has characters that "
            "its encoding would change, or would grow too large to read. "
            f"So results go to {written.name}."
        )
    if moved:
        return (
            f"You had typed results for {name_rows(moved)}. Each moves to a column typed_NAME "
            "when the run needs its cell."
        )
    return None


def _may_be_uploading(sheet: Sheet) -> bool:
    return sheet.breaks_off and time.time() - sheet.path.stat().st_mtime < UPLOAD_SECONDS


def _line_edits(
    entry: Entry, results: dict[str, Value | None], state: State
) -> dict[str, Value | None]:
    assert entry.row
    index: dict[str, Value | None] = {}
    if entry.runs or entry.idx in state.unstarted:
        index["idx"] = entry.idx
    elif typed_index(entry.row.line) not in (None, entry.idx):
        index["idx"] = None  # A copied row has its original's index. `submit` gives it its own.
    typed = entry.typed_in_place
    return index | {c: results.get(name) for name, c in state.columns.items() if name not in typed}


def _unsettled(rows: Sequence[Entry], edits: Edits) -> set[int]:
    """The rows whose lines do not yet show what the edits ask for."""

    def shows(line: Line, column: str, value: Value | None) -> bool:
        cell = line.cells.get(column)
        return value is None if cell is None else cell.value == value or _holds(cell, value)

    lines = {entry.idx: entry.row.line for entry in rows if entry.row}
    return {
        idx
        for idx, line in lines.items()
        if not all(shows(line, column, value) for column, value in edits[line.number].items())
    }


def _provenance_edits(entry: Entry, columns: set[str]) -> dict[str, Value | None]:
    """A header such as `sweep_code` asks for that column."""
    found = entry.origin([column.removeprefix(OUR_PREFIX) for column in columns])
    is_stale = entry.report.stale
    return {OUR_PREFIX + name: None if is_stale else t and str(t) for name, t in found.items()}


def _remember(rows: Sequence[Entry], edits: Edits, state: State) -> None:
    if cells := rows[0].shared.user_cells if rows else None:
        for entry in rows:
            line = edits[entry.row.line.number] if entry.row else {}
            cells.remember(entry.idx, {n: line[c] for n, c in state.columns.items() if c in line})
        cells.written.save()


def _worth_a_column(
    rows: Sequence[Entry], cells: Sequence[Mapping[str, object]], state: State, plan: Plan
) -> list[str]:
    """The results that the sheet is to have. Of very many metrics or scores, it gets a few."""
    by_stage: dict[str, dict[str, None]] = {}
    for each in (each for entry in rows for each in entry.with_stages):
        by_stage.setdefault(each.stage, {}).update(dict.fromkeys(each.metrics))
    patterns, left_out = plan.config.write_back, set[str]()
    for names in by_stage.values():
        if patterns is not None:
            left_out |= {n for n in names if not any(fnmatch(n, each) for each in patterns)}
        elif len(names) > MOST_UNASKED:
            left_out.update(sorted(names, key=lambda n: (n not in state.columns, _rank(n)))[FEW:])
    names = dict.fromkeys(name for each in cells for name in each if name not in left_out)
    # The state's columns come back too if the sheet lacks them, as an older copy of it does.
    width = len({"idx", *(column.name for column in plan.sheet.columns), *state.columns.values()})
    room = int(most_columns(len(plan.sheet.lines)) * _FILLED_AT_MOST) - width
    new = [name for name in names if name not in state.columns]
    fitting = [name for place, name in enumerate(new) if place < room or name in RESULTS]
    return [name for name in names if name in state.columns] + fitting


def _rank(name: str) -> tuple[bool, bool, int]:
    """Means come first and standard errors last. A group of tasks has a shorter name than each."""
    words = set(name.split("_"))
    return "stderr" in words, words.isdisjoint({"avg", "average", "mean", "overall"}), len(words)


def _moved_aside(
    entry: Entry, results: dict[str, Value | None], state: State, plan: Plan
) -> dict[str, Value | None]:
    """What was typed goes to `typed_NAME` when its run needs the cell."""
    assert entry.row
    displaced = {
        name: cell
        for name, cell in entry.typed.items()
        if name not in entry.typed_in_place and not _holds(cell, results.get(name))
    }
    if not displaced:
        return {}
    taken = {*entry.row.line.cells, *plan.inputs, *state.columns.values()}
    return {
        free_name(f"typed_{name}", taken, "typed_"): cell.value for name, cell in displaced.items()
    }


def _holds(cell: Cell, value: Value | None) -> bool:
    return value is not None and canonical(cell.value) == canonical(value)


def _claim_columns(
    known: dict[str, str], names: Iterable[str], rows: Sequence[Entry], plan: Plan
) -> dict[str, str]:
    """A column for each result: its own name if that is free or empty, else `sweep_NAME`."""
    columns = _still_ours(known, rows, plan)
    unclaimed = [name for name in dict.fromkeys(names) if name not in columns]
    if not unclaimed:
        return columns
    taken = {name for line in plan.sheet.lines for name in line.cells}
    taken |= {*plan.inputs, "command", *columns.values()}
    for name in unclaimed:
        columns[name] = free_name(name, taken)
        taken.add(columns[name])
    return columns


def _still_ours(known: dict[str, str], rows: Sequence[Entry], plan: Plan) -> dict[str, str]:
    """The result columns, less any that a script now reads or that holds the user's data."""
    ran = [entry.row.line for entry in rows if entry.row and entry.runs]
    unrun = [entry.row.line for entry in rows if entry.row and not entry.runs]
    lines = ran + unrun
    was_written = _texts(lines, "idx") or _texts(lines, known.get("status", "")) & STATUSES

    def holds_theirs(name: str, column: str) -> bool:
        if not was_written:
            return bool(_texts(lines, column))
        if name in _OUR_WORDS:
            texts = _texts(lines, column)
            return bool(texts) and texts.isdisjoint(_OUR_WORDS[name])
        # The user may start to set a value, such as `lr`, that so far was a metric. Its column then
        # has a value on an unrun row that no row which ran has, so it was not copied from one.
        typed = set() if name in (*RESULTS, "val_step") else _texts(unrun, column)
        return bool(typed and typed - _texts(ran, column))

    return {n: c for n, c in known.items() if c not in plan.inputs and not holds_theirs(n, c)}


def columns_of_another_sweep(sheet: Sheet) -> dict[str, str]:
    """The result columns of a sheet that some sweep has filled in. Empty if none has."""
    present = {column.name for column in sheet.columns}
    found = {n: c for n in RESULTS for c in (n, OUR_PREFIX + n) if c in present}
    if "status" not in found or len(found) + ("idx" in present) < 5:  # Some may have been deleted.
        return {}
    return found if _texts(sheet.lines, found["status"]) & STATUSES else {}


def _texts(lines: Iterable[Line], column: str) -> set[str]:
    return {cell.text for line in lines if (cell := line.cells.get(column))}
