"""The local backend, as a command or a pass sees it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil
from msgspec.structs import replace

from orchestrator.backends.api import Backend, RunInside
from orchestrator.backends.local.ledger import CANCELLED, Ledger, process_named
from orchestrator.model.attempt import Attempt, Fault, Reason
from orchestrator.model.script import Resources
from orchestrator.model.settings import Settings
from orchestrator.model.site import Listing, Phase, Site, Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.model.units import count
from orchestrator.store.environment import carrying
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper

if TYPE_CHECKING:
    from orchestrator.backends.local.queue import Queue
    from orchestrator.backends.probes import Checkup, Finding

# What is assumed of a runner that is gone. One that ended by itself left an outcome, which wins.
_KILLED = Fault(Reason.NODE_FAILURE, "the runner was killed, or the machine restarted")
_OF_PYTHON = ("PYTHON", "LD_LIBRARY_PATH")


class LocalBackend(Backend):
    """A ticket's token serves as its array's id."""

    shared = has_steps = False
    keeper_starts_jobs = True

    def __init__(self, paths: Paths, state: State) -> None:
        super().__init__(paths, state)
        self._ledger = Ledger(paths)

    @staticmethod
    def place(site: Site) -> str:
        return "this machine"

    @staticmethod
    def beyond_limits(asked: Resources, site: Site) -> list[str]:
        if asked.nodes > 1:
            return [f"nodes is {asked.nodes}, but the local backend has one machine. Use nodes 1."]
        if asked.gpus > (gpus := site.partitions[site.name].gpus):
            return [
                f"gpus is {asked.gpus}, but this machine has {gpus}. "
                f"Use gpus {gpus}, or submit where there is Slurm."
            ]
        return []

    @staticmethod
    def node_gpus(site: Site, partition: str | None, configured: int | None) -> int | None:
        return None

    @staticmethod
    def default_gpus(site: Site) -> int:
        """One, if there are any. Jobs that were given none would all crowd onto the first."""
        return min(1, site.partitions[site.name].gpus)

    @staticmethod
    def usable(settings: Settings) -> Settings:
        return replace(settings, keeper=True, keeper_options=(), max_queued=None)

    @staticmethod
    def examine(site: Site, checkup: Checkup) -> list[Finding]:
        from orchestrator.backends.probes import Finding, Verdict, run_here

        machine = site.partitions[site.name]
        why = "The backend is local" if checkup.backend_was_named else "There is no sbatch on PATH"
        has = f"{count(machine.cpus, 'CPU')} and {count(machine.gpus, 'GPU')}"
        found = Finding("machine", Verdict.OK, f"{why}, so rows run here, on {has}.")
        return [found, *run_here(checkup.probes)]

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

    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        def with_gpus_of(runner: psutil.Process) -> RunInside:
            visible = runner.environ().get("CUDA_VISIBLE_DEVICES", "")
            return lambda nodes, terminal: ["env", f"CUDA_VISIBLE_DEVICES={visible}"]

        runners = {attempt.job_id: self._ledger.runner(attempt.job_id) for attempt in attempts}
        return {job_id: with_gpus_of(runner) for job_id, runner in runners.items() if runner}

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

    def senders(self) -> list[Mapping[str, str]]:
        return [self._running_keepers_environment() or os.environ, os.environ]

    def own_queue(self) -> Queue:
        from orchestrator.backends.local.queue import Queue

        return Queue(self._paths, self._state)

    def _running_keepers_environment(self) -> dict[str, str]:
        if keeper := process_named(load_keeper(self._paths).job_id, self._state.home):
            with suppress(psutil.Error):
                return keeper.environ()
        return {}

    def _keeper_environment(self) -> dict[str, str]:
        """A keeper inherits the GPUs and secrets of one that it replaces, but runs our Python."""
        theirs = self._running_keepers_environment() or os.environ
        base = {k: v for k, v in theirs.items() if not k.startswith(_OF_PYTHON)}
        base |= {k: v for k, v in os.environ.items() if k.startswith(_OF_PYTHON)}
        in_use = {run.script.file for run in self._state.runs.values() if run.active}
        return base | carrying(self._paths, in_use, [theirs, os.environ])

    def _listing(self, job: Job, entries: set[str]) -> Listing:
        job_id = f"{job.token}_{job.task}"
        if job_id not in entries:
            return Listing(job.token, Phase.PENDING, "Resources")
        if self._ledger.holder(job_id) == CANCELLED:
            return Listing(job.token, Phase.ENDED, fault=Fault(Reason.CANCELLED))
        if self._ledger.runner(job_id):
            return Listing(job.token, Phase.RUNNING)
        return Listing(job.token, Phase.ENDED, fault=_KILLED)
