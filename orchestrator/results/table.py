"""The one typed table of results, which `--where`, the sheet, exports, fits and the report read.

A sweep's is made from its entries. `foreign.py` guesses any other table into the same form, once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import asdict

from orchestrator.config.expressions import where
from orchestrator.config.file import RESOURCE_NAMES, FitTable
from orchestrator.config.values import defined
from orchestrator.model.errors import InputError
from orchestrator.model.state import ENDED, Status
from orchestrator.model.vocabulary import STATUS_COLUMNS, Outcome, outcome_of
from orchestrator.plan.fingerprint import CELL
from orchestrator.plan.rows import Plan
from orchestrator.render.study import Row
from orchestrator.results.columns import ORIGIN_COLUMNS, TRUNK, result_headers, where_names
from orchestrator.results.view import Entry
from orchestrator.sheet import Spelling, Value, column_name
from orchestrator.sheet.values import AsTyped

# `--where` leaves these names of a row's status to the sheet's columns.
_NESTED = ("parent", "stages", "halved", "pause", "forecast", "lost_steps")


class Completion(NamedTuple):
    """Whether the run behind a figure trained to its end. If it did not, `why` tells the user."""

    outcome: Outcome
    why: str = ""

    @classmethod
    def of(cls, status: object, reason: object = None) -> Completion:
        said = f"{status} ({reason})" if reason else str(status)
        is_decisive = reason and outcome_of(reason) in (Outcome.DIVERGED, Outcome.PRUNED)
        outcome = outcome_of(reason if is_decisive else status)
        return _USUAL.get(outcome) or cls(outcome, said.lower())

    @classmethod
    def of_stage(cls, status: object, column: str) -> Completion:
        outcome = outcome_of(status)
        said = "was edited since it ran" if outcome is Outcome.STALE else f"is {status}"
        return cls(outcome, f"the stage behind `{column}` {said}")


FINISHED = Completion(Outcome.FINISHED)
STALE = Completion(Outcome.STALE, "edited since it ran")
ENDED_EARLY = Completion(Outcome.ENDED_EARLY, "did not train all its tokens")
VALIDATED_EARLY = Completion(Outcome.VALIDATED_EARLY, "last validated long before its end")
_USUAL = {
    each.outcome: each
    for each in (FINISHED, STALE, Completion(Outcome.DIVERGED, "its loss blew up"))
}


@dataclass(frozen=True, eq=False)
class Result:
    """One row of a table."""

    idx: int  # From the table's own idx column, or else its position from 0.
    values: dict[str, Value]  # The filled cells, by header.
    results: Mapping[str, Any] = field(default_factory=dict)  # What `sweep` wrote, by name.
    completion: Completion | None = None  # None if the row has no status.
    # The columns whose figures are not final although the run is, such as a failed stage's scores.
    unfinished_columns: Mapping[str, Completion] = field(default_factory=dict)
    typed: frozenset[str] = frozenset()  # A sweep's columns whose figures it did not measure.
    is_trunk: bool = False  # Other rows branch from it, and it was not cooled down.
    line: int | None = None  # The line number, if the table is a file.
    table: str | None = None  # Where it came from, if several tables were joined.
    entry: Entry | None = None  # In a sweep.

    def number(self, column: str | None) -> float | None:
        value = self.values.get(column or "")
        return float(value) if isinstance(value, int | float) else None

    def completion_in(self, column: str) -> Completion:
        if self.completion and self.completion != FINISHED:
            return self.completion
        if column in self.unfinished_columns:
            return self.unfinished_columns[column]
        value = self.values.get(column)
        outcome = outcome_of(value) if isinstance(value, str) else None
        if outcome is Outcome.DIVERGED:
            return Completion(outcome, "its loss is not finite")
        if outcome in (Outcome.PRUNED, Outcome.AWAITED):  # The word was typed in the loss's place.
            return Completion(outcome, str(value))
        if value is None and self.completion is None:
            return Completion(Outcome.AWAITED, str(self.results.get("status") or f"no `{column}`"))
        return FINISHED

    @property
    def status(self) -> str | None:
        """The status that screens show, which is `stale` for an edited row."""
        status = "stale" if self.completion == STALE else self.results.get("status")
        return None if status is None else str(status)

    def where_names(self) -> dict[str, Any]:
        """NAME is the user's cell if that is filled, and `sweep_NAME` is always ours."""
        if self.entry is None:
            return where_names({"idx": self.idx, **self.values}, self.results)
        row, report = self.entry.row, asdict(self.entry.report)
        status = {name: value for name, value in report.items() if name not in _NESTED}
        theirs = defined(row.scope) if row else {}
        return self.values | where_names(theirs, status | dict(self.results))


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[Result]
    ours: Mapping[str, str] = field(default_factory=dict)  # The header of each result of `sweep`.
    # The columns that are given to the trainer, where that is known. `tuning` is not among them.
    settings: frozenset[str] | None = None
    # For each derived column, the names that it is made from.
    sources: Mapping[str, frozenset[str]] = field(default_factory=dict)
    options: FitTable = field(default_factory=FitTable)  # The `[fit]` of its config.
    warnings: tuple[str, ...] = ()

    def where(self, expression: str | None) -> Table:
        if not expression:
            return self
        names = [row.where_names() for row in self.rows]
        scope = next((r.entry.row.scope for r in self.rows if r.entry and r.entry.row), {})
        known = {"idx", *self.columns, *scope, *where_names({}, self.ours)}.union(*names)
        passes = where(expression, known)
        return replace(self, rows=[r for r, n in zip(self.rows, names, strict=True) if passes(n)])

    def twin(self, column: str) -> str | None:
        """Our column for the result that the user has a column of too, or the other way round."""
        twin = self.ours.get(column) or self.result_names.get(column)
        return twin if twin != column and twin in self.columns else None

    @cached_property
    def result_names(self) -> dict[str, str]:
        """The name of each result of `sweep`, by its header."""
        return {header: name for name, header in self.ours.items()}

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
        def is_boolean(name: str) -> bool:
            return any(isinstance(row.values.get(name), bool) for row in self.rows)

        numeric = [name for name in self.columns if self.filled(name) and not is_boolean(name)]
        listed = ", ".join(numeric[:40]) + (", and more" if len(numeric) > 40 else "")
        return f"The columns of numbers are: {listed or 'none'}."


