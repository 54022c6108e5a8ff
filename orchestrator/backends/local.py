"""One machine: a folder for a queue, and a detached keeper that starts what there is room for.

`TOKEN` is an empty file that puts a ticket in the queue. `TOKEN_TASK` is a link to the runner's
process id, or to `cancelled`. Whoever makes that link first has the job, so it never starts twice.
"""

import os
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import psutil

from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.site import Listing, Phase, Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.store.environment import keeper_environment
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper

# A runner that ends by itself leaves an outcome, which outranks this.
_KILLED = Fault(Reason.NODE_FAILURE, "the runner was killed, or the machine restarted")
_OF_PYTHON = ("PYTHON", "LD_LIBRARY_PATH")


class LocalBackend:
    """A ticket's token serves as its array's id."""

    def __init__(self, paths: Paths, state: State) -> None:
        self._paths, self._state = paths, state
        self._ledger = Ledger(paths)

    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        if (here := os.uname().nodename) != (home := self._state.site.name):
            return Snapshot(error=f"its jobs are on {home}, not {here}", elsewhere=True)
        entries = self._ledger.entries()
        listed = {
            (job.token, job.task): self._listing(job, entries)
            for job in jobs
            if job.token in entries
        }
        # The keeper goes on making passes for as long as its file names it.
        keeper = process_named(load_keeper(self._paths).job_id, self._state.home)
        keepers = {str(keeper.pid): Listing(str(keeper.pid), Phase.PENDING)} if keeper else {}
        return Snapshot(listed, keepers=keepers)

    def submit(self, ticket: Ticket) -> str:
        self._ledger.enqueue(ticket.token)
        return ticket.token

    def cancel(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            self._ledger.cancel(job_id)

    def release(self, job_ids: Sequence[str]) -> None:
        """Nothing is ever held."""

    def exclude(self, array: str, nodes: Sequence[str]) -> None:
        """There is no other node to go to."""

    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        # The shell leaves at once, so the keeper is nobody's child and has no terminal.
        command = [self._state.python, "-P", "-m", "orchestrator.keeper", self._state.home]
        detach = ["sh", "-c", '"$@" >>"$0" 2>&1 & echo $!', str(self._paths.keeper_log), *command]
        env = self._keeper_environment()
        return subprocess.check_output(
            detach, cwd="/", env=env, stdin=subprocess.DEVNULL, start_new_session=True, text=True
        ).strip()

    def hasten_keeper(self, keeper_id: str, delay: float) -> None:
        """The keeper never sleeps for long."""

    def stop_keepers(self, keeper_ids: Sequence[str]) -> None:
        """The keeper ends when its file no longer names it."""

    def _keeper_environment(self) -> dict[str, str]:
        """A keeper inherits the GPUs and secrets of one that it replaces, but runs our Python."""
        theirs = running_keeper_environment(self._paths, self._state) or os.environ
        base = {k: v for k, v in theirs.items() if not k.startswith(_OF_PYTHON)}
        base |= {k: v for k, v in os.environ.items() if k.startswith(_OF_PYTHON)}
        in_use = {run.script.file for run in self._state.runs.values() if run.active}
        return keeper_environment(self._paths, base, in_use)

    def _listing(self, job: Job, entries: set[str]) -> Listing:
        job_id = f"{job.token}_{job.task}"
        if job_id not in entries:
            return Listing(job.token, Phase.PENDING, "Resources")
        if self._ledger.holder(job_id) == CANCELLED:
            return Listing(job.token, Phase.ENDED, cause=Fault(Reason.CANCELLED))
        if self._ledger.runner(job_id):
            return Listing(job.token, Phase.RUNNING)
        return Listing(job.token, Phase.ENDED, cause=_KILLED)


def running_keeper_environment(paths: Paths, state: State) -> dict[str, str] | None:
    if keeper := process_named(load_keeper(paths).job_id, state.home):
        with suppress(psutil.Error):
            return keeper.environ()
    return None


CANCELLED = "cancelled"


class Ledger:
    def __init__(self, paths: Paths) -> None:
        self.folder = paths.local

    def entries(self) -> set[str]:
        return set(names_in(self.folder))

    def enqueue(self, token: str) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / token).touch()

    def holder(self, job_id: str) -> str:
        return str((self.folder / job_id).readlink())

    def runner(self, job_id: str) -> psutil.Process | None:
        return process_named(self.holder(job_id), job_id)

    def cancel(self, job_id: str) -> None:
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
