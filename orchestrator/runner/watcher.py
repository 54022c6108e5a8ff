"""Following an attempt's log and its marks while they are written."""

import os
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.policy.failed_commands import Failure
from orchestrator.runner import marks
from orchestrator.trainer_logs.reader import LogReader

_CHUNK = 1 << 18
_FAR_BEHIND = 1 << 20  # With more bytes than this unread, the log is sampled and not read in full.
_LONGEST_SRUN_ERROR = 4096
_SRUN_ERROR = re.compile(rb"srun: error: ([^\n]*: tasks? [\d,-]+: [^\n]*)\n")


class Watcher:
    def __init__(self, log: Path, marks_file: Path, reader: LogReader) -> None:
        self.reader = reader
        self.told_to_stop = False
        self.script_failed = False  # The script has exited on some node, and not with 0.
        # The commands that failed, and srun's first error, since training last advanced.
        self.failures: deque[Failure] = deque(maxlen=100)
        self.srun_error: Fault | None = None
        self.stepped_at: float | None = None
        self.printed_at: float | None = None
        self._first: tuple[int, float] | None = None  # The first step seen, and when.
        self._step: int | None = None
        self._losses: tuple[float | None, float | None] = (None, None)
        self._file = log.open("rb", buffering=0)
        self._marks_file, self._marks_read = marks_file, 0
        self._ahead: deque[Failure] = deque()  # Failures at offsets that are still unread.
        self._unscanned = b""
        self._flooded = False

    @property
    def progress(self) -> Progress:
        return self.reader.progress

    @property
    def step_seconds(self) -> float | None:
        if self._first is None or self._step is None or self._step <= self._first[0]:
            return None
        return ((self.stepped_at or 0) - self._first[1]) / (self._step - self._first[0]) or None

    def read(self) -> bool:
        """Take in the new marks and one chunk of the log. False if the log had nothing new."""
        start, chunk = self._file.tell(), self._file.read(_CHUNK)
        self._read_marks()  # After the log, so that every mark within the chunk is known.
        far_behind = len(chunk) == _CHUNK and self._backlog() > _FAR_BEHIND
        self._flooded = far_behind or (self._flooded and bool(chunk))  # Until it has caught up.
        fed = 0
        while self._ahead and (self._ahead[0].offset <= start + len(chunk) or not chunk):
            failure = self._ahead.popleft()
            place = max(fed, failure.offset - start)
            self._scan(chunk[fed:place])
            self.failures.append(failure)
            fed = place
        self._scan(chunk[fed:])
        if chunk:
            self.printed_at = time.monotonic()
        return bool(chunk)

    def close(self) -> None:
        while self.read():
            pass
        self.reader.close()
        self._file.close()

    def _backlog(self) -> int:
        return os.fstat(self._file.fileno()).st_size - self._file.tell()

    def _read_marks(self) -> None:
        """The file is opened anew each time, which makes NFS show what other nodes appended."""
        with suppress(OSError), self._marks_file.open("rb") as file:
            file.seek(self._marks_read)
            whole = b"".join(line for line in file if line.endswith(b"\n"))
            self._marks_read += len(whole)
            for mark in whole.decode(errors="replace").split("\n"):
                self.told_to_stop |= mark == marks.STOPPED
                self.script_failed |= mark == marks.EXITED
                if failed := re.fullmatch(marks.FAILED, mark):
                    offset, line, code, command = failed.groups()
                    self._ahead.append(Failure(command, int(line), int(code), int(offset)))

    def _scan(self, data: bytes) -> None:
        """Feed the reader, and note srun's errors in order, so that a later step clears them."""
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
        progress = self.progress
        losses, stepped = (progress.train_loss, progress.val_loss), progress.step != self._step
        if progress.step is not None and stepped:
            self._step, self.stepped_at = progress.step, time.monotonic()
            self._first = self._first or (progress.step, self.stepped_at)
        if stepped or (progress.step is None and losses != self._losses):
            self.failures.clear()
            self.srun_error = None
        self._losses = losses
