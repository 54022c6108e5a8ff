"""Which columns of the sheet are ours."""

from collections.abc import Iterable, Sequence

from orchestrator.plan.rows import Plan
from orchestrator.records.progress import Reason
from orchestrator.results.naming import RESULTS, STATUSES, free_name
from orchestrator.results.rows import Entry
from orchestrator.sheet import Line, Sheet

_OUR_WORDS: dict[str, set[str]] = {"status": STATUSES, "reason": set(Reason)}


def claim_columns(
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
    """A column is given up once a script reads it, or it holds what we cannot have written."""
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
        # A user may come to vary what the trainer reports. A row's copy brings only known values.
        typed = set() if name in (*RESULTS, "val_step") else _texts(unrun, column)
        return bool(typed and typed - _texts(ran, column))

    return {n: c for n, c in known.items() if c not in plan.inputs and not holds_theirs(n, c)}


def columns_of_another_sweep(sheet: Sheet) -> dict[str, str]:
    """Our columns in a sheet that has been written to before; empty if it has not."""
    present = {column.name for column in sheet.columns}
    found = {n: c for n in RESULTS for c in (n, f"sweep_{n}") if c in present}
    if "status" not in found or len(found) + ("idx" in present) < 5:  # Some may have been deleted.
        return {}
    return found if _texts(sheet.lines, found["status"]) & STATUSES else {}


def _texts(lines: Iterable[Line], column: str) -> set[str]:
    return {cell.text for line in lines if (cell := line.cells.get(column))}
