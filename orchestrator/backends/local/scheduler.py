"""The local backend, as a command or a pass sees it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil
from msgspec.structs import replace

from orchestrator.backends.api import InteractiveJob, Requests, RunInside, Scheduler
from orchestrator.backends.local.ledger import CANCELLED, Ledger, process_named
from orchestrator.backends.tables import Tables
from orchestrator.model.attempt import Attempt, Fault, Reason
from orchestrator.model.script import Request
from orchestrator.model.settings import Settings
from orchestrator.model.site import Listing, Phase, Site, Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.model.units import count
from orchestrator.store.environment import carrying
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper

if TYPE_CHECKING:
    from orchestrator.backends.local.launcher import LocalWorker
    from orchestrator.backends.probes import Finding, TrialSpec

# What is assumed of a runner that is gone. One that ended by itself left an outcome, which wins.
_KILLED = Fault(Reason.NODE_FAILURE, "the runner was killed, or the machine restarted")
_OF_PYTHON = ("PYTHON", "LD_LIBRARY_PATH")


class LocalScheduler(Scheduler):
    shared = False
    keeper_stays_on = True

    def __init__(self, paths: Paths, state: State) -> None:
        super().__init__(paths, state)
        self._ledger = Ledger(paths)

    @staticmethod
    def place(site: Site) -> str:
        return "this machine"

    @staticmethod
    def requests(site: Site, tables: Tables, signal: str | int | None) -> Requests:
        from orchestrator.backends.local.requests import LocalRequests

        return LocalRequests(site, tables.slurm, signal)

    @staticmethod
    def settings(common: Settings, tables: Tables, example: Request) -> Settings:
        return replace(common, local_jobs=tables.local.jobs)

    @staticmethod
    def examine(site: Site, spec: TrialSpec) -> list[Finding]:
        from orchestrator.backends.probes import Finding, Verdict, run_here

        machine = site.partitions[site.name]
        why = "The backend is local" if spec.backend_was_named else "There is no sbatch on PATH"
        has = f"{count(machine.cpus, 'CPU')} and {count(machine.gpus, 'GPU')}"
        found = Finding("machine", Verdict.OK, f"{why}, so rows run here, on {has}.")
        return [found, *run_here(spec.probes)]

    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        if (here := os.uname().nodename) != (home := self.state.site.name):
            return Snapshot(error=f"its jobs are on {home}, not {here}", elsewhere=True)
        entries = self._ledger.entries()
        listed = {(job.token, job.task): self._listing(job, entries) for job in jobs}
        # The keeper goes on making passes for as long as its file names it.
        keeper = self._keeper()
        keepers = {str(keeper.pid): Listing(str(keeper.pid), Phase.PENDING)} if keeper else {}
        return Snapshot(listed, keepers=keepers)

    def submit(self, ticket: Ticket) -> dict[int, str]:
        """The keeper takes its jobs from the state."""
        return {task: f"{ticket.token}_{task}" for task in ticket.tasks}

    def cancel(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            self._ledger.cancel(job_id)

    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        def with_gpus_of(runner: psutil.Process) -> RunInside:
            visible = runner.environ().get("CUDA_VISIBLE_DEVICES", "")
            return lambda nodes, terminal: ["env", f"CUDA_VISIBLE_DEVICES={visible}"]

        runners = {attempt.job_id: self._ledger.runner(attempt.job_id) for attempt in attempts}
        return {job_id: with_gpus_of(runner) for job_id, runner in runners.items() if runner}

    def run_interactively(self, job: InteractiveJob) -> int:
        from orchestrator.backends.local.launcher import run_here

        return run_here(job)

    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        # The shell leaves at once, so the keeper is nobody's child and has no terminal.
        command = [self.state.python, "-P", "-m", "orchestrator.keeper", self.state.home]
        detach = ["sh", "-c", '"$@" >>"$0" 2>&1 & echo $!', str(self._paths.keeper_log), *command]
        env = self._keeper_environment()
        return subprocess.check_output(
            detach, cwd="/", env=env, stdin=subprocess.DEVNULL, start_new_session=True, text=True
        ).strip()

    def senders(self) -> list[Mapping[str, str]]:
        return [self._running_keepers_environment() or os.environ, os.environ]

    def own_worker(self) -> LocalWorker:
        from orchestrator.backends.local.launcher import LocalWorker

        return LocalWorker(self._paths, self.state)

    def _keeper(self) -> psutil.Process | None:
        """The running keeper, unless it is a former owner's, whose variables must not be used."""
        keeper = process_named(load_keeper(self._paths).job_id, self.state.home)
        with suppress(psutil.Error):
            if keeper and keeper.uids().real not in self.state.former_owners.values():
                return keeper
        return None

    def _running_keepers_environment(self) -> dict[str, str]:
        if keeper := self._keeper():
            with suppress(psutil.Error):
                return keeper.environ()
        return {}

    def _keeper_environment(self) -> dict[str, str]:
        """A keeper inherits the GPUs and secrets of one that it replaces, but runs our Python."""
        theirs = self._running_keepers_environment() or os.environ
        base = {k: v for k, v in theirs.items() if not k.startswith(_OF_PYTHON)}
        base |= {k: v for k, v in os.environ.items() if k.startswith(_OF_PYTHON)}
        in_use = {run.script.file for run in self.state.runs.values() if run.active}
        return base | carrying(self._paths, in_use, [theirs, os.environ])

    def _listing(self, job: Job, entries: set[str]) -> Listing:
        job_id = f"{job.token}_{job.task}"
        if job_id not in entries:
            return Listing(job_id, Phase.PENDING, "Resources")
        if self._ledger.holder(job_id) == CANCELLED:
            return Listing(job_id, Phase.ENDED, fault=Fault(Reason.CANCELLED))
        if self._ledger.runner(job_id):
            return Listing(job_id, Phase.RUNNING)
        return Listing(job_id, Phase.ENDED, fault=_KILLED)
