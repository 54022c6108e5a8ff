"""The page's table of rows."""

from collections import Counter
from dataclasses import dataclass

from orchestrator.scaling.columns import Columns
from orchestrator.scaling.quantities import figures, scientific
from orchestrator.scaling.runs import Excluded
from orchestrator.scaling.table import Row, Table
from orchestrator.sheet import Value

STATUSES = ("done", "running", "queued", "waiting", "new", "stale", "cancelled", "failed")

_SAID_ELSEWHERE = {"idx", "sweep_idx", "stale", "val_is_old"}


@dataclass(frozen=True)
class Entry:
    text: str
    number: float | None = None  # What it sorts by.
    hint: str = ""


@dataclass(frozen=True)
class Listing:
    header: list[str]
    numeric: list[bool]
    lines: list[tuple[int, list[Entry]]]  # With the row's index.


def tally(table: Table) -> dict[str, int]:
    """Rows by status, in the order that a progress bar shows them."""
    counts = Counter(filter(None, map(_status, table.rows)))
    return {s: counts[s] for s in (*STATUSES, *sorted(set(counts) - set(STATUSES))) if counts[s]}


def listing(table: Table, columns: Columns | None, excluded: list[Excluded] | None) -> Listing:
    """What a reader looks for first comes first. `excluded` is None where there is no fit."""
    first: list[str | None] = ["status", "sweep_status", "reason", "sweep_reason"]
    if columns:
        first += [columns.loss, columns.other_loss, columns.params, columns.tokens, columns.flops]
    filled = {name for row in table.rows for name in row.values} - _SAID_ELSEWHERE
    names = [name for name in dict.fromkeys([*first, *table.columns]) if name and name in filled]
    left_out = {e.row: Entry(e.reason, hint=e.detail) for e in excluded or []}

    def entries(row: Row) -> list[Entry]:
        in_fit = [] if excluded is None else [left_out.get(row, Entry("used"))]
        return [Entry(str(row.idx), row.idx), *in_fit, *(_cell(row, name) for name in names)]

    lead = {"idx": True} if excluded is None else {"idx": True, "in the fit": False}
    return Listing(
        header=[*lead, *names],
        numeric=[*lead.values(), *(table.filled(name) > 0 for name in names)],
        lines=[(row.idx, entries(row)) for row in table.rows],
    )


def _status(row: Row) -> str | None:
    status = "stale" if row.flag("stale") else row.ours("status")
    return None if status is None else str(status)


def _cell(row: Row, name: str) -> Entry:
    value = _status(row) if name == "status" and row.flag("stale") else row.values.get(name)
    return Entry("" if value is None else _spell(value), row.number(name))


def _spell(value: Value) -> str:
    if type(value) not in (int, float) or isinstance(value, str):
        return str(value)  # Text, or a number such as 1.3B whose spelling is kept.
    if abs(value) >= 1e15:
        return scientific(value, 3)
    if abs(value) >= 1e4:
        return f"{value:,.0f}"
    is_as_typed = float(f"{value:.6g}") == value
    return f"{value:,g}" if is_as_typed or value < 0 else figures(value, 5)
