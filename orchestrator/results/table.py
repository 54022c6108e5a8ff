"""The results as a plain table: what `sweep results` prints and exports."""

from collections.abc import Sequence
from typing import Any

from orchestrator.plan.rows import Plan
from orchestrator.results.rows import Entry

Record = dict[str, Any]

_OF_THE_RUN = ("attempts", "step", "total_steps", "train_loss", "val_loss", "val_step", "gpu_hours")


def records(entries: Sequence[Entry], plan: Plan) -> list[Record]:
    """The sheet's columns, derived values and results. Beside a name of the user's, ours is
    `sweep_NAME`. A stale row has no results, since they belong to other values."""
    derived = [name for name in plan.config.values if plan.values.formulas[name].reads]
    filled = {name for entry in entries if entry.row for name in entry.row.cells}
    theirs = list(dict.fromkeys([*(name for name in plan.columns if name in filled), *derived]))
    table = []
    for entry in entries:
        if entry.row is None:
            continue
        report, scope = entry.report, entry.row.scope
        results: Record = {
            "status": str(report.status),
            "reason": report.reason and str(report.reason),
            "stale": report.stale,
            **{name: None if report.stale else getattr(report, name) for name in _OF_THE_RUN},
            "val_is_old": report.val_is_old and not report.stale,
        }
        results |= {
            k: v for k, v in report.metrics.items() if not report.stale and k not in results
        }
        table.append(
            {"idx": entry.idx}
            | {name: _plain(scope[name]) for name in theirs}
            | {f"sweep_{k}" if k in theirs or k == "idx" else k: v for k, v in results.items()}
        )
    names = list(dict.fromkeys(name for record in table for name in record))
    return [{name: record.get(name) for name in names} for record in table]


def _plain(value: object) -> object:
    """A cell as one of JSON's own types."""
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None
