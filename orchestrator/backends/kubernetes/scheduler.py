"""The Kubernetes backend, as a command or a pass sees it."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.backends.api import InteractiveJob, Requests, RunInside, Scheduler
from orchestrator.backends.kubernetes import (
    JOB_VARIABLE,
    kubectl,
    manifests,
    objects,
    requests,
    states,
)
from orchestrator.backends.kubernetes.manifests import KEEPER, job_name, token_in
from orchestrator.backends.tables import Tables
from orchestrator.model.attempt import Attempt
from orchestrator.model.errors import BackendError
from orchestrator.model.script import Request
from orchestrator.model.settings import Settings
from orchestrator.model.site import JobKey, Listing, Obstacle, Phase, Site, Snapshot
from orchestrator.model.state import Job, State, Ticket
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.files import replace_file

if TYPE_CHECKING:
    from orchestrator.backends.kubernetes.client import Api
    from orchestrator.backends.probes import Finding, TrialSpec

RUNNER_SILENCE = 60  # Seconds. A runner writes its attempt's file twice as often.
_JOB_QUOTA = "count/jobs.batch"


class KubernetesScheduler(Scheduler):
    """A Job is named `NAME-SWEEP_ID-TOKEN`, so none can be created twice. It holds one run."""

    keeper_stays_on = True
    inherits_environment = False
    keeper_advice = "`sweep doctor` says what it needs. Until then, leave `sweep watch` running."

    @staticmethod
    def place(site: Site) -> str:
        return f"Kubernetes ({site.name})"

    @staticmethod
    def requests(site: Site, tables: Tables, signal: str | int | None) -> Requests:
        return requests.KubernetesRequests(tables.kubernetes, signal)

    @staticmethod
    def settings(common: Settings, tables: Tables, example: Request) -> Settings:
        table = tables.kubernetes
        return replace(common, max_queued=table.max_queued, keeper_options=requests.spelt(table))

    @staticmethod
    def examine(site: Site, spec: TrialSpec) -> list[Finding]:
        from orchestrator.backends.kubernetes.doctor import examine

        return list(examine(site, spec))

    @staticmethod
    def unused_keys(tables: Tables, resources: Collection[str]) -> list[str]:
        return requests.unused_keys(tables, resources)

    @staticmethod
    def folder_faults(tables: Tables, folders: Collection[Path]) -> list[str]:
        return requests.unshared_folders(tables.kubernetes, folders)

    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        from orchestrator.backends.kubernetes.client import Forbidden

        home = self.state.site.name
        try:
            if not self._own_job and (here := self._api.site().name) != home:
                return Snapshot(error=f"its jobs are in {home}, not {here}", elsewhere=True)
            snapshot = self._listed(jobs)
        except BackendError as error:
            if isinstance(error, Forbidden):
                self._note_refusal(str(error))
            return Snapshot(error=str(error))
        self._note_refusal(None)
        return snapshot

    def submit(self, ticket: Ticket) -> dict[int, str]:
        self._paths.located(ticket.logs).mkdir(parents=True, exist_ok=True)
        table = requests.table_in(ticket.resources.native)
        self._api.create_job(manifests.row_job(self._paths, self.state, ticket, table))
        return dict.fromkeys(ticket.tasks, job_name(self._paths, self.state, ticket.token))

    def cancel(self, job_ids: Sequence[str]) -> None:
        for name in job_ids:
            self._api.delete_job(name)

    def remove(self, job_ids: Sequence[str]) -> None:
        self.cancel(job_ids)
        for name in job_ids:
            shutil.rmtree(self._paths.gangs / name, ignore_errors=True)

    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        name = job_name(self._paths, self.state, KEEPER + os.urandom(2).hex())
        table = requests.table_in(options)
        self._api.create_job(manifests.keeper_job(self._paths, self.state, name, table))
        return name

    def stop_keepers(self, keeper_ids: Sequence[str]) -> None:
        self.cancel([name for name in keeper_ids if name != self._own_job])

    def own_worker(self) -> _KeeperPod:
        return _KeeperPod(self._own_job)

    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        kubectl.require()
        pods, ways = self._pods(), {}
        for attempt in attempts:
            ranks = {pod.rank: pod.name for pod in pods.get(attempt.job_id, ()) if pod.is_running}
            if len(ranks) == len(attempt.nodes):
                names = {node: ranks[rank] for rank, node in enumerate(attempt.nodes)}
                ways[attempt.job_id] = partial(kubectl.run_inside, self._api.namespace, names)
        return dict(ways)

    def run_interactively(self, job: InteractiveJob) -> int:
        from orchestrator.backends.kubernetes.interactive import run_in_a_pod

        return run_in_a_pod(self._api, self._paths, job)

    @cached_property
    def _api(self) -> Api:
        from orchestrator.backends.kubernetes.client import Api  # lightkube is slow to import.

        return Api.of(self.state.site)

    @property
    def _own_job(self) -> str:
        """The keeper's Job, if this process is in it."""
        name = os.environ.get(JOB_VARIABLE, "")
        return name if name.startswith(job_name(self._paths, self.state, KEEPER)) else ""

    def _listed(self, wanted: Collection[Job]) -> Snapshot:
        """The Jobs are listed first, so that one which has ended has no pod that seems to run."""
        found = self._api.find(objects.Job, {objects.SWEEP_LABEL: self.state.id})
        jobs, pods = {job.name: job for job in found}, self._pods()
        events = cache(self._api.latest_warnings)

        def warnings(name: str) -> objects.Event | None:
            return events().get(name)

        listed: dict[JobKey, Listing] = {}
        keepers = {}
        for name in jobs.keys() | pods.keys():
            job, own, token = jobs.get(name), pods.get(name, []), token_in(name)
            if not token.startswith(KEEPER):
                entry = states.row_listing(
                    name, job, own, warnings, partial(self._runner_lives, token)
                )
                if job or entry.live:
                    listed[token, 0] = entry
            elif job and (keeper := states.keeper_listing(job, own, warnings)):
                keepers[name] = self._with_refusal(keeper)
        for each in wanted:  # The API lists all that exists, so a Job that we deleted is gone.
            if each.dismissed and each.id:
                listed.setdefault((each.token, each.task), Listing(each.id, Phase.ENDED))
        cap, used = self._job_quota()
        return Snapshot(listed, {}, keepers, max(0, used - len(jobs)), max_jobs=cap)

    def _pods(self) -> dict[str, list[objects.Pod]]:
        by_job: dict[str, list[objects.Pod]] = {}
        for pod in self._api.find(objects.Pod, {objects.SWEEP_LABEL: self.state.id}):
            by_job.setdefault(pod.metadata.labels.get(objects.JOB_LABEL, ""), []).append(pod)
        return by_job

    def _job_quota(self) -> tuple[int | None, int]:
        """The namespace's tightest cap on Jobs, and how many count against it."""
        quotas = (each.status for each in self._api.find(objects.ResourceQuota))
        caps = [
            [int(states.quantity(side.get(_JOB_QUOTA, "0"))) for side in (each.hard, each.used)]
            for each in quotas
            if _JOB_QUOTA in each.hard
        ]
        return next(((hard, used) for hard, used in sorted(caps)), (None, 0))

    def _runner_lives(self, token: str) -> bool:
        """By its own file, which may know more than the API, as of a node cut off from that."""
        runs = (run for run in self.state.runs.values() if run.job and run.job.token == token)
        attempts = [each for run in runs for each in AttemptFiles(self._paths, run.key).read()[-1:]]
        since = time.time() - RUNNER_SILENCE
        return any(a.token == token and not a.ended and a.updated > since for a in attempts)

    def _note_refusal(self, refusal: str | None) -> None:
        """A keeper that the API turns away can tell its owner only through the sweep's folder."""
        if self._own_job:
            with suppress(OSError):
                if refusal:
                    note = f"{self._own_job} {refusal}".encode()
                    replace_file(self._paths.keeper_refusal, note, durable=False)
                else:
                    self._paths.keeper_refusal.unlink(missing_ok=True)

    def _with_refusal(self, keeper: Listing) -> Listing:
        with suppress(OSError):
            name, _, refusal = self._paths.keeper_refusal.read_text().partition(" ")
            if name == keeper.id:
                return replace(keeper, detail=refusal, obstacle=Obstacle.UNTIL_MENDED)
        return keeper


class _KeeperPod:
    """The keeper's loop has no job of its own to start, since Kubernetes starts them."""

    def __init__(self, keeper_id: str) -> None:
        self.keeper_id = keeper_id
        # A keeper that is preempted gives up the lock, and fails so that it is started again.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def reap(self) -> Collection[str]:
        return ()

    def dispatch(self, state: State) -> None:
        pass
