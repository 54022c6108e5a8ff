"""Follows one attempt's output as it streams."""

import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from orchestrator.records.errors import InputError
from orchestrator.records.progress import Fault, Progress, Reason


def check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"[logs] patterns: '{pattern}' is not a regex: {error}.") from None


class LogReader:
    def __init__(self, patterns: Sequence[str] = (), earlier: Progress | None = None) -> None:
        self.progress = Progress()
        self.fault: Fault | None = None
        self._pending = b""

    def feed(self, chunk: bytes) -> None:
        *lines, pending = (self._pending + chunk).split(b"\n")
        self._pending = pending[-65536:]
        for line in lines:
            if re.match(rb"[\w.]*Error\b", line):
                reason = Reason.OUT_OF_MEMORY if b"out of memory" in line else Reason.ERROR
                self.fault = self.fault or Fault(reason, line.decode(errors="replace"))
            elif line.startswith(b"{"):
                self._read_json(line)

    def close(self) -> None:
        self.feed(b"\n")

    def _read_json(self, line: bytes) -> None:
        try:
            fields = msgspec.json.decode(line)
        except msgspec.DecodeError:
            return
        known = ("step", "total_steps", "train_loss", "val_loss")
        news = {key: fields[key] for key in known if key in fields}
        if "step" in news and self.progress.first_step is None:
            news["first_step"] = news["step"]
        if "val_loss" in news:
            news["val_step"] = news.get("step", self.progress.step)
        self.progress = replace(self.progress, **news)
