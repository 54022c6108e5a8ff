"""Following an attempt's log while it is written."""

import os
import re
import time
from collections import deque
from pathlib import Path

from orchestrator.logs.reader import LogReader
from orchestrator.records.progress import Fault, Progress, Reason
from orchestrator.runner.orders import STOPPED
from orchestrator.runner.steps import Failure

_CHUNK = 1 << 18
_FAR_BEHIND = 1 << 20
_LONGEST_MARK = 4096

# What agents, srun and the preamble of a user's own script say of the script's processes.
_MARKS = re.compile(
    rf"(?P<stopped>{STOPPED})"
    r"|srun: error: (?P<task>[^\n]*: tasks? [\d,-]+: [^\n]*)"
    r"|sweep: line (?P<line>\d+) failed with (?P<code>\d+): (?P<command>[^\n]*)".encode()
)


class Watcher:
    def __init__(self, log: Path, reader: LogReader, script: str) -> None:
        self.reader = reader
        self.told_to_stop = False
        self.failed_step: Fault | None = None  # The first since training last advanced.
        self.failures: deque[Failure] = deque(maxlen=100)  # Of any command, since then.
        self.stepped_at: float | None = None
        self._first: tuple[int, float] | None = None
        self._step: int | None = None
        self._script = script
        self._file = log.open("rb", buffering=0)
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
        """Take in one chunk. False if there was none."""
        chunk = self._file.read(_CHUNK)
        far_behind = len(chunk) == _CHUNK and self._backlog() > _FAR_BEHIND
        self._flooded = far_behind or (self._flooded and bool(chunk))  # Until it has caught up.
        text, fed = self._unscanned + chunk, len(self._unscanned)
        whole = text.rfind(b"\n") + 1
        if b"sweep: " in text or b"srun: error" in text:
            for mark in _MARKS.finditer(text, 0, whole):
                self._feed(text[fed : mark.end()])
                fed = max(fed, mark.end())
                self._note(mark)
        self._feed(text[fed:])
        self._unscanned = text[whole:][-_LONGEST_MARK:]
        return bool(chunk)

    def close(self) -> None:
        while self.read():
            pass
        self.reader.close()
        self._file.close()

    def _backlog(self) -> int:
        return os.fstat(self._file.fileno()).st_size - self._file.tell()

    def _feed(self, data: bytes) -> None:
        (self.reader.skim if self._flooded else self.reader.feed)(data)
        step = self.progress.step if data else self._step
        if step is not None and step != self._step:
            self._step, self.stepped_at, self.failed_step = step, time.monotonic(), None
            self.failures.clear()
            self._first = self._first or (step, self.stepped_at)

    def _note(self, mark: re.Match[bytes]) -> None:
        said = {k: v.decode(errors="replace") for k, v in mark.groupdict().items() if v is not None}
        if "stopped" in said:
            self.told_to_stop = True
        elif "task" in said:
            self.failed_step = self.failed_step or Fault(Reason.ERROR, f"srun: {said['task']}")
        else:
            failure = Failure(said["command"], int(said["line"]), int(said["code"]))
            self.failures.append(failure)
            if failure.is_of_training(self._script):
                self.failed_step = self.failed_step or failure.fault