def table_of(entries: Sequence[Entry], plan: Plan | None, origins: Iterable[str] = ()) -> Table:
    """A sweep's table. Of ORIGIN_COLUMNS it has only `origins`, since they read the disk."""
    theirs = user_columns(plan) if plan else []
    origins = [name for name in ORIGIN_COLUMNS if name in origins]
    results = [entry.results() for entry in entries]
    parents = {entry.report.parent.idx for entry in entries if entry.report.parent}
    for entry, found in zip(entries, results, strict=True):
        if (entry.branches or entry.idx in parents) and not entry.is_cooled:
            found[TRUNK] = True
    names = dict.fromkeys(name for found in results for name in found)
    ours = result_headers(theirs, [*names, *(name for name in origins if name not in names)])
    rows = []
    for entry, found in zip(entries, results, strict=True):
        found = entry.origin(origins) | found if origins else found
        rows.append(_result_of(entry, found, theirs, ours))
    table = Table(
        plan.sheet.path.stem if plan else "", ["idx", *theirs, *ours.values()], rows, ours
    )
    if plan is None:
        return table
    given = {name for entry in entries if entry.match for name in _settings_of(entry)}
    derived = (name for name in theirs if name in plan.values.formulas)
    sources = {name: frozenset(plan.values.reach([name]) - {name}) for name in derived}
    settings = frozenset(given).intersection(theirs)
    return replace(table, settings=settings, sources=sources, options=plan.config.fit)


def user_columns(plan: Plan) -> list[str]:
    """The user's columns that hold something, and what [values] adds to them."""
    filled = {name for row in plan.rows for name in row.cells}
    formulas = plan.values.formulas
    values = (
        name
        for name in plan.config.values
        if formulas[name].reads or isinstance(formulas[name].definition, str | int | float)
    )
    return list(dict.fromkeys([*(name for name in plan.columns if name in filled), *values]))


def user_value(row: Row, name: str) -> Value | None:
    value, cell = row.scope.get(name), row.cells.get(name)
    if cell and cell.spelling is Spelling.LABEL and cell.value == value:
        return cell.text
    if isinstance(value, AsTyped) and value.text != str(plain(value)):
        # `1.3B` is an amount. A label such as `007` or `1.10`, or a time such as `2h`, is not.
        is_amount = not value.text[-1].isdigit() and name not in RESOURCE_NAMES
        return plain(value) if is_amount else value.text
    return plain(value)


def plain(value: object) -> Value | None:
    """The value as a plain bool, int, float or str, which JSON can hold. Otherwise None."""
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None


def _settings_of(entry: Entry) -> Iterable[str]:
    assert entry.match and entry.row
    counted = (name.removesuffix(CELL) for name, _ in entry.row.fingerprint)
    return *counted, *entry.match.node.settings


def _result_of(
    entry: Entry, results: dict[str, Any], theirs: Sequence[str], ours: Mapping[str, str]
) -> Result:
    row, report = entry.row, entry.report
    cells = {name: user_value(row, name) for name in theirs} if row else {}
    typed = {name for name, value in cells.items() if value is not None and name in ours}
    typed |= {ours[name] for name in entry.typed_results}
    has_run = bool(report.attempts)
    cells |= {ours[name]: plain(value) for name, value in results.items()}
    values = {"idx": entry.idx} | {k: _finite(v) for k, v in cells.items() if v is not None}
    unfinished = {}
    for stage in entry.stages.values():
        status = "stale" if stage.report.stale else stage.report.status
        if status != Status.DONE:
            for column in (ours.get(name, name) for name in stage.metrics):
                unfinished[column] = Completion.of_stage(status, column)
    if report.val_is_old and ours["val_loss"] not in typed:
        unfinished[ours["val_loss"]] = VALIDATED_EARLY
    typed_in = frozenset(typed if has_run else values)
    completion, is_trunk = _completion_of(entry, values), results.get(TRUNK, False)
    return Result(
        entry.idx, values, results, completion, unfinished, typed_in, is_trunk, entry=entry
    )


def _completion_of(entry: Entry, values: Mapping[str, Value]) -> Completion | None:
    report = entry.report
    if report.stale:
        return STALE
    if report.attempts or report.status in ENDED:
        completion = Completion.of(report.status, report.current_reason)
        return ENDED_EARLY if report.ended_early else completion
    # The row has not run in this sweep, so any status that the user typed decides.
    typed = {name: cell.value for name, cell in entry.typed_results.items()}
    own = (values[c] for c in STATUS_COLUMNS if entry.row and c in entry.row.cells and c in values)
    status = typed.get("status") or next(own, None)
    is_ours = status in (Status.NEW, Status.WAITING, Status.QUEUED) and "status" not in typed
    return None if status is None or is_ours else Completion.of(status, typed.get("reason"))


def _finite(value: Value) -> Value:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
