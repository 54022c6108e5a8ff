"""Becoming the one runner of a run folder, and keeping that attempt's file up to date."""

import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.interface import Allocation
from orchestrator.model.attempt import NO_OUTCOME, Attempt, Progress
from orchestrator.model.script import Script
from orchestrator.model.state import Status, Task, Ticket
from orchestrator.policy.attempts import after
from orchestrator.runner.marks import FENCE_EVERY
from orchestrator.store.attempts import AttemptFiles, load_script
from orchestrator.store.paths import Paths, attempt_log, job_log, latest_log
from orchestrator.store.state_file import upgraded


class Claim(Struct, frozen=True):
    ticket: Ticket
    task: Task
    script: Script
    files: AttemptFiles
    earlier: list[Attempt]
    attempt: Attempt
    run_dir: Path
    log: Path

    @property
    def marks(self) -> Path:
        return self.files.file(self.attempt.number, "marks")


def claim(paths: Paths, ticket: Ticket, allocation: Allocation) -> Claim | None:
    """The next attempt of this job's run, or None if this job is not to make one."""
    task = ticket.tasks[allocation.task]
    files = AttemptFiles(paths, task.key)
    earlier = files.read()
    if objection := _objection(ticket, files, earlier[task.forgiven :]):
        print(f"sweep: row {task.idx} is not started, since {objection}.")
        return None
    script, now = upgraded(load_script(paths, task.script)), time.time()
    attempt = Attempt(
        number=files.last_number() + 1,
        token=ticket.token,
        job_id=f"{allocation.array}_{allocation.task}",
        started=now,
        updated=now,
        nodes=allocation.nodes,
        gpus=ticket.resources.gpus,
    )
    try:
        files.claim(attempt)
    except FileExistsError:
        print(f"sweep: row {task.idx} is not started, since another runner has it.")
        return None
    if earlier and (earlier[-1].cut_off or not earlier[-1].ended):
        time.sleep(2 * FENCE_EVERY)  # A step can outlive its job. Let it see our claim and end.
    log = _take_log(paths.located(ticket.logs), task, attempt, allocation)
    closed = [each.closed(NO_OUTCOME) for each in earlier]
    return Claim(ticket, task, script, files, closed, attempt, paths.located(task.folder), log)


def _objection(ticket: Ticket, files: AttemptFiles, counted: list[Attempt]) -> str | None:
    if not files.permits(ticket.token):
        return "it was cancelled or given to a later job"
    if counted and counted[-1].done:
        return "it is done"
    # Slurm requeues by its own rules. With a new token, a pass has already asked ours.
    if counted and counted[-1].token == ticket.token:
        status, fault = after([each.closed(NO_OUTCOME) for each in counted], ticket.settings.retry)
        if status is Status.FAILED and fault:
            return f"it has failed: {fault.message}"
    return None


def _take_log(logs: Path, task: Task, attempt: Attempt, allocation: Allocation) -> Path:
    """Rename the job's output, so that what the backend adds later is in the attempt's log."""
    log, latest = attempt_log(logs, task.key, attempt.number), latest_log(logs, task.idx)
    with suppress(OSError):  # If the log cannot be written either, the launch will say so.
        job_log(logs, allocation.array, allocation.task).rename(log)
        latest.unlink(missing_ok=True)
        latest.symlink_to(log.name)
    return log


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
