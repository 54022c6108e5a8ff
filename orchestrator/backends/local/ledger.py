"""The local backend's record of its jobs and their processes.

`TOKEN_TASK` is a link to the runner's process id, or to `cancelled`. Whoever makes that link first
has the job, so it never starts twice.
"""

import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths

CANCELLED = "cancelled"


class Ledger:
    def __init__(self, paths: Paths) -> None:
        self.folder = paths.local

    def entries(self) -> set[str]:
        return set(names_in(self.folder))

    def holder(self, job_id: str) -> str:
        return str((self.folder / job_id).readlink())

    def runner(self, job_id: str) -> psutil.Process | None:
        return process_named(self.holder(job_id), job_id)

    def cancel(self, job_id: str) -> None:
        self.folder.mkdir(exist_ok=True)
        try:
            (self.folder / job_id).symlink_to(CANCELLED)
        except FileExistsError:
            if runner := self.runner(job_id):
                with suppress(psutil.NoSuchProcess):
                    runner.terminate()


def process_named(pid: str | None, word: str) -> psutil.Process | None:
    """The process, if it still has `word` in its command line, since ids are reused."""
    if pid is None or not pid.isdigit():
        return None
    with suppress(psutil.Error):
        process = psutil.Process(int(pid))
        if not process.cmdline():  # As it is for a moment during an exec.
            time.sleep(0.05)
        if word in process.cmdline():
            return process
    return None


def kill_orphans(job_ids: Collection[str]) -> None:
    """End what a killed runner left running, before the run gets another job."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("SWEEP_JOB_ID") in job_ids:
            with suppress(psutil.Error):
                process.kill()
