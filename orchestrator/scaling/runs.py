"""Which rows a fit uses: the best run of each size and token count, with its seeds averaged."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from orchestrator.model.attempt import Progress
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, Floats
from orchestrator.scaling.table import Row, Table

OF_ANOTHER_GROUP = "not in this group"

# Unfinished statuses, of `sweep` and of common experiment trackers. Any other word counts as done.
_NOT_DONE = re.compile(
    r"\b(?:new|waiting|queued|pending|running|progress|unknown|fail|cancel|crash|kill|preempt"
    r"|oom|out.of.memory|time.?out|error|abort|unfinished|incomplete)"
)
_BEFORE_A_RUN = {"new", "waiting", "queued"}
_NOT_FINITE = {"nan", "inf", "-inf"}

_SEED = re.compile(r"(^|_)seed$")
_HYPERPARAMETER = re.compile(r"(^|_)(lr|learning_rate|batch|decay|warmup|dropout|optimizer)(_|$)")
_OUTCOME = re.compile(
    r"loss|attempts|hours|second|time|memory|tflops|mfu|reason|^(log|job_id|run_dir)$"
)


class Exclusion(StrEnum):
    """Why a row is left out."""

    FILTERED = "filtered"
    TRUNK = "trunk"
    STALE = "stale"
    DIVERGED = "diverged"
    UNFINISHED = "unfinished"
    ENDED_EARLY = "ended_early"
    INCOMPLETE = "incomplete"
    BEATEN = "beaten"
    WORST = "worst"


@dataclass(frozen=True)
class Excluded:
    row: Row
    reason: Exclusion
    detail: str


@dataclass(frozen=True, eq=False)
class Runs:
    """The points of a fit. Each stands for one row, or for several that differ only in seed."""

    params: Floats
    tokens: Floats
    loss: Floats
    budget: Floats  # The FLOPs that the table states, or else 6ND.
    rows: list[list[Row]]

    def __len__(self) -> int:
        return len(self.loss)

    @property
    def flops(self) -> Floats:
        return FLOPS_PER_PARAM_TOKEN * self.params * self.tokens

    @property
    def indexes(self) -> list[int]:
        return [seeds[0].idx for seeds in self.rows]

    def take(self, places: NDArray[np.intp]) -> "Runs":
        arrays = self.params[places], self.tokens[places], self.loss[places], self.budget[places]
        return Runs(*arrays, [self.rows[place] for place in places])


def select_runs(
    table: Table,
    columns: Columns,
    *,
    where: str | None = None,
    drop_worst: int = 0,
    group: Container[Row] | None = None,
) -> tuple[Runs, list[Excluded]]:
    """Every row of the table ends up in the runs or among the excluded."""

    def loss(seeds: list[Row]) -> float:
        return fmean(columns.loss_of(row) or 0 for row in seeds)

    wanted = set(table.where(where or None).rows)
    unwanted = [row for row in table.rows if row not in wanted]
    excluded = [Excluded(row, Exclusion.FILTERED, "not matched by --where") for row in unwanted]
    outside = {row for row in wanted if group is not None and row not in group}
    excluded += [Excluded(row, Exclusion.FILTERED, OF_ANOTHER_GROUP) for row in outside]
    wanted -= outside
    typed = typed_rows(table, columns)
    faults = {
        row: why_no_result(row, columns, row in typed) or _why_incomplete(row, columns)
        for row in table.rows
        if row in wanted
    }
    trunk = Exclusion.TRUNK, "has branches and was not cooled down"
    faults |= dict.fromkeys(trunk_rows(table) & wanted, trunk)
    excluded += [Excluded(row, *fault) for row, fault in faults.items() if fault]

    points = []
    sound = [row for row, fault in faults.items() if not fault]
    for rivals in _grouped(sound, lambda row: _size_and_tokens(row, columns)):
        best, *others = sorted(by_setting(rivals, table.columns), key=loss)
        points.append(best)
        detail = "another run of this size and token count did better"
        excluded += [Excluded(row, Exclusion.BEATEN, detail) for seeds in others for row in seeds]

    for seeds in sorted(points, key=loss, reverse=True)[:drop_worst]:
        points.remove(seeds)
        excluded += [Excluded(row, Exclusion.WORST, "dropped by --drop-worst") for row in seeds]
    excluded.sort(key=lambda left_out: (left_out.row.table or "", left_out.row.idx))
    return _runs(points, columns, loss), excluded


def typed_rows(table: Table, columns: Columns) -> set[Row]:
    """A sweep's rows whose loss was typed: in the user's own column, or on a row that never ran."""

    def is_typed(row: Row) -> bool:
        column = columns.loss_column(row)
        is_theirs = f"sweep_{column}" in table.columns
        return row.number(column) is not None and (is_theirs or _never_ran(row))

    return set(filter(is_typed, table.rows)) if table.is_of_a_sweep else set()


def trunk_rows(table: Table) -> set[Row]:
    """The sweep's state knows them. So do the columns of `design --cooldowns`, in any copy."""
    parents = {row.values.get("parent") for row in table.rows} - {None}
    return {
        row
        for row in table.rows
        if row.provenance.is_trunk
        or (row.number("cooldown_steps") == 0 and row.values.get("name") in parents)
    }


