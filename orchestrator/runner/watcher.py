"""Following an attempt's log, its marks and its metric files while they are written."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.policy.failed_commands import Failure
from orchestrator.runner import marks
from orchestrator.trainer_logs.reader import LogReader

if TYPE_CHECKING:
    from orchestrator.trainer_logs.metric_files import MetricFiles, Span

_CHUNK = 1 << 18
_FAR_BEHIND = 1 << 20  # With more bytes than this unread, the log is sampled and not read in full.
_LONGEST_SRUN_ERROR = 4096
_MOST_MARKS = 1 << 24  # Bytes of marks that are read at once.
_LONGEST_REST = 4.0  # Seconds between reads of a log that has long been silent.
_SRUN_ERROR = re.compile(rb"srun: error: ([^\n]*: tasks? [\d,-]+: [^\n]*)\n")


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
        self.marks: set[str] = set()
        # The commands that failed, and srun's first error, since training last advanced.
        self.failures: deque[Failure] = deque(maxlen=100)
        self.srun_error: Fault | None = None
        self.stepped_at: float | None = None
        self.printed_at: float | None = None
        self._first: tuple[int, float] | None = None  # The first step seen, and when.
        self._step: int | None = None
        self._logged_step: int | None = None
        self._losses: tuple[float | None, float | None] = (None, None)
        self._file, self._offset = log.open("rb", buffering=0), 0
        self._marks_path, self._marks_read = marks_file, 0
        self._marks_file: BinaryIO | None = None
        self._advanced_after = -1  # Training last advanced after this offset in the log.
        self._read_at = self._began = time.monotonic()
        self._ahead: deque[Failure] = deque()  # Failures at offsets that are still unread.
        self._unscanned, self._scanning_from = b"", 0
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
        """Take in one chunk of the log and its marks. False if the log had nothing new."""
        start = self._offset
        chunk = self._file.read(
            _CHUNK if self._length is None else min(_CHUNK, self._length - start)
        )
        self._offset += len(chunk)
        if chunk:  # After the log, so that every mark within the chunk is known.
            self.read_marks()
        far_behind = self._length is None and len(chunk) == _CHUNK and self._backlog() > _FAR_BEHIND
        self._flooded = far_behind or (self._flooded and bool(chunk))  # Until it has caught up.
        fed = 0
        while self._ahead and (self._ahead[0].offset <= start + len(chunk) or not chunk):
            failure = self._ahead.popleft()
            place = max(fed, failure.offset - start)
            self._scan(chunk[fed:place], start + fed)
            if failure.offset > self._advanced_after:  # Another node's mark may be seen late.
                self.failures.append(failure)
            fed = place
        self._scan(chunk[fed:], start + fed)
        if chunk:
            self.printed_at = time.monotonic()
        return bool(chunk)

    def read_metric_files(self) -> bool:
        """False if no look was due. Their steps clear no failure, since they may be older."""
        if not (self.metric_files and self.metric_files.poll()):
            return False
        self._note_step(self.progress.step)
        return True

    def close(self, until: float | None = None, spans: Mapping[str, Span] | None = None) -> None:
        self.read_marks(from_other_nodes=True)
        while self.read():
            pass
        self.reader.close()
        self._file.close()
        if self._marks_file:
            self._marks_file.close()
        if self.metric_files:
            self.metric_files.close(until or time.time(), spans)

    def _backlog(self) -> int:
        return os.fstat(self._file.fileno()).st_size - self._offset

    def read_marks(self, *, from_other_nodes: bool = False) -> set[str]:
        """NFS shows what other nodes have appended only to a process that opens the file anew."""
        with suppress(OSError):
            if from_other_nodes and self._marks_file:
                self._marks_file.close()
                self._marks_file = None
            self._marks_file = self._marks_file or self._marks_path.open("rb", buffering=0)
            new = os.pread(self._marks_file.fileno(), _MOST_MARKS, self._marks_read)
            whole = new[: new.rfind(b"\n") + 1]
            self._marks_read += len(whole)
            for mark in whole.decode(errors="replace").splitlines():
                if failed := re.fullmatch(marks.FAILED, mark):
                    offset, line, code, command = failed.groups()
                    self._ahead.append(Failure(command, int(line), int(code), int(offset)))
                else:
                    self.marks.add(mark)
        return self.marks

    def _scan(self, data: bytes, offset: int) -> None:
        """Feed the reader, and note srun's errors in order, so that a later step clears them."""
        self._scanning_from = offset
        text, fed = self._unscanned + data, len(self._unscanned)
        if b"srun: error" in text:
            for error in _SRUN_ERROR.finditer(text):
                self._feed(text[fed : error.end()])
                fed = error.end()
                said = error[1].decode(errors="replace")
                self.srun_error = self.srun_error or Fault(Reason.ERROR, f"srun: {said}")
        self._feed(text[fed:])
        self._unscanned = text[text.rfind(b"\n") + 1 :][-_LONGEST_SRUN_ERROR:]

    def _feed(self, data: bytes) -> None:
        if not data:
            return
        (self.reader.feed_sample if self._flooded else self.reader.feed)(data)
        progress = self.reader.progress
        losses = progress.train_loss, progress.val_loss
        stepped = progress.step != self._logged_step
        if progress.step is not None:
            self._logged_step = progress.step
            self._note_step(progress.step)
        if stepped or (progress.step is None and losses != self._losses):
            self._advanced_after = self._scanning_from
            self.failures.clear()
            self.srun_error = None
        self._losses = losses

    def _note_step(self, step: int | None) -> None:
        if step is not None and step != self._step:
            self._step, self.stepped_at = step, time.monotonic()
            self._first = self._first or (step, self.stepped_at)
