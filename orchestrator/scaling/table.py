"""The table that a fit reads, and how it is loaded from a file, a DataFrame or a sweep."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from orchestrator.config.expressions import where
from orchestrator.config.file import FitTable, load_config
from orchestrator.config.parents import whole_number
from orchestrator.model.errors import InputError, RowError, SweepError
from orchestrator.plan.fingerprint import CELL
from orchestrator.plan.rows import Plan
from orchestrator.results.columns import STALE, where_names
from orchestrator.results.entries import entries
from orchestrator.results.tables import table as results_table
from orchestrator.results.view import Entry
from orchestrator.sheet import Value, column_name, parse_value, read_sheet
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

if TYPE_CHECKING:
    from pandas import DataFrame


@runtime_checkable
class SweepLike(Protocol):
    """The part of `orchestrator.Sweep` that a fit and a report read."""

    @property
    def name(self) -> str: ...
    def results(self, *, write: bool) -> DataFrame: ...
    def curves(self) -> DataFrame: ...
    def attempts(self) -> DataFrame: ...
    def status(self) -> Any: ...


@runtime_checkable
class StoredSweep(SweepLike, Protocol):
    """A sweep with state on disk, which also gives each row its `Provenance`."""

    paths: Paths


Source: TypeAlias = "Table | SweepLike | DataFrame | PathLike[str] | str"


@dataclass(frozen=True)
class Provenance:
    """Where a row's loss came from, which the sweep's state knows and no column shows.

    `kept` maps each value that `submit --keep` changed to its old and new text. `feeds` maps each
    value to the columns that are derived from it. `scores` maps each column that a stage filled to
    the stage's status.
    """

    code: str | None = None
    kept: Mapping[str, tuple[str | None, str | None]] = field(default_factory=dict)
    feeds: Mapping[str, set[str]] = field(default_factory=dict)
    scores: Mapping[str, str] = field(default_factory=dict)
    is_trunk: bool = False  # Other rows branch from it, and it was not cooled down.


@dataclass(frozen=True, eq=False)
class Row:
    idx: int  # From the table's own idx column, or else its position from 0.
    values: dict[str, Value]  # The filled cells.
    line: int | None = None  # The line number, if the table is a file.
    provenance: Provenance = field(default_factory=Provenance)
    table: str | None = None  # Where it came from, if several tables were joined.

    def number(self, column: str | None) -> float | None:
        value = self.values.get(column or "")
        return float(value) if isinstance(value, int | float) else None

    def result(self, column: str) -> Value | None:
        """A value that `sweep` wrote. It is under `sweep_NAME` if the user has a column NAME."""
        return self.values.get(f"sweep_{column}", self.values.get(column))

    def flag(self, column: str) -> bool:
        return str(self.result(column)).lower() in ("true", "yes")


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[Row]
    options: FitTable = field(default_factory=FitTable)  # The `[fit]` of its config.
    warnings: tuple[str, ...] = ()

    def where(self, expression: str | None) -> Table:
        if expression is None:
            return self
        # In order of length, so that `sweep_NAME` takes the place of the user's NAME.
        ours = {name.removeprefix("sweep_"): name for name in sorted(self.columns, key=len)}
        matches = where(expression, {"idx", *self.columns, *where_names({}, ours)})

        def names(row: Row) -> dict[str, Any]:
            results = {name: row.values.get(column) for name, column in ours.items()}
            return where_names({"idx": row.idx, **row.values}, results)

        return replace(self, rows=[row for row in self.rows if matches(names(row))])

    @property
    def is_of_a_sweep(self) -> bool:
        """Whether it has the columns that `sweep` adds to a sheet or an export."""
        names = {name.removeprefix("sweep_") for name in self.columns}
        return names >= {"status", "attempts", "gpu_hours"}

    def filled(self, column: str) -> int:
        """How many rows have a number in this column."""
        return sum(row.number(column) is not None for row in self.rows)

    def best_filled(self, candidates: Iterable[str]) -> str | None:
        """The first of the candidates that hold the most numbers, if any holds one."""
        return max(filter(self.filled, candidates), key=self.filled, default=None)

    def numeric(self, header: str) -> str:
        """The name of a column of numbers that the user asked for."""
        name = column_name(header)
        if not self.filled(name):
            fault = f"`{name}` holds no numbers" if name in self.columns else f"no column `{name}`"
            raise InputError(f"{self.name}: {fault}. {self.choices()}")
        return name

    def choices(self) -> str:
        numeric = ", ".join(filter(self.filled, self.columns))
        return f"The columns of numbers are: {numeric or 'none'}."


def load(source: Source) -> Table:
    if isinstance(source, Table):
        return source
    if isinstance(source, str | PathLike):
        return _from_file(Path(source))
    if isinstance(source, StoredSweep):
        return _from_sweep(source)
    if isinstance(source, SweepLike):
        return _from_frame(source.results(write=False), source.name)
    return _from_frame(source, "the table")


def _from_file(path: Path) -> Table:
    is_workbook, encoding = path.suffix.lower() == ".xlsx", None
    with suppress(InputError):
        encoding = load_config(path).encoding
    sheet = read_sheet(path, load_config(path).tab if is_workbook else None, encoding=encoding)
    rows = [
        _row(position, {name: cell.value for name, cell in line.cells.items()}, line.number)
        for position, line in enumerate(sheet.lines)
    ]
    table = Table(path.name, [column.name for column in sheet.columns], rows)
    try:
        table = replace(table, options=load_config(path.expanduser()).fit)
    except InputError as error:
        table = replace(table, warnings=(f"No [fit] options were read: {error}",))
    if table.is_of_a_sweep:
        with suppress(InputError):  # The file can be fitted even if its sweep cannot be opened.
            return _with_stored_provenance(table, path.expanduser().resolve())
    return table


def _from_sweep(sweep: StoredSweep) -> Table:
    found = sweep.status()
    if found.plan is None:
        raise InputError(found.warnings[0])
    records = results_table(found.entries, found.plan)
    headers = list(records[0]) if records else []
    table = _from_cells(sweep.name, headers, [list(record.values()) for record in records])
    table = replace(table, options=found.plan.config.fit)
    return _with_provenance(table, sweep.paths, found.entries, found.plan)


def _with_stored_provenance(table: Table, sheet: Path) -> Table:
    """Only a sweep's own sheet has provenance: an export or a copy of it has none."""
    paths, plan = Paths.of_sheet(sheet), None
    state = load_state(paths)
    if state is None or ((own := paths.located(state.sheet)) != sheet and own.exists()):
        return table
    with suppress(SweepError):  # With a broken config, the runs' commits are still known.
        plan = Plan.load(sheet, state)
    return _with_provenance(table, paths, entries(paths, state, plan), plan)


