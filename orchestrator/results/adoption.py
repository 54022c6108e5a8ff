"""`submit --adopt`: the results that were typed in for a row that never ran here."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from orchestrator.config.file import RESOURCE_NAMES
from orchestrator.model.attempt import Progress, latest_progress
from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.state import Run, State, Status
from orchestrator.model.vocabulary import STATUS_COLUMNS, Outcome, outcome_of
from orchestrator.plan.fingerprint import FORMULA
from orchestrator.plan.rows import Plan
from orchestrator.results.view import Entry
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state
from orchestrator.trainer_logs.names import TRAINING_WORDS, VAL_LOSS_NAMES

# For each result, the columns that may hold it.
_COLUMNS = {
    "val_loss": (*VAL_LOSS_NAMES, "loss", "final_loss"),
    "train_loss": tuple(f"{word}_loss" for word in TRAINING_WORDS),
    "step": (),
}


def adoptable(paths: Paths, state: State, plan: Plan, rows: Sequence[Entry]) -> dict[int, Progress]:
    """The results to adopt, by row.

    A loss that `sweep` wrote is adopted only if its row still has the values that gave it.
    """
    typed = {entry.idx: _typed_progress(entry, plan, state.columns) for entry in rows}
    written = [e for e in rows if typed[e.idx] and not e.runs and _was_written(e, state.columns)]
    if written:
        lines = Counter(_results_on(entry, state.columns) for entry in written)
        runs = list(_runs_of_other_sweeps(paths))
        for entry in written:
            assert entry.row
            own = typed[entry.idx]
            sources = [run for run in runs if own and _gave(run, own)]
            is_its_own = any(_agree(run.inputs, entry.row.inputs) for run in sources)
            if not is_its_own and (sources or lines[_results_on(entry, state.columns)] > 1):
                typed[entry.idx] = None
    return {idx: results for idx, results in typed.items() if results}


def _typed_progress(entry: Entry, plan: Plan, ours: Mapping[str, str]) -> Progress | None:
    """None for a row that has run here or has no loss, or whose status says that it fell short."""
    assert entry.row
    if any(run.attempts for run in entry.runs):
        return None
    cells = entry.row.line.cells
    # Once a sweep has written to the sheet, a cell in its columns counts only if the user typed it.
    has_begun = entry.shared.user_cells is not None and entry.shared.user_cells.written.exists
    is_imported = entry.run is not None and entry.run.imported is not None
    if has_begun and not (is_imported and not entry.report.stale):
        hidden = {column for name, column in ours.items() if name not in entry.typed}
        cells = {column: cell for column, cell in cells.items() if column not in hidden}
    found: dict[str, float] = {}
    for name, theirs in _COLUMNS.items():
        columns = (c for c in (*theirs, ours.get(name)) if c in cells and c not in plan.inputs)
        if column := next(columns, None):
            value = cells[column].value
            if isinstance(value, str) or not math.isfinite(value) or cells[column].problem:
                raise InputError(
                    f"{plan.sheet.path.name}, line {entry.row.line.number}, column {column}: "
                    f"{cells[column].text!r} cannot be adopted as a result. Mend it or empty it."
                )
            found[name] = value
    said = (cells[c].text for c in (*STATUS_COLUMNS, ours.get("status")) if c in cells)
    fell_short = any(
        outcome_of(each) is not Outcome.FINISHED for each in said if each != Status.NEW
    )
    ended_early = ours.get("ended_early", "ended_early") in cells
    if fell_short or ended_early or found.keys() <= {"step"}:
        return None
    step = int(found["step"]) if "step" in found else None
    typed = Progress(step=step, train_loss=found.get("train_loss"), val_loss=found.get("val_loss"))
    # The row was edited, and the loss that it has is still that of its old values.
    return None if entry.report.stale and entry.run and entry.run.imported == typed else typed


def _was_written(entry: Entry, ours: Mapping[str, str]) -> bool:
    attempts = entry.row.line.cells.get(ours.get("attempts", "")) if entry.row else None
    return attempts is not None and attempts.value != 0


def _results_on(entry: Entry, ours: Mapping[str, str]) -> tuple[object, ...]:
    cells = entry.row.line.cells if entry.row else {}
    return tuple(cells[column].value for column in ("idx", *ours.values()) if column in cells)


def _runs_of_other_sweeps(paths: Paths) -> Iterator[Run]:
    """The runs of the other sweeps in this folder, since this sheet may be a copy of theirs."""
    for name in set(names_in(paths.home.parent)) - {paths.name}:
        with suppress(SweepError, OSError):
            if state := load_state(Paths(paths.home.parent / name)):
                yield from (run for run in state.trainings if run.attempts)


def _gave(run: Run, typed: Progress) -> bool:
    measured = latest_progress(run.attempts)
    pairs = (measured.val_loss, typed.val_loss), (measured.train_loss, typed.train_loss)
    return all(b is None or (a is not None and math.isclose(a, b, rel_tol=1e-6)) for a, b in pairs)


def _agree(theirs: Mapping[str, str], ours: Mapping[str, str]) -> bool:
    shared = (name for name in theirs.keys() & ours.keys() if not name.endswith(FORMULA))
    return all(theirs[name] == ours[name] for name in shared if name not in RESOURCE_NAMES)
