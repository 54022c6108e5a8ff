"""Reads the logs that attempts left behind."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.logs.reader import LogReader
from orchestrator.records.progress import Progress


def read_log(
    path: Path, patterns: Sequence[str] = (), earlier: Progress | None = None
) -> LogReader:
    reader = LogReader(patterns, earlier)
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            reader.feed(chunk)
    reader.close()
    return reader
