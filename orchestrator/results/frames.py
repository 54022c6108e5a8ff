"""Results, curves and attempts as pandas DataFrames."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from pandas.api.types import infer_dtype

from orchestrator.logs.files import read_curve
from orchestrator.plan.faults import nearest
from orchestrator.records.errors import InputError
from orchestrator.records.state import Run
from orchestrator.results.table import Record
from orchestrator.sheet import column_name
from orchestrator.store.paths import attempt_log

_NUMBERS = ("integer", "mixed-integer-float")


def results_frame(records: Sequence[Record]) -> pd.DataFrame:
    frame = pd.DataFrame(records)
    losses = [name for name in ("train_loss", "val_loss", "gpu_hours") if name in frame]
    floats = [name for name in losses if frame[name].isna().all()]
    # A budget such as 3e19 is a whole number too large for any integer column.
    untyped = (str(name) for name, kind in frame.dtypes.items() if kind == "O")
    floats += [name for name in untyped if infer_dtype(frame[name]) in _NUMBERS]
    return frame.astype(dict.fromkeys(floats, float))


def aggregated(frame: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """The mean, standard deviation and count of each loss, over the rows that are done."""
    names = (name.strip() for name in by if name.strip())
    by = list(
        dict.fromkeys(n if n.isidentifier() and n in frame else column_name(n) for n in names)
    )
    by = by or ["idx"]
    for name in by:
        if name not in frame:
            cure = nearest(name, list(map(str, frame)), "column")
            raise InputError(f"--by: there is no column {name!r}. {cure}")

    def ours(name: str) -> "pd.Series[float]":
        return frame[f"sweep_{name}" if f"sweep_{name}" in frame else name]

    def loss(name: str) -> "pd.Series[float]":
        return pd.to_numeric(ours(name), errors="coerce")  # A word may be typed for a loss.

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


def curves_frame(runs: Sequence[Run], logs: Path, patterns: Sequence[str]) -> pd.DataFrame:
    points = [
        (run.idx, point.attempt, point.step, point.train_loss, point.val_loss)
        for run in runs
        for point in read_curve(
            [attempt_log(logs, run.key, a.number) for a in run.attempts], patterns
        )
    ]
    frame = pd.DataFrame(points, columns=["idx", "attempt", "step", "train_loss", "val_loss"])
    return frame.astype({"train_loss": float, "val_loss": float})


def attempts_frame(runs: Sequence[Run]) -> pd.DataFrame:
    """An attempt that is still going has no end."""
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
