"""Following an attempt's log, its marks and its metric files while they are written."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.runner import marks
from orchestrator.store.files import read_file

if TYPE_CHECKING:
    from orchestrator.trainer_logs.metric_files import MetricFiles, Span

_CHUNK = 1 << 18
_FAR_BEHIND = 1 << 20  # With more bytes than this unread, the log is sampled and not read in full.
_LONGEST_REST = 4.0  # Seconds between reads of a log that has long been silent.


class Watcher:
    """With a `length`, that much of a finished log is read, and none of it is sampled."""

    def __init__(
        self,
        log: Path,
        marks_file: Path,
        reader: LogReader,
        metric_files: MetricFiles | None = None,
        length: int | None = None,
    ) -> None:
        self.reader, self.metric_files, self._length = reader, metric_files, length
        self.marks: list[str] = []
        self.stepped_at: float | None = None
        self.printed_at: float | None = None
        self._first: tuple[int, float] | None = None  # The first step seen, and when.
        self._step: int | None = None
        self._logged_step: int | None = None
        self._file, self._offset = log.open("rb", buffering=0), 0
        self._marks_file = marks_file
        self._read_at = self._began = time.monotonic()
        self._flooded = False

    @property
    def told_to_stop(self) -> bool:
        return marks.WARNED in self.marks or marks.STOPPED in self.marks

    @property
    def progress(self) -> Progress:
        logged = self.reader.progress
        return self.metric_files.filling(logged) if self.metric_files else logged

    @property
    def fault(self) -> Fault | None:
        """A divergence in the log or the metric files, or else the log's first real error."""
        logged = self.reader.fault
        if logged and logged.reason is Reason.DIVERGED:
            return logged
        return (self.metric_files and self.metric_files.fault) or logged

    @property
    def active_at(self) -> float:
        """When training last showed life. Metric files lag, so for them output counts too."""
        if not self.metric_files or self._logged_step is not None:
            return self.stepped_at or 0
        return max(self.stepped_at or 0, self.printed_at or 0) + self.metric_files.lag

    @property
    def step_seconds(self) -> float | None:
        if self._first is None or self._step is None or self._step <= self._first[0]:
            return None
        return ((self.stepped_at or 0) - self._first[1]) / (self._step - self._first[0]) or None

    def read_if_due(self) -> bool:
        """As `read`, but ever more rarely while the log is silent, since its disk is shared."""
        now = time.monotonic()
        rest = min(_LONGEST_REST, (now - (self.printed_at or self._began)) / 10)
        if now - self._read_at < rest and self._read_at > (self.printed_at or 0):
            return False
        self._read_at = now
        return self.read()

    def read(self) -> bool:
        """Take in one chunk of the log. False if it had nothing new."""
        left = _CHUNK if self._length is None else self._length - self._offset
        chunk = self._file.read(min(_CHUNK, left))
        self._offset += len(chunk)
        far_behind = self._length is None and len(chunk) == _CHUNK and self._backlog() > _FAR_BEHIND
        self._flooded = far_behind or (self._flooded and bool(chunk))  # Until it has caught up.
        if chunk:
            (self.reader.feed_sample if self._flooded else self.reader.feed)(chunk)
            self.printed_at, self._logged_step = time.monotonic(), self.reader.progress.step
            self._note_step(self._logged_step)
        return bool(chunk)

    def read_marks(self) -> list[str]:
        """The file is opened anew each time, which makes NFS show what other nodes appended."""
        with suppress(OSError):
            self.marks = read_file(self._marks_file).decode(errors="replace").split("\n")[:-1]
        return self.marks

    def read_metric_files(self) -> bool:
        """False if no look was due."""
        if not (self.metric_files and self.metric_files.poll()):
            return False
        self._note_step(self.progress.step)
        return True

    def close(self, until: float | None = None, spans: Mapping[str, Span] | None = None) -> None:
        self.read_marks()
        while self.read():
            pass
        self.reader.close()
        self._file.close()
        if self.metric_files:
            self.metric_files.close(until or time.time(), spans)

    @property
    def length_read(self) -> int:
        return self._offset

    def _backlog(self) -> int:
        return os.fstat(self._file.fileno()).st_size - self._offset

    def _note_step(self, step: int | None) -> None:
        if step is not None and step != self._step:
            self._step, self.stepped_at = step, time.monotonic()
            self._first = self._first or (step, self.stepped_at)
