"""Results, curves and attempts as DataFrames."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from orchestrator.model.state import Run
from orchestrator.results.curves import Curves

_LINES_AT_ONCE = 20_000


def results_frame(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(records)
    losses = [name for name in frame if re.fullmatch(r"\w+_loss(_mean|_std)?|gpu_hours", str(name))]
    floats = [name for name in losses if frame[name].isna().all()]
    # A budget such as 3e19 is a whole number too large for any integer column.
    untyped = (str(name) for name, kind in frame.dtypes.items() if kind == "O")
    numbers = ("integer", "mixed-integer-float")
    floats += [name for name in untyped if pd.api.types.infer_dtype(frame[name]) in numbers]
    return frame.astype(dict.fromkeys(floats, float))


def curves_frame(curves: Curves) -> pd.DataFrame:
    """It is built in parts, since a line takes several times the memory of its numbers."""
    kinds = {name: int if name in ("idx", "attempt", "step") else float for name in curves.columns}
    lines, parts = iter(curves), list[pd.DataFrame]()
    while (part := list(islice(lines, _LINES_AT_ONCE))) or not parts:
        parts.append(pd.DataFrame(part, columns=curves.columns).astype(kinds))
    return pd.concat(parts, ignore_index=True)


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