def _with_provenance(
    table: Table, paths: Paths, views: Sequence[Entry], plan: Plan | None
) -> Table:
    feeds: dict[str, set[str]] = {}
    if plan:
        for column in (*plan.columns, *plan.config.values):
            for name in plan.values.reach([column]):
                feeds.setdefault(name, set()).add(column_name(column))
    # A stored branch still names its parent when the config is broken or its row is deleted.
    parents = {entry.report.parent.idx for entry in views if entry.report.parent}
    known = {}
    for entry in views:
        is_trunk = (bool(entry.branches) or entry.idx in parents) and not _has_cooldown(entry)
        known[entry.idx] = Provenance(is_trunk=is_trunk)
        if entry.run and entry.run.attempts:
            script = load_script(paths, entry.run.script)
            is_trunk = is_trunk and not (script.saves and script.saves.cooled)
            scores = {
                column: STALE if stage.report.stale else str(stage.report.status)
                for stage in entry.stages.values()
                for column in stage.metrics
            }
            # A value that only moved to another name is a renamed column, not an edit.
            renamed = {(None, then) for then, now in entry.kept.values() if now is None}
            kept = {k.removesuffix(CELL): v for k, v in entry.kept.items() if v not in renamed}
            known[entry.idx] = Provenance(
                entry.source.code(entry.run), kept, feeds, scores, is_trunk
            )
    rows = [replace(row, provenance=known.get(row.idx, row.provenance)) for row in table.rows]
    return replace(table, rows=rows)


def _has_cooldown(entry: Entry) -> bool:
    with suppress(RowError):  # `submit` reports a cooldown that is no number.
        return bool(entry.row and whole_number(entry.row.scope, "branch.cooldown"))
    return False


def _from_frame(frame: DataFrame, name: str) -> Table:
    lines = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return _from_cells(name, list(map(str, frame.columns)), lines)


def _from_cells(name: str, headers: list[str], lines: list[list[Any]]) -> Table:
    """If two headers give one name, as `eval/acc` and `eval_acc` do, the exact one wins."""
    places = {column_name(header): place for place, header in enumerate(headers)}
    places |= {header: place for place, header in enumerate(headers) if header in places}
    rows = [
        _row(position, {c: _value(cells[p]) for c, p in places.items() if cells[p] is not None})
        for position, cells in enumerate(lines)
    ]
    return Table(name, list(places), rows)


def _value(cell: object) -> Value:
    if isinstance(cell, int | float) and not isinstance(cell, bool) and math.isfinite(cell):
        return cell
    return parse_value(str(cell))


def _row(position: int, values: dict[str, Value], line: int | None = None) -> Row:
    row = Row(position, values, line)
    idx = row.result("idx")
    return replace(row, idx=int(idx)) if isinstance(idx, int | float) else row
