"""The runner's own writing: its attempt's file, and its few lines in the log."""

import subprocess
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from orchestrator.records.progress import Progress
from orchestrator.runner.claim import Claim

HEARTBEAT = 15.0
FULL_DISK_PATIENCE = 60


class Journal:
    """A disk that is full or stumbles is no reason to stop training, so nothing here raises."""

    def __init__(self, claim: Claim) -> None:
        self.attempt = claim.attempt
        self._claim = claim
        self._gpu_name: str | None = None
        if self.attempt.gpus:
            threading.Thread(target=self._find_gpu_name, daemon=True).start()

    def say(self, message: str) -> None:
        with suppress(OSError), self._claim.log.open("a") as log:
            log.write(f"sweep: {message}\n")

    def is_due(self, progress: Progress) -> bool:
        """The first step is written at once, as the policy turns on it; later ones seldom."""
        last = self.attempt
        age = time.time() - last.updated
        news = progress != last.progress and age > 1 + (last.updated - last.started) / 60
        return news or age > HEARTBEAT or progress.first_step != last.progress.first_step

    def record(self, **changes: object) -> None:
        self.attempt = replace(
            self.attempt, gpu_name=self._gpu_name, updated=time.time(), **changes
        )
        deadline = time.monotonic() + (FULL_DISK_PATIENCE if self.attempt.ended else 0)
        while not self._write() and time.monotonic() < deadline:
            time.sleep(1)

    def _write(self) -> bool:
        try:
            self._claim.files.update(self.attempt)
        except OSError:
            return False
        return True

    def _find_gpu_name(self) -> None:
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
            names = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=30)
            self._gpu_name = names.partition("\n")[0].strip() or None