def _never_ran(row: Row) -> bool:
    return not row.result("attempts")


def _status(row: Row, is_typed: bool) -> str:
    """The row's status. For a typed loss on a row that never ran, only the user's own counts."""
    status = row.result("status") or row.result("state")
    if is_typed and _never_ran(row) and status in _BEFORE_A_RUN:
        theirs = row.values.get("status") if "sweep_status" in row.values else None
        status = theirs or row.values.get("state")
    return str(status).lower()


def _validated_early(row: Row) -> bool:
    """Whether `val_loss` is from long before the end: by a sheet's steps, or a sweep's flag."""
    step, val_step = row.result("step"), row.result("val_step")
    if isinstance(step, int) and isinstance(val_step, int):
        return Progress(step=step, val_step=val_step).val_is_old
    return row.flag("val_is_old")


def why_no_result(row: Row, columns: Columns, is_typed: bool) -> tuple[Exclusion, str] | None:
    """Why the row's loss, if it has one, is not that of a run that trained to its end."""
    status, reason, loss = _status(row, is_typed), row.result("reason"), columns.loss_column(row)
    if status == "stale" or row.flag("stale"):
        return Exclusion.STALE, "edited since it ran"
    if reason == "diverged" or status == "diverged":
        return Exclusion.DIVERGED, "its loss blew up"
    if _NOT_DONE.search(status):
        return Exclusion.UNFINISHED, f"{status} ({reason})" if reason else status
    if row.flag("ended_early"):
        return Exclusion.ENDED_EARLY, "did not train all its tokens"
    stage = row.provenance.scores.get(loss.removeprefix("sweep_"))
    if stage == "stale":
        return Exclusion.STALE, f"the stage behind `{loss}` was edited since it ran"
    if stage not in (None, "done"):
        return Exclusion.UNFINISHED, f"the stage behind `{loss}` is {stage}"
    if str(row.values.get(loss)).lower() in _NOT_FINITE:
        return Exclusion.DIVERGED, "its loss is not finite"
    if loss.endswith("val_loss") and not (is_typed or stage) and _validated_early(row):
        return Exclusion.INCOMPLETE, "last validated long before its end"
    return None


def _why_incomplete(row: Row, columns: Columns) -> tuple[Exclusion, str] | None:
    needed = {
        columns.loss_column(row): columns.loss_of(row),
        columns.params: columns.params_of(row),
        columns.tokens or columns.flops: columns.tokens_of(row),
    }
    lacking = next((name for name, value in needed.items() if not value or value < 0), None)
    return (Exclusion.INCOMPLETE, f"no number above 0 in `{lacking}`") if lacking else None


def _size_and_tokens(row: Row, columns: Columns) -> Hashable:
    return f"{columns.params_of(row):.6g}", f"{columns.tokens_of(row):.6g}"


def by_setting(rivals: list[Row], columns: list[str]) -> list[list[Row]]:
    """Splits the runs of one size and token count into groups that differ only in seed."""
    seeds = list(filter(_SEED.search, columns))
    by_seed = _grouped(rivals, _values_in(seeds))
    if len(by_seed) == 1:
        return [[row] for row in rivals]

    def is_setting(column: str) -> bool:
        # A table does not say which columns are settings and which are measurements. A setting
        # differs between the runs of one seed, and its values recur under other seeds.
        varies = any(len(_grouped(rows, _values_in([column]))) > 1 for rows in by_seed)
        recurs = len(_grouped(rivals, _values_in([column]))) < len(rivals)
        return varies and recurs

    chosen = [name for name in columns if not _OUTCOME.search(name)]
    settings = [name for name in chosen if _HYPERPARAMETER.search(name) or is_setting(name)]
    return _grouped(rivals, _values_in(settings))


def _values_in(columns: list[str]) -> Callable[[Row], Hashable]:
    return lambda row: tuple(map(row.values.get, columns))


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _runs(points: list[list[Row]], columns: Columns, loss: Callable[[list[Row]], float]) -> Runs:
    params, tokens, stated = (
        np.array([read(seeds[0]) for seeds in points], float)
        for read in (columns.params_of, columns.tokens_of, columns.budget_of)
    )
    budget = FLOPS_PER_PARAM_TOKEN * params * tokens if np.isnan(stated).any() else stated
    return Runs(params, tokens, np.array([loss(seeds) for seeds in points]), budget, points)
