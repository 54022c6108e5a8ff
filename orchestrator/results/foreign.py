"""Guessing a file or a DataFrame into a typed table, once, as it is read.

It may be an export or a copy of a sheet, and then has the columns that `sweep` wrote.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.file import Config, load_config
from orchestrator.model.attempt import Progress
from orchestrator.model.errors import InputError
from orchestrator.model.state import Status
from orchestrator.model.vocabulary import FLAGS_OF_SUCCESS, STATUS_COLUMNS, Outcome, outcome_of
from orchestrator.results.columns import TRUNK, headers_of_ours
from orchestrator.results.table import (
    ENDED_EARLY,
    STALE,
    VALIDATED_EARLY,
    Completion,
    Result,
    Table,
)
from orchestrator.sheet import Cell, Value, column_name, parse_value, read_sheet

if TYPE_CHECKING:
    from pandas import DataFrame

Cells = dict[str, Value]

_BEFORE_A_RUN = (Status.NEW, Status.WAITING, Status.QUEUED)


def table_of_file(path: Path) -> Table:
    try:
        config, warnings = load_config(path.expanduser()), []
    except InputError as error:
        if path.suffix.lower() == ".xlsx":  # The config may name its tab.
            raise
        config, warnings = Config(), [f"No [fit] options were read: {error}"]
    sheet = read_sheet(path, config.tab, encoding=config.encoding)
    lines = [{name: _read(cell) for name, cell in line.cells.items()} for line in sheet.lines]
    numbers = [line.number for line in sheet.lines]
    table = _Guess([column.name for column in sheet.columns], lines).table(path.name, numbers)
    return replace(table, options=config.fit, warnings=tuple(warnings))


def table_of_frame(frame: DataFrame, name: str) -> Table:
    """If two headers give one name, as `eval/acc` and `eval_acc` do, the exact one wins."""
    headers = list(map(str, frame.columns))
    places = {column_name(header): place for place, header in enumerate(headers)}
    places |= {header: place for place, header in enumerate(headers) if header in places}
    lines = [
        {column: _value(cells[p]) for column, p in places.items() if cells[p] is not None}
        for cells in frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    ]
    return _Guess(list(places), lines).table(name, [None] * len(lines))


class _Guess:
    def __init__(self, columns: list[str], lines: Sequence[Cells]) -> None:
        self._columns, self._lines = columns, lines
        self._ours = headers_of_ours(columns)
        self._is_of_a_sweep = self._ours.keys() >= {"status", "attempts", "gpu_hours"}
        names: tuple[str, ...] = (*STATUS_COLUMNS, *FLAGS_OF_SUCCESS)
        if not self._is_of_a_sweep:
            names = tuple(self._ours.get(name, name) for name in names)
        self._status_columns = list(filter(self._is_a_status, names))
        # If some rows are marked as done, a row with no mark is unfinished. If none is, the table
        # marks only its failures.
        self._marks_success = not self._is_of_a_sweep and any(
            outcome_of(line[name]) is Outcome.FINISHED
            for line in lines
            for name in self._status_columns
            if name in line
        )
        stages = (name.removesuffix("status") for name in self._ours if name.endswith("_status"))
        self._scores = {
            f"{stage}status": [c for c in columns if c.startswith(stage) and c != f"{stage}status"]
            for stage in (stages if self._is_of_a_sweep else ())
        }
        self._parents = {line.get("parent") for line in lines} - {None}

    def table(self, name: str, numbers: Sequence[int | None]) -> Table:
        lines = enumerate(zip(self._lines, numbers, strict=True))
        rows = [self._result(position, cells, number) for position, (cells, number) in lines]
        return Table(name, self._columns, rows, self._ours)

    def _is_a_status(self, column: str) -> bool:
        """Whether it says how runs ended. A column `success` of rates does not."""
        values = {line[column] for line in self._lines if column in line}
        return bool(values) and all(isinstance(v, str) or v in (0, 1) for v in values)

    def _result(self, position: int, cells: Cells, number: int | None) -> Result:
        results = {name: cells[header] for name, header in self._ours.items() if header in cells}
        has_run = not self._is_of_a_sweep or bool(results.get("attempts"))
        twins = (name for name, header in self._ours.items() if header != name and name in cells)
        typed = frozenset(twins if has_run else cells) if self._is_of_a_sweep else frozenset()
        # `design --cooldowns` writes these columns.
        is_designed = cells.get("cooldown_steps") == 0 and cells.get("name") in self._parents
        idx = results.get("idx")
        return Result(
            idx=int(idx) if isinstance(idx, int | float) else position,
            values=cells,
            results=results,
            completion=self._completion(cells, results, has_run),
            unfinished_columns=self._unfinished_columns(results, typed),
            typed=typed,
            is_trunk=_is_set(results.get(TRUNK)) or is_designed,
            line=number,
        )

    def _completion(self, cells: Cells, results: Cells, has_run: bool) -> Completion | None:
        if _is_set(results.get("stale")):
            return STALE
        said = {name: cells[name] for name in self._status_columns if name in cells}
        if self._is_of_a_sweep and (has_run or results.get("status") not in _BEFORE_A_RUN):
            said = {"status": results["status"]} if "status" in results else {}
        elif self._is_of_a_sweep:
            said.pop(self._ours["status"], None)
        words = [_as_status(name, value) for name, value in said.items()]
        completions = [Completion.of(each, results.get("reason")) for each in words]
        for completion in completions:
            if completion.outcome is not Outcome.FINISHED:
                return completion
        if _is_set(results.get("ended_early")):
            return ENDED_EARLY
        if not completions and self._marks_success:
            return Completion(Outcome.AWAITED, f"its `{self._status_columns[0]}` is empty")
        return next(iter(completions), None)

    def _unfinished_columns(
        self, results: Mapping[str, Any], typed: frozenset[str]
    ) -> dict[str, Completion]:
        unfinished: dict[str, Completion] = {}
        for name, columns in self._scores.items():
            if (status := results.get(name, Status.DONE)) != Status.DONE:
                unfinished |= {column: Completion.of_stage(status, column) for column in columns}
        step, val_step = results.get("step"), results.get("val_step")
        loss = self._ours.get("val_loss")
        are_known = isinstance(step, int) and isinstance(val_step, int)
        is_old = are_known and Progress(step=step, val_step=val_step).val_is_old
        if loss and loss not in typed and (is_old or _is_set(results.get("val_is_old"))):
            unfinished[loss] = VALIDATED_EARLY
        return unfinished


def _as_status(column: str, value: Value) -> str:
    """The cell as a status. A 1 under `done` is "done", but under `status` may be an exit code."""
    if column in FLAGS_OF_SUCCESS:
        return column if _is_set(value) else f"not {column}"
    return str(value)


def _is_set(value: object) -> bool:
    return value == 1 or (value is not None and outcome_of(value) is Outcome.FINISHED)


def _read(cell: Cell) -> Value:
    """A cell that cannot be read for sure stays text, so that no fit takes it for a number."""
    return cell.text if cell.problem else cell.value


def _value(cell: object) -> Value:
    if isinstance(cell, int | float) and not isinstance(cell, bool) and math.isfinite(cell):
        return cell
    return parse_value(str(cell))
