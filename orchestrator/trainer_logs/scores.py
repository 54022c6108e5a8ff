"""A stage's scores: from the files of lm-eval and lighteval, any other JSON, or JSON lines."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

# A runner that outlives an upgrade imports this module when its stage ends, beside the older
# modules that it has already loaded. So it may import only names that every release has.
from orchestrator.trainer_logs.lines import LONGEST_LINE

Scores = dict[str, float]
Origin = tuple[str, ...]
"""What tells scores of one name apart: the parts of their file's path, their task, their shots."""
_Found = Iterator[tuple[str, Origin, float]]

MOST_SCORES = 2000  # Each becomes a column of the sheet.
_MOST_ORIGINS = 500  # A number that has more is given for each sample, and is no score.
_LONGEST_SUBJECT = 100
MOST_BYTES = 1 << 27  # Of a .json file, which is read whole.
_MOST_BYTES_OF_OTHERS = 1 << 20  # A larger file of another kind is read only line by line.
# Counts that lm-eval puts beside the scores of a task or a group.
_NO_SCORES = {"sample_len", "sample_count", "samples"}
# The keys under which a record says what it has scored.
_SUBJECTS = ("task", "task_name", "benchmark", "dataset", "subset", "split", "name", "metric")
# Files whose paths differ only in a date or a time are versions of one file.
_DATE = r"20\d\d[- ]?[01]\d[- ]?[0-3]\d(?:[T -]?\d\d(?:[-: ]?\d\d){1,2})?"
_TIME = rf"\b(?:{_DATE}|1[6-9]\d{{8}})(?:\.\d+)?\b"
# Integers are read as floats, so that a huge one cannot overflow.
_DECODER = json.JSONDecoder(parse_int=float)
_KEY = r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*'


def scores_in_files(folder: Path, pattern: str) -> Scores:
    """A runner of 0.1.0 imports this as its stage ends, which may be after an upgrade."""
    return scores_in(folder, score_files(folder, pattern))


def score_files(folder: Path, pattern: str) -> list[Path]:
    """The files that match, the oldest first."""
    files = [path for path in folder.glob(pattern) if path.is_file()]
    return sorted(files, key=lambda path: (path.stat().st_mtime, path.name))


def too_large(files: Iterable[Path]) -> Path | None:
    """The first file that is too large for `scores_in` to read, if any."""
    return next((p for p in files if p.suffix == ".json" and p.stat().st_size > MOST_BYTES), None)


def scores_in(folder: Path, files: Iterable[Path]) -> Scores:
    """The scores in these files. A .json file that was cut short is passed over."""
    return _as_columns(
        (name, (*_place(path.relative_to(folder)), *origin), score)
        for path in files
        for name, origin, score in _in_file(path)
    )


def scores_in_log(*logs: Path) -> Scores:
    """The scores on each line that ends in a JSON object, whatever stands before that."""
    return _as_columns(found for log in logs for found in _in_lines(log))


def json_fields(line: str) -> dict[str, Any]:
    """The JSON object that the line is. Of a line that was cut at 64 KB, the fields that fit."""
    fields: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):
        return whole if isinstance(whole := _DECODER.decode(line), dict) else {}
    # A short line is broken, and was not cut. A character takes up to four bytes.
    if line.endswith("\n") or len(line) < LONGEST_LINE // 4:
        return fields
    end = 0
    with suppress(ValueError, RecursionError):
        while key := re.compile(_KEY).match(line, end):
            value, end = _DECODER.raw_decode(line, key.end())
            if line[end : end + 1] == ",":  # Otherwise a number may have lost its last digits.
                fields[json.loads(key[1])] = value
    return fields


def _place(path: Path) -> Origin:
    parts = (*path.parent.parts, path.stem)
    return tuple(_column(re.sub(_TIME, "", part.replace("_", " "))) for part in parts)


def _in_file(path: Path) -> _Found:
    is_json = path.suffix == ".json"
    with suppress(OSError, ValueError, RecursionError):
        if path.stat().st_size <= (MOST_BYTES if is_json else _MOST_BYTES_OF_OTHERS):
            yield from _scores(_DECODER.decode(path.read_text("utf-8-sig", errors="replace")))
            return
    if not is_json:
        yield from _in_lines(path)


def _in_lines(path: Path) -> _Found:
    with suppress(OSError), path.open(errors="replace") as file:
        starts_a_line = True
        while piece := file.readline(LONGEST_LINE):
            if starts_a_line and (start := piece.find("{")) >= 0:
                with suppress(RecursionError):
                    yield from _scores(json_fields(piece[start:]))
            starts_a_line = piece.endswith("\n")


def _as_columns(found: Iterable[tuple[str, Origin, float]]) -> Scores:
    """The last value of each score, unless that is NaN. `hellaswag/acc` is `hellaswag_acc`."""
    latest: dict[str, dict[Origin, float]] = {}
    for name, origin, score in found:
        if name in latest or len(latest) < MOST_SCORES:
            by_origin = latest.setdefault(name, {})
            if len(by_origin) <= _MOST_ORIGINS:
                by_origin[origin] = score
    latest = {name: each for name, each in latest.items() if len(each) <= _MOST_ORIGINS}
    columns = _column_names([(name, origin) for name, each in latest.items() for origin in each])
    scores = ((column, latest[name][origin]) for (name, origin), column in columns.items())
    return dict(islice((each for each in scores if math.isfinite(each[1])), MOST_SCORES))


def _column_names(scores: list[tuple[str, Origin]]) -> dict[tuple[str, Origin], str]:
    """If scores would share a column, each gets the parts of its origin that differ as a prefix."""
    shared: dict[str, set[str]] = {}
    for name, origin in scores:
        shared.setdefault(_column(name), set(origin)).intersection_update(origin)
    columns, uses = dict.fromkeys(scores, ""), Counter[str]()
    # They are sorted so that every row gives a score the same name, whichever it wrote first.
    for name, origin in sorted(scores):
        own = [part for part in origin if part not in shared[_column(name)]]
        column = wanted = _column("_".join([*own, name]))
        while uses[column]:  # The names differ only in punctuation, as `pass@1` and `pass@1+` do.
            uses[wanted] += 1
            column = f"{wanted}_{uses[wanted]}"
        uses[column] = 1
        columns[name, origin] = column
    return columns


def _column(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _scores(document: object) -> _Found:
    if not isinstance(document, dict):
        return
    tasks = document.get("results")
    if not (isinstance(tasks, dict) and all(isinstance(each, dict) for each in tasks.values())):
        texts = (text for key in _SUBJECTS if isinstance(text := document.get(key), str))
        subject = tuple(text[:_LONGEST_SUBJECT] for text in texts)
        yield from ((name, subject, score) for name, score in _numbers(document, ""))
        return
    for name, (task, figures) in zip(_task_names(tasks), tasks.items(), strict=True):
        shots = _shots(document, task)
        for metric, score in _numbers(figures, ""):
            if metric.partition("/")[0] not in _NO_SCORES:
                yield f"{name}/{metric.removesuffix(',none')}", shots, score


def _shots(document: dict[str, Any], task: str) -> Origin:
    """lighteval ends a task's name with its number of shots, and lm-eval has a table of them."""
    if named := re.search(r"\|(\d+)$", task):
        return (f"{named[1]}shot",)
    table = document.get("n-shot")
    shots = table.get(task) if isinstance(table, dict) else None
    return (f"{shots:g}shot",) if isinstance(shots, float) else ()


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
        elif isinstance(value, float):
            yield prefix + name, value
        elif value is None:  # Strict writers of JSON put null for NaN.
            yield prefix + name, math.nan
