"""Which rows a fit uses: the best run of each size and token count, with its seeds averaged."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.file import FitTable
from orchestrator.model.vocabulary import Outcome
from orchestrator.results.likeness import (
    column_names,
    grouped,
    other_settings,
    seed_columns,
    values_in,
)
from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, Floats

OF_ANOTHER_GROUP = "not in this group"

_RUN_COLUMNS = ("run_id", "run_name", "run", "wandb_id", "job_id")
_NAME_COLUMNS = ("name", "experiment", "model", "model_name")  # These may name a size and no run.
_STEP_COLUMNS = ("step", "global_step", "iteration", "checkpoint", "ckpt", "tokens_seen")


class Exclusion(StrEnum):
    """Why a row is left out."""

    FILTERED = "filtered"
    TRUNK = "trunk"
    STALE = "stale"
    DIVERGED = "diverged"
    UNFINISHED = "unfinished"
    ENDED_EARLY = "ended_early"
    INCOMPLETE = "incomplete"
    CHECKPOINT = "checkpoint"
    BEATEN = "beaten"
    WORST = "worst"


_EXCLUSIONS = {
    Outcome.STALE: Exclusion.STALE,
    Outcome.DIVERGED: Exclusion.DIVERGED,
    Outcome.ENDED_EARLY: Exclusion.ENDED_EARLY,
    Outcome.VALIDATED_EARLY: Exclusion.INCOMPLETE,
}


@dataclass(frozen=True)
class Excluded:
    row: Result
    reason: Exclusion
    detail: str


@dataclass(frozen=True, eq=False)
class Runs:
    """The points of a fit. Each stands for one row, or for several that differ only in seed."""

    params: Floats
    tokens: Floats
    loss: Floats
    budget: Floats  # The FLOPs that the table states, or else 6ND.
    rows: list[list[Result]]

    def __len__(self) -> int:
        return len(self.loss)

    @property
    def flops(self) -> Floats:
        return FLOPS_PER_PARAM_TOKEN * self.params * self.tokens

    def take(self, places: NDArray[np.intp]) -> "Runs":
        arrays = self.params[places], self.tokens[places], self.loss[places], self.budget[places]
        return Runs(*arrays, [self.rows[place] for place in places])


def select_runs(
    table: Table, columns: Columns, options: FitTable, group: Container[Result] | None = None
) -> tuple[Runs, list[Excluded]]:
    """Every row of the table ends up in the runs or among the excluded."""

    def loss(seeds: list[Result]) -> float:
        return fmean(columns.loss_of(row) or 0 for row in seeds)

    wanted = set(table.where(options.where).rows)
    unwanted = [row for row in table.rows if row not in wanted]
    excluded = [Excluded(row, Exclusion.FILTERED, "not matched by --where") for row in unwanted]
    outside = {row for row in wanted if group is not None and row not in group}
    excluded += [Excluded(row, Exclusion.FILTERED, OF_ANOTHER_GROUP) for row in outside]
    wanted -= outside
    faults = {row: why_left_out(row, columns) for row in table.rows if row in wanted}
    of_runs = run_column(table, columns)
    if of_runs and of_runs not in column_names(table, options.pool, "--pool"):
        detail = f"its run went on (--pool {of_runs} fits every checkpoint)"
        for row in _earlier_checkpoints(table, columns, of_runs, faults):
            faults[row] = Exclusion.CHECKPOINT, detail
    excluded += [Excluded(row, *fault) for row, fault in faults.items() if fault]

    points, given = [], [name for name in (columns.params, columns.tokens) if name]
    sound = [row for row, fault in faults.items() if not fault]
    for rivals in grouped(sound, lambda row: _size_and_tokens(row, columns)):
        best, *others = sorted(by_setting(table, rivals, given), key=loss)
        points.append(best)
        detail = "another run of this size and token count did better"
        excluded += [Excluded(row, Exclusion.BEATEN, detail) for seeds in others for row in seeds]

    for seeds in sorted(points, key=loss, reverse=True)[: options.drop_worst]:
        points.remove(seeds)
        excluded += [Excluded(row, Exclusion.WORST, "dropped by --drop-worst") for row in seeds]
    excluded.sort(key=lambda left_out: (left_out.row.table or "", left_out.row.idx))
    return _runs(points, columns, loss), excluded


def why_left_out(row: Result, columns: Columns) -> tuple[Exclusion, str] | None:
    if row.is_trunk:
        return Exclusion.TRUNK, "has branches and was not cooled down"
    outcome, why = columns.completion_of(row)
    has_no_status = row.completion is None and "status" not in row.results
    if outcome is Outcome.FINISHED or (outcome is Outcome.AWAITED and has_no_status):
        return _why_incomplete(row, columns)
    return _EXCLUSIONS.get(outcome, Exclusion.UNFINISHED), why


def run_column(table: Table, columns: Columns) -> str | None:
    """The column that the checkpoints of one run share, if the table may have a row for each."""
    if "attempts" in table.ours:  # A sweep has one row for each run, and so has its export.
        return None
    names: tuple[str, ...] = _RUN_COLUMNS
    if table.best_filled(_STEP_COLUMNS):
        names += (*_NAME_COLUMNS, "total_steps")
    for name in (name for name in names if name in table.columns):
        rows = [row for row in table.rows if name in row.values and columns.params_of(row)]
        runs = grouped(rows, values_in([name]))
        # A `run` that recurs at several sizes numbers the seeds or names a recipe.
        has_one_size = all(len(set(map(columns.params_of, run))) == 1 for run in runs)
        if rows and (has_one_size or name == "total_steps"):
            return name
    return None


def _earlier_checkpoints(
    table: Table,
    columns: Columns,
    of_runs: str,
    faults: Mapping[Result, tuple[Exclusion, str] | None],
) -> Iterator[Result]:
    """The rows without a fault whose run has a later loss, or diverged later.

    A run's checkpoints share its luck, and its rate has not yet decayed at the earlier ones. To fit
    them all would bias the law, and make its intervals several times too narrow.
    """
    steps = table.best_filled(_STEP_COLUMNS)
    identity = values_in([of_runs, "total_steps", *seed_columns(table)])

    def progress(row: Result) -> float:
        return (row.number(steps) if steps else columns.tokens_of(row)) or 0

    ends = (row for row, fault in faults.items() if not fault or fault[0] is Exclusion.DIVERGED)
    named = (row for row in ends if of_runs in row.values)
    for run in grouped(named, lambda row: (row.table, columns.params_of(row), identity(row))):
        last = max(map(progress, run))
        yield from (row for row in run if progress(row) < last and not faults[row])


def _why_incomplete(row: Result, columns: Columns) -> tuple[Exclusion, str] | None:
    needed = {
        columns.loss_column(row): columns.loss_of(row),
        columns.params: columns.params_of(row),
        columns.tokens or columns.flops: columns.tokens_of(row),
    }
    lacking = next((name for name, value in needed.items() if not value or value < 0), None)
    return (Exclusion.INCOMPLETE, f"no number above 0 in `{lacking}`") if lacking else None


def _size_and_tokens(row: Result, columns: Columns) -> Hashable:
    return f"{columns.params_of(row):.6g}", f"{columns.tokens_of(row):.6g}"


def by_setting(table: Table, rivals: list[Result], given: Sequence[str]) -> list[list[Result]]:
    """Splits the runs of one size and token count into groups that differ only in seed."""
    has_seeds = len(grouped(rivals, values_in(seed_columns(table)))) > 1
    is_of_a_sweep = table.settings is not None or "attempts" in table.ours
    if len(rivals) == 1 or not (has_seeds or is_of_a_sweep):
        return [[row] for row in rivals]
    return grouped(rivals, values_in(other_settings(table, rivals, given, ())))


def _runs(
    points: list[list[Result]], columns: Columns, loss: Callable[[list[Result]], float]
) -> Runs:
    params, tokens, stated = (
        np.array([read(seeds[0]) for seeds in points], float)
        for read in (columns.params_of, columns.tokens_of, columns.budget_of)
    )
    budget = FLOPS_PER_PARAM_TOKEN * params * tokens if np.isnan(stated).any() else stated
    return Runs(params, tokens, np.array([loss(seeds) for seeds in points]), budget, points)
