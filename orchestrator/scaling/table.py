"""A file, a DataFrame or a sweep's results, as rows of values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from orchestrator.records.errors import InputError
from orchestrator.sheet import Value, column_name, parse_value, read_sheet

if TYPE_CHECKING:
    from pandas import DataFrame


@runtime_checkable
class Sweep(Protocol):
    """As much of `orchestrator.Sweep` as a fit and a report read."""

    @property
    def name(self) -> str: ...
    def results(self, *, write: bool) -> DataFrame: ...
    def curves(self) -> DataFrame: ...
    def attempts(self) -> DataFrame: ...
    def status(self) -> Any: ...


Source: TypeAlias = "Table | Sweep | DataFrame | PathLike[str] | str"


@dataclass(frozen=True, eq=False)
class Row:
    idx: int  # From the table's own idx column, or else its position from 0.
    values: dict[str, Value]  # The filled cells.
    line: int | None = None  # In its file.

    def number(self, column: str | None) -> float | None:
        value = self.values.get(column or "")
        return float(value) if isinstance(value, int | float) else None

    def ours(self, column: str) -> Value | None:
        """A result, which is `sweep_NAME` in a sheet whose user had a column of that name."""
        return self.values.get(f"sweep_{column}", self.values.get(column))

    def flag(self, column: str) -> bool:
        return str(self.ours(column)).lower() == "true"


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[Row]

    def where(self, expression: str | None) -> Table:
        if expression is None:
            return self
        from orchestrator.plan.expressions import where

        matches = where(expression, {"idx", *self.columns})
        return replace(self, rows=[r for r in self.rows if matches({"idx": r.idx, **r.values})])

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
    if isinstance(source, Sweep):
        return _from_frame(source.results(write=False), source.name)
    return _from_frame(source, "the table")


def _from_file(path: Path) -> Table:
    sheet = read_sheet(path)
    rows = [
        _row(position, {name: cell.value for name, cell in line.cells.items()}, line.number)
        for position, line in enumerate(sheet.lines)
    ]
    return Table(path.name, [column.name for column in sheet.columns], rows)


def _from_frame(frame: DataFrame, name: str) -> Table:
    columns = [column_name(str(header)) for header in frame.columns]
    records = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    rows = [
        _row(position, {c: _value(v) for c, v in zip(columns, cells, strict=True) if v is not None})
        for position, cells in enumerate(records)
    ]
    return Table(name, list(dict.fromkeys(columns)), rows)


def _value(cell: object) -> Value:
    if isinstance(cell, int | float) and not isinstance(cell, bool) and math.isfinite(cell):
        return cell
    return parse_value(str(cell))


def _row(position: int, values: dict[str, Value], line: int | None = None) -> Row:
    row = Row(position, values, line)
    idx = row.ours("idx")
    return replace(row, idx=int(idx)) if isinstance(idx, int | float) else row
