"""Results, curves and attempts as DataFrames."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from orchestrator.model.state import Run
from orchestrator.results.curves import CURVE_COLUMNS, CurveLine


def results_frame(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(records)
    losses = [name for name in frame if re.fullmatch(r"\w+_loss(_mean|_std)?|gpu_hours", str(name))]
    floats = [name for name in losses if frame[name].isna().all()]
    # A budget such as 3e19 is a whole number too large for any integer column.
    untyped = (str(name) for name, kind in frame.dtypes.items() if kind == "O")
    numbers = ("integer", "mixed-integer-float")
    floats += [name for name in untyped if pd.api.types.infer_dtype(frame[name]) in numbers]
    return frame.astype(dict.fromkeys(floats, float))


def curves_frame(lines: Iterable[CurveLine]) -> pd.DataFrame:
    frame = pd.DataFrame(lines, columns=CURVE_COLUMNS)
    return frame.astype({"train_loss": float, "val_loss": float})


def attempts_frame(runs: Sequence[Run]) -> pd.DataFrame:
    """A line for each attempt. One that is still running has nothing under `ended`."""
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
