"""A stage's scores: from the files of lm-eval and lighteval, any other JSON, or JSON lines."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

Scores = dict[str, float]

MOST_SCORES = 2000  # Each becomes a column of the sheet.
MOST_BYTES = 1 << 27  # Of one file.
# Counts that lm-eval puts beside the scores of a task or a group.
_NO_SCORES = {"sample_len", "sample_count", "samples"}
# Integers are read as floats, so that a huge one cannot overflow.
_DECODER = json.JSONDecoder(parse_int=float)


def scores_in_files(folder: Path, pattern: str) -> Scores:
    """Each attempt may add a file, and leave one cut short. The newest figure of a name wins."""
    files = [path for path in folder.glob(pattern) if path.is_file()]
    scores: Scores = {}
    for path in sorted(files, key=lambda path: (path.stat().st_mtime, path.name)):
        if path.stat().st_size <= MOST_BYTES:
            try:
                scores |= _scores(_DECODER.decode(path.read_text("utf-8-sig", errors="replace")))
            except (OSError, ValueError, RecursionError):
                scores |= scores_in_log(path) if path.suffix != ".json" else {}
    return _as_columns(scores)


def scores_in_log(log: Path) -> Scores:
    """From each line that ends in a JSON object, whatever a launcher has put before it."""
    scores: Scores = {}
    with suppress(OSError), log.open(errors="replace") as lines:
        for line in lines:
            if (start := line.find("{")) >= 0 and len(scores) < MOST_SCORES:
                with suppress(ValueError, RecursionError):
                    scores |= _scores(_DECODER.decode(line[start:]))
    return _as_columns(scores)


def _as_columns(scores: Scores) -> Scores:
    """`hellaswag/acc` is `hellaswag_acc`."""
    named = ((re.sub(r"[\W_]+", "_", name).strip("_"), score) for name, score in scores.items())
    return dict(islice(named, MOST_SCORES))


def _scores(document: object) -> Scores:
    if not isinstance(document, dict):
        return {}
    tasks = document.get("results")
    if not (isinstance(tasks, dict) and all(isinstance(each, dict) for each in tasks.values())):
        return dict(_numbers(document, ""))
    names = _task_names(tasks)
    return {
        f"{name}/{metric.removesuffix(',none')}": value
        for name, figures in zip(names, tasks.values(), strict=True)
        for metric, value in _numbers(figures, "")
        if metric.partition("/")[0] not in _NO_SCORES
    }


def _task_names(tasks: Iterable[str]) -> list[str]:
    """lighteval writes `gsm8k|0`, and its older versions `lighteval|gsm8k|0`.

    A task keeps its number of shots only if it was scored with several.
    """
    with_shots = [re.sub(r"^[^|]+\|(?=[^|]+\|\d+$)", "", task) for task in tasks]
    bare = [re.sub(r"\|\d+$", "", task) for task in with_shots]
    return [b if bare.count(b) == 1 else task for b, task in zip(bare, with_shots, strict=True)]


def _numbers(fields: dict[str, object], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, float) and math.isfinite(value):
            yield prefix + name, value
