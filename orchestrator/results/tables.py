"""Results, curves and attempts as tables: plain records, and DataFrames.

Only the functions that make a DataFrame import pandas, which is slower than a whole `sweep status`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.config.file import RESOURCE_NAMES, LogsTable
from orchestrator.model.errors import InputError, nearest
from orchestrator.model.state import Run
from orchestrator.plan.rows import Plan
from orchestrator.render.study import Row
from orchestrator.results.columns import result_headers
from orchestrator.results.provenance import PROVENANCE
from orchestrator.results.view import Entry
from orchestrator.sheet import Spelling, column_name
from orchestrator.sheet.values import Spelt
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

if TYPE_CHECKING:
    import pandas as pd

    from orchestrator.trainer_logs.curves import Point

Record = dict[str, Any]
CurveLine = tuple[int, int, int, float | None, float | None]
CURVE_COLUMNS = ["idx", "attempt", "step", "train_loss", "val_loss"]


def user_columns(plan: Plan) -> list[str]:
    """The user's columns that hold something, and the values that are derived from them."""
    derived = [name for name in plan.config.values if plan.values.formulas[name].reads]
    filled = {name for row in plan.rows for name in row.cells}
    return list(dict.fromkeys([*(name for name in plan.columns if name in filled), *derived]))


def table(entries: Sequence[Entry], plan: Plan, *, as_typed: bool = False) -> list[Record]:
    """A record for each row of the sheet. `1.3B` is a number, unless `as_typed`."""
    theirs = user_columns(plan)
    rows = [(entry.row, entry.results(as_typed=as_typed)) for entry in entries if entry.row]
    names = dict.fromkeys(name for _, results in rows for name in results)
    columns = result_headers(theirs, names)
    return [
        {"idx": row.idx}
        | {name: _user_value(row, name, plan, as_typed) for name in theirs}
        | {columns[name]: _plain(results.get(name)) for name in names}
        for row, results in rows
    ]


def with_provenance(lines: list[Record], entries: Sequence[Entry]) -> list[Record]:
    """The lines of `table()` or `records()`, with the columns that say where each came from."""
    headers = result_headers(lines[0], PROVENANCE) if lines else {}
    found = (entry.provenance() for entry in entries if entry.row)
    return [
        line | {headers[name]: _plain(value) for name, value in each.items()}
        for line, each in zip(lines, found, strict=True)
    ]


def records(entries: Sequence[Entry], plan: Plan, *, as_typed: bool = False) -> list[Record]:
    """`table()`, with each metric also under the trainer's own spelling, such as `eval/acc`."""
    lines = table(entries, plan, as_typed=as_typed)
    rows = [entry for entry in entries if entry.row]
    current = [{} if entry.report.stale else entry.report.metrics for entry in rows]
    spellings = dict.fromkeys(m for metrics in current for m in metrics if m not in lines[0])
    renamed = [metric for metric in spellings if rows[0].metric_names[metric] != metric]
    return [
        line | {metric: metrics.get(metric) for metric in renamed}
        for line, metrics in zip(lines, current, strict=True)
    ]


def _user_value(row: Row, name: str, plan: Plan, as_typed: bool) -> object:
    value, cell = row.scope[name], row.cells.get(name)
    if cell and cell.spelling is Spelling.LABEL and name not in plan.config.values:
        return cell.text
    if isinstance(value, Spelt) and value.text != str(_plain(value)):
        # `1.3B` is an amount. A label such as `007` or `1.10`, or a time such as `2h`, is not.
        is_amount = not value.text[-1].isdigit() and name not in RESOURCE_NAMES
        return _plain(value) if is_amount and not as_typed else value.text
    if as_typed and cell and isinstance(value, str) and name not in plan.config.values:
        return _plain(value) if cell.text.startswith("=") else cell.text  # As in ="007".
    return _plain(value)


def _plain(value: object) -> object:
    """The value as a plain bool, int, float or str, which JSON can hold. Otherwise None."""
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None


