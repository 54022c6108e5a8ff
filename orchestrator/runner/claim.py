"""Claiming a run's next attempt, which only one runner can do, and keeping its file up to date."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.api import Allocation
from orchestrator.model.attempt import NO_OUTCOME, Attempt, Fault, Progress
from orchestrator.model.script import LAST_STEP, Script
from orchestrator.model.secrets import without
from orchestrator.model.state import Task, Ticket, run_id
from orchestrator.policy.attempts import job_makes_a_pass, objection_to_start, only_reports
from orchestrator.runner.gpus import gpu_name
from orchestrator.runner.orders import FENCE_EVERY
from orchestrator.store.attempts import AttemptFiles, load_script
from orchestrator.store.environment import known_secrets
from orchestrator.store.files import replace_file
from orchestrator.store.mounts import refuse_unsafe_mount
from orchestrator.store.pass_request import pass_requested
from orchestrator.store.paths import Paths, attempt_log, job_log, latest_log

HEARTBEAT = 30.0  # Seconds between writes of the attempt's file when there is no progress.
PASS_TIMEOUT = 180
FULL_DISK_PATIENCE = 600  # Seconds for which writing the outcome is tried again.


class Claim(Struct, frozen=True):
    """An attempt that this runner has won, with all that is needed to run it."""

    paths: Paths
    ticket: Ticket
    task: Task
    script: Script
    files: AttemptFiles
    earlier: list[Attempt]
    attempt: Attempt
    run_dir: Path
    log: Path

    @property
    def run_id(self) -> str:
        return run_id(self.ticket.sweep_id, self.task.key)

    @property
    def marks(self) -> Path:
        return self.files.file(self.attempt.number, "marks")


def claim(paths: Paths, ticket: Ticket, allocation: Allocation) -> Claim | None:
    """The next attempt of this job's run, or None if this job is not to make one."""
    task = ticket.tasks[allocation.task]
    files = AttemptFiles(paths, task.key)
    earlier = files.read()
    counted, permitted = earlier[task.forgiven :], files.permits(ticket.token)
    retry = ticket.settings.retry
    outdated = files.is_outdated(ticket.token)
    if objection := objection_to_start(
        counted, ticket.token, retry, permitted=permitted, outdated=outdated
    ):
        print(f"sweep: row {task.idx} is not started, since {objection}.")
        return None
    refuse_unsafe_mount(paths.home)
    check_room(paths.located(ticket.logs))
    script, now = load_script(paths, task.script), time.time()
    if task.branch:
        script = replace(script, text=script.text.replace(LAST_STEP, str(task.branch.pinned)))
    attempt = Attempt(
        number=files.last_number() + 1,
        token=ticket.token,
        job_id=allocation.job_id,
        started=now,
        updated=now,
        nodes=allocation.nodes,
        gpus=ticket.resources.gpus,
        gpu_share=ticket.resources.gpu_share,
        billed_gpus=allocation.billed_gpus,
        shared_job=allocation.shared_job,
        gpu_ids=allocation.gpu_ids,
        script_started=False,
        last_step=script.configured_last_step,
    )
    try:
        files.claim(attempt)
    except FileExistsError:
        print(f"sweep: row {task.idx} is not started, since another runner has it.")
        return None
    if earlier and (earlier[-1].cut_off or not earlier[-1].ended):
        # The last attempt's agents may have outlived their job. Let them see this claim and exit.
        time.sleep(2 * FENCE_EVERY)
    log = _take_log(paths.located(ticket.logs), task, attempt, allocation)
    closed = [each.closed(NO_OUTCOME) for each in earlier]
    return Claim(
        paths, ticket, task, script, files, closed, attempt, paths.located(task.folder), log
    )


def make_a_pass(paths: Paths, run_key: str) -> None:
    """The pass is a process of its own, so that the runner stays small."""
    command = [sys.executable, "-P", "-m", "orchestrator.keeper", str(paths.home), run_key]
    with paths.keeper_log.open("ab") as log:
        subprocess.check_call(command, stdout=log, stderr=log, timeout=PASS_TIMEOUT)


def check_room(folder: Path) -> None:
    """Raises OSError if the folder's disk is full. Only a write shows that a quota is used up."""
    probe = folder / f".probe-{os.urandom(4).hex()}"
    replace_file(probe, b"\n")
    probe.unlink()


def _take_log(logs: Path, task: Task, attempt: Attempt, allocation: Allocation) -> Path:
    """Rename the job's output, so that what the backend adds later is in the attempt's log."""
    log = attempt_log(logs, task.key, attempt.number)
    latest = latest_log(logs, task.idx, task.stage)
    with suppress(OSError):  # If the log cannot be written either, the launch will say so.
        job_log(logs, allocation.job_id).rename(log)
        latest.unlink(missing_ok=True)
        latest.symlink_to(log.name)
    return log


class Recorder:
    """Writes the attempt's file and log. It never raises: a full disk must not stop training."""

    def __init__(self, claim: Claim) -> None:
        self.attempt = claim.attempt
        self._claim, self._secrets = claim, known_secrets(claim.script.text)
        self.is_written = True  # The attempt's file holds all that was recorded.
        self.log_error: OSError | None = None  # Why some of the script's output may be lost.
        self._gpu_name: str | None = None
        if self.attempt.gpus:
            threading.Thread(target=self._find_gpu_name, daemon=True).start()

    def say(self, message: str) -> None:
        try:
            with self._claim.log.open("a") as log:
                log.write(f"sweep: {without(self._secrets, message)}\n")
        except OSError as error:
            self.log_error = error

    def check_log(self) -> None:
        """Note if the log's disk is full, since srun silently drops output that it cannot write."""
        try:
            check_room(self._claim.log.parent)
        except OSError as error:
            self.log_error = error

    def is_due(self, progress: Progress, script_started: bool) -> bool:
        """Whether to write the attempt's file now.

        The script's start and its first step are written at once, since stalls are counted by
        them. Later progress is written less often as the attempt ages.
        """
        last = self.attempt
        age = time.time() - last.updated
        news = progress != last.progress and age > 1 + (last.updated - last.started) / 60
        began = (script_started, progress.first_step)
        return news or age > HEARTBEAT or began != (last.script_started, last.progress.first_step)

    def note(self, **changes: object) -> None:
        """Change the attempt in memory. The next `record` writes it."""
        self.attempt = replace(self.attempt, **changes)

    def record(self, **changes: object) -> None:
        if isinstance(fault := changes.get("fault"), Fault):
            changes["fault"] = fault.redacted(self._secrets)
        self.attempt = replace(
            self.attempt, gpu_name=self._gpu_name, updated=time.time(), **changes
        )
        deadline = time.monotonic() + (FULL_DISK_PATIENCE if self.attempt.ended else 0)
        while not self._write() and time.monotonic() < deadline:
            time.sleep(1)

    def make_a_pass(self, allocation: Allocation) -> None:
        """Make a pass now, unless the attempt needs none or another job has asked for one."""
        if not (allocation.makes_passes and job_makes_a_pass(self.attempt)):
            return
        paths = self._claim.paths
        request = pass_requested(paths, only_report=only_reports(self.attempt))
        with suppress(OSError, subprocess.SubprocessError), request as is_ours:
            if is_ours:
                make_a_pass(paths, self._claim.task.key)

    def _write(self) -> bool:
        self.is_written = False
        with suppress(OSError):
            self._claim.files.update(self.attempt)
            self.is_written = True
        return self.is_written

    def _find_gpu_name(self) -> None:
        self._gpu_name = gpu_name()
