"""Reads what attempts left on disk."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator.logs.faults import TRACEBACK
from orchestrator.logs.lines import LONGEST_LINE, Line, clean
from orchestrator.logs.reader import LogReader
from orchestrator.logs.tail import as_drawn
from orchestrator.logs.trainer_state import with_trainer_state
from orchestrator.records.progress import Fault, Point, Progress
from orchestrator.records.settings import DivergenceRule

__all__ = ["Point", "error_excerpt", "read_curve", "read_log", "with_trainer_state"]

_CHUNK = 1 << 18
_OPENING = 40  # Characters of a message to look for.
_EXCERPT_REACH = 1 << 21  # Hundreds of ranks' frames can lie between two of one rank's.


def read_log(
    path: Path,
    patterns: Sequence[str] = (),
    earlier: Progress | None = None,
    divergence: DivergenceRule = "rise",
) -> LogReader:
    """A reader that has read the whole file."""
    return _feed(LogReader(patterns, earlier, divergence=divergence), path)


def read_curve(paths: Sequence[Path], patterns: Sequence[str] = ()) -> list[Point]:
    """The losses by step over a run's attempts. Of a repeated step the later attempt counts."""
    curve: dict[int, Point] = {}
    for attempt, path in enumerate(paths, 1):
        # An attempt that was cancelled in the queue has no log.
        with suppress(FileNotFoundError):
            for step, point in _points(path, attempt, patterns).items():
                # An evaluation on resuming adds to the step that the checkpoint came from.
                resumed = point.train_loss is None and point.val_loss is not None and step in curve
                curve[step] = replace(curve[step], val_loss=point.val_loss) if resumed else point
    return [curve[step] for step in sorted(curve)]


def error_excerpt(path: Path, fault: Fault, lines: int = 15) -> list[str]:
    """The lines that the failing rank wrote up to its fault, from its traceback's start at most."""
    through = _lines_through(path, fault)
    if not through:
        return [fault.message] if fault.message else []
    *before, last = through
    excerpt = [last.text]
    for line in reversed(before):
        if len(excerpt) >= lines:
            break
        if line.rank == last.rank and line.text.strip(" ^~"):
            excerpt.append(TRACEBACK if line.text.endswith(TRACEBACK) else line.text)
            if excerpt[-1] == TRACEBACK:
                break
    return excerpt[::-1]


def _feed(reader: LogReader, path: Path) -> LogReader:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            reader.feed(chunk)
    reader.close()
    return reader


def _points(path: Path, attempt: int, patterns: Sequence[str]) -> dict[int, Point]:
    points: dict[int, Point] = {}

    def add(step: int, name: str, loss: float | None) -> None:
        points[step] = replace(points.get(step) or Point(step, attempt), **{name: loss})

    _feed(LogReader(patterns, on_loss=add), path)
    return points


def _lines_through(path: Path, fault: Fault) -> list[Line]:
    """The lines up to the fault's own, which ends the list."""
    if fault.offset is None:
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, fault.offset - _EXCERPT_REACH))
        before, after = file.read(fault.offset - start), file.read(2 * LONGEST_LINE)
    # The log may hold lines that the reader was not fed, such as the runner's own.
    shift = max(0, after.find(fault.message[:_OPENING].encode()))
    last = after[shift:].replace(b"\r", b"\n").partition(b"\n")[0]
    raw = (before + after[:shift] + last).split(b"\n") if after else []
    return [clean(as_drawn(line)) for line in raw]