def results_frame(records: Sequence[Record]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(records)
    losses = [name for name in ("train_loss", "val_loss", "gpu_hours") if name in frame]
    floats = [name for name in losses if frame[name].isna().all()]
    # A budget such as 3e19 is a whole number too large for any integer column.
    untyped = (str(name) for name, kind in frame.dtypes.items() if kind == "O")
    numbers = ("integer", "mixed-integer-float")
    floats += [name for name in untyped if pd.api.types.infer_dtype(frame[name]) in numbers]
    return frame.astype(dict.fromkeys(floats, float))


def aggregated(frame: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """The mean, standard deviation and count of each loss, over the rows that are done."""
    import pandas as pd

    names = (name.strip() for name in by if name.strip())
    by = list(
        dict.fromkeys(n if n.isidentifier() and n in frame else column_name(n) for n in names)
    )
    by = by or ["idx"]
    for name in by:
        if name not in frame:
            cure = nearest(name, list(map(str, frame)), "column")
            raise InputError(f"--by: there is no column {name!r}. {cure}")

    def ours(name: str) -> pd.Series[float]:
        return frame[f"sweep_{name}" if f"sweep_{name}" in frame else name]

    def loss(name: str) -> pd.Series[float]:
        return pd.to_numeric(ours(name), errors="coerce")  # The user may have typed a word.

    done = (ours("status") == "done") & ~ours("stale").astype(bool)
    losses = pd.DataFrame(
        {
            "train_loss": loss("train_loss").where(done),
            "val_loss": loss("val_loss").where(done & ~ours("val_is_old").astype(bool)),
        },
        dtype=float,
    )
    keys = [frame[name] for name in by]
    table = losses.groupby(keys, dropna=False, sort=False).agg(["mean", "std"])
    table = table.set_axis(["_".join(pair) for pair in table.columns], axis="columns")
    table["count"] = done.groupby(keys, dropna=False, sort=False).sum()
    return table.reset_index()


def curve_lines(paths: Paths, entries: Sequence[Entry], plan: Plan | None) -> Iterator[CurveLine]:
    """A line for each step. Only one run's curve is in memory at a time."""
    from orchestrator.results.curves import curve_of

    state, table = load_state(paths), plan.config.logs if plan else LogsTable()
    logs = paths.located(state.logs if state else "")

    def lineage_curve(run: Run) -> Iterator[Point]:
        """A branch's curve begins with its ancestors', each up to the step where it was left."""
        parts = [(run, math.inf)]
        while state and (point := run.branch) and point.pinned and _continues(run, point.pinned):
            run = state.runs[run.awaits[0]]
            parts.append((run, min(point.pinned, parts[-1][1])))
        after = -1.0
        for each, until in reversed(parts):
            yield from (p for p in curve_of(each, paths, logs, table) if after < p[0] <= until)
            after = until

    for run in (e.run for e in entries if e.run and e.row and not e.report.stale):
        for step, attempt, train_loss, val_loss in lineage_curve(run):
            yield run.idx, attempt, step, train_loss, val_loss


def _continues(branch: Run, step: int) -> bool:
    """A fine-tune takes only its parent's weights, and counts its steps anew."""
    starts = (a.progress.first_step for a in branch.attempts if a.progress.first_step is not None)
    return next(starts, -2) >= step - 1


def curves_frame(lines: Iterable[CurveLine]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(lines, columns=CURVE_COLUMNS)
    return frame.astype({"train_loss": float, "val_loss": float})


def attempts_frame(runs: Sequence[Run]) -> pd.DataFrame:
    """A line for each attempt. One that is still running has nothing under `ended`."""
    import pandas as pd

    lines = [
        (
            *(run.idx, run.number, a.number, a.started, a.updated if a.ended else None),
            str(a.fault.reason) if a.ended and a.fault else None,
            *(a.progress.first_step, a.progress.step, a.gpu_hours),
        )
        for run in runs
        for a in run.attempts
    ]
    columns = ["idx", "run", "attempt", "started", "ended", "reason", "first_step", "step"]
    frame = pd.DataFrame(lines, columns=[*columns, "gpu_hours"])
    for moment in ("started", "ended"):
        frame[moment] = pd.to_datetime(frame[moment].astype(float), unit="s", utc=True)
    return frame
