"""`submit --adopt`: the results that were typed in for a row that never ran here."""

import math
from collections.abc import Mapping

from orchestrator.model.attempt import Progress
from orchestrator.model.errors import InputError
from orchestrator.model.state import Status
from orchestrator.plan.rows import Plan
from orchestrator.results.view import Entry

# For each result, the columns that may hold it.
_COLUMNS = {
    "val_loss": ("val_loss", "valid_loss", "validation_loss", "eval_loss", "loss", "final_loss"),
    "train_loss": ("train_loss", "training_loss"),
    "step": (),
}
_UNFINISHED = {Status.FAILED, Status.RUNNING, "stale", "diverged", "crashed"}


def typed_progress(entry: Entry, plan: Plan, ours: Mapping[str, str]) -> Progress | None:
    """None for a row that has run here or has no loss, or whose status says that it fell short."""
    assert entry.row
    cells = entry.row.line.cells
    if any(run.attempts for run in entry.runs):
        return None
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
    said = {cells[c].text.lower() for c in ("status", ours.get("status")) if c in cells}
    # In a copy of another sweep's sheet, a row that was stopped or requeued has a loss too.
    stopped = not entry.runs and not said.isdisjoint(
        {Status.CANCELLED, Status.QUEUED, Status.WAITING}
    )
    if stopped or said & _UNFINISHED or found.keys() <= {"step"}:
        return None
    step = int(found["step"]) if "step" in found else None
    return Progress(step=step, train_loss=found.get("train_loss"), val_loss=found.get("val_loss"))
