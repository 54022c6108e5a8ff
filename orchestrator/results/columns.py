"""What each result is called: in the sheet, in `--where` and `--by`, in exports and in fits."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from orchestrator.model.state import Status
from orchestrator.sheet import column_name

STALE = "stale"  # Shown in place of a stale row's status, in the sheet and on screen.
STATUSES = {*Status, STALE}

RESULTS = ("status", "reason", "attempts", "step", "train_loss", "val_loss", "gpu_hours")
"""The columns that every sheet gets."""

FIGURES = ("attempts", "step", "total_steps", "train_loss", "val_loss", "val_step", "gpu_hours")
STANDARD = ("status", "reason", "stale", *FIGURES, "val_is_old", "ended_early")
"""The results that every row has, whatever its trainer reports."""


TRUNK = "is_trunk"  # Only a sweep with branches has this result.
ORIGIN_COLUMNS = ("code", "started", "ended", "run_dir", "checkpoint", "log", "run_id")
"""Where a result came from. The sheet gets one only if it has its header, such as `sweep_code`."""

MEAN, STD, COUNT = "_mean", "_std", "_count"  # After a result's name, in `results --by`.
UNLIKE = "also_differ_in"  # The settings in which the rows behind a mean differ.

OUR_PREFIX = "sweep_"  # Before a result's name, where the user has a column of that name.


def free_name(name: str, taken: Container[str], prefix: str = OUR_PREFIX) -> str:
    """The name itself if it is free, and otherwise with the prefix."""
    while name in taken:
        name = prefix + name
    return name


def metric_names(
    metrics: Iterable[str], stage: str = "", others: Collection[str] = ()
) -> dict[str, str]:
    """A name for each of a sweep's metrics, by the rule for headers: `eval/acc` is `eval_acc`.

    A metric whose name is taken becomes `trainer_NAME`. Of two that differ only in punctuation,
    the one that is already spelt like a column keeps its name. A stage's begin with the stage.
    """
    names: dict[str, str] = {}
    taken = {"idx", TRUNK, *STANDARD, *others}
    prefix, if_taken = (f"{stage}_", "stage_") if stage else ("", "trainer_")
    for metric in sorted(set(metrics), key=lambda each: (column_name(each) != each, each)):
        names[metric] = free_name(column_name(prefix + metric), taken, if_taken)
        taken.add(names[metric])
    return names


def result_headers(theirs: Collection[str], results: Collection[str]) -> dict[str, str]:
    """A header for each result: its name, or `sweep_NAME` if one of the user's columns has that."""
    taken = {"idx", *theirs}
    columns = {name: name for name in results if name not in taken}
    taken |= columns.keys()
    for name in results:
        if name not in columns:
            columns[name] = free_name(name, taken)
            taken.add(columns[name])
    return columns


def headers_of_ours(headers: Sequence[str]) -> dict[str, str]:
    """For a table that `sweep` may have filled: the header under which each result would be."""
    known = {"idx", TRUNK, "imported", *STANDARD}
    found = {name: name for name in headers if name in known or name.endswith("_status")}
    return found | {h.removeprefix(OUR_PREFIX): h for h in headers if h.startswith(OUR_PREFIX)}


def where_names(theirs: Mapping[str, Any], results: Mapping[str, Any]) -> dict[str, Any]:
    """What `--where` sees. NAME is the user's cell if that is filled; `sweep_NAME` is ours."""
    return {**{OUR_PREFIX + name: value for name, value in results.items()}, **results, **theirs}
