"""The Slurm backend."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.backends.api import Backend, RunInside
from orchestrator.backends.slurm.commands import env_command, hasten, slurm, slurm_again, table
from orchestrator.backends.slurm.job_scripts import (
    keeper_script,
    keeper_variables,
    other_sweeps,
    row_script,
)
from orchestrator.backends.slurm.site import CapInquiry, beyond_limits, cluster_name, private_data
from orchestrator.backends.slurm.states import listing, tasks_in
from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.errors import BackendError
from orchestrator.model.script import Resources, ScriptRef
from orchestrator.model.site import JobKey, Listing, Phase, Site, Snapshot
from orchestrator.model.state import ENDED, Job, State, Ticket
from orchestrator.model.units import spans
from orchestrator.store.environment import environment_of
from orchestrator.store.paths import Paths, job_log

if TYPE_CHECKING:
    from orchestrator.backends.probes import Checkup, Finding

KEEPER = "keeper"
_IN_PLACE = {"--time": "TimeLimit", "--partition": "Partition"}  # An owner may change these.
_QUEUE_FIELDS = (
    "ArrayJobID:0|,ArrayTaskID:0|,State:0|,exit_code:0|,QOS:0|,Account:0|,Reason:0|,Name:0"
)


class SlurmBackend(Backend):
    """A job is named `NAME.SWEEP_ID.TOKEN`, and is known by that and never by its id."""

    shared = has_steps = True
    keeper_starts_jobs = False
    beyond_limits = staticmethod(beyond_limits)

    def __init__(self, paths: Paths, state: State) -> None:
        super().__init__(paths, state)
        self._prefix = re.sub(r"[^\w-]", "_", paths.name, flags=re.ASCII) + f".{state.id}."

    @staticmethod
    def place(site: Site) -> str:
        return f"Slurm ({site.name})"

    @staticmethod
    def node_gpus(site: Site, partition: str | None, configured: int | None) -> int | None:
        return configured or max((p.gpus for p in site.partitions_for(partition)), default=None)

    @staticmethod
    def examine(site: Site, checkup: Checkup) -> list[Finding]:
        from orchestrator.backends.slurm.doctor import examine

        return list(examine(site, checkup))

    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        try:
            if (here := cluster_name()) != (home := self._state.site.name):
                return Snapshot(error=f"its jobs are on cluster {home}, not {here}", elsewhere=True)
            queue = self._queue(jobs)
            is_colleague = os.getuid() not in (0, self._state.uid)
            if is_colleague and not (queue.listed or queue.keepers) and "jobs" in private_data():
                return Snapshot(hidden=True)
        except BackendError as error:
            return Snapshot(error=str(error))
        # Only accounting says who cancelled a job, and what became of one that was forgotten.
        unclear = [job for job in jobs if _is_unclear(job, queue.listed.get((job.token, job.task)))]
        try:
            accounted = self._accounting(unclear)
        except BackendError:
            accounted = {}
        listed = queue.listed
        for key in ((job.token, job.task) for job in unclear):
            if key in listed and self._state.site.accounting:
                told = key in accounted and accounted[key].detail.startswith("CANCELLED")
                listed[key] = accounted[key] if told else replace(listed[key], unattributed=True)
        return Snapshot(listed, accounted, queue.keepers, queue.other_jobs)

    def submit(self, ticket: Ticket) -> str:
        logs = self._paths.located(ticket.logs)
        logs.mkdir(parents=True, exist_ok=True)
        resources = ticket.resources
        options = [
            *resources.options,
            f"--array={','.join(spans(ticket.tasks))}",
            f"--output={_pattern(logs)}/{job_log(logs, '%A', '%a').name}",
            f"--signal=B:USR2@{min(65535, max(1, round(self._lead(resources))))}",
        ]
        if ticket.excluded:
            nodes = filter(None, [resources.option("exclude"), *ticket.excluded])
            options.append(f"--exclude={','.join(nodes)}")
        frozen = next(iter(ticket.tasks.values())).script
        return self._sbatch(row_script(self._state, ticket.token), ticket.token, options, frozen)

    def cancel(self, job_ids: Sequence[str]) -> None:
        slurm_again("scancel", *_folded(job_ids))

    def release(self, job_ids: Sequence[str]) -> None:
        slurm_again("scontrol", "release", ",".join(job_ids))

    def exclude(self, array: str, nodes: Sequence[str]) -> None:
        # The pending tasks are changed, though scontrol complains of each that has started.
        with suppress(BackendError):
            slurm("scontrol", "update", f"JobId={array}", f"ExcNodeList={','.join(nodes)}")

    def amend(self, job_ids: Sequence[str], old: Resources, new: Resources) -> bool:
        changed = {option.partition("=")[0] for option in set(old.options) ^ set(new.options)}
        values = {
            field: new.option(name[2:]) for name, field in _IN_PLACE.items() if name in changed
        }
        # The time of a job's warning cannot be changed, and a longer job may need an earlier one.
        warned_late = self._lead(old) < self._lead(new)
        if changed - _IN_PLACE.keys() or None in values.values() or warned_late:
            return False
        fields = [f"{field}={value}" for field, value in values.items()]
        try:
            for tasks in _folded(job_ids) if fields else ():
                slurm("scontrol", "update", f"JobId={tasks}", *fields)
        except BackendError:
            return False
        return True

    def _lead(self, resources: Resources) -> float:
        """Seconds before its time limit at which a job is warned."""
        retry = resources.warned_in_time(self._state.settings.retry)
        return retry.warning_lead(resources.seconds) if resources.seconds else retry.warn_before

    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        # srun takes a job's plain number, and not `1234_39`.
        owner = self._state.owner
        running = slurm_again("squeue", "--all", "-hr", "-u", owner, "-t", "R", "-o", "%i|%A")
        return {job_id: partial(_srun_inside, number) for job_id, number in table(running, 2)}

    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        options = [
            *options,
            # In a federation only an array is sure to run on the cluster that took it. --clusters
            # would pin it too, but fails wherever the accounting database cannot be reached.
            "--array=0",
            f"--begin=now+{round(delay)}",
            "--output=/dev/null",  # A job whose output cannot be opened would fail for good.
        ]
        return self._sbatch(keeper_script(self._state), KEEPER, options, None)

    def other_sweeps(self) -> list[Path]:
        return other_sweeps(self._state)

    def hasten_keeper(self, keeper_id: str, delay: float) -> None:
        hasten(keeper_id, delay)

    def stop_keepers(self, keeper_ids: Sequence[str]) -> None:
        slurm_again("scancel", *keeper_ids)

    def _sbatch(self, script: str, token: str, options: list[str], frozen: ScriptRef | None) -> str:
        from orchestrator.backends.slurm.executor import sbatch  # submitit is slow to import.

        options = [*options, f"--job-name={self._prefix}{token}", "--open-mode=append", "--requeue"]
        workdir = self._paths.located(self._state.workdir)
        # The environment is read after that import, which sets a variable while it runs.
        env = environment_of(self._paths, frozen.file) if frozen else keeper_variables()
        return sbatch(script, options, workdir, env)

    def _queue(self, jobs: Collection[Job]) -> Snapshot:
        state = self._state
        # Folded, since `squeue -r` leaves out the last task of a range such as 0-40:4.
        output = slurm("squeue", "--all", "-h", "-u", state.owner, "-t", "all", "-O", _QUEUE_FIELDS)
        listed, keepers, arrays = {}, {}, {}
        others: Counter[tuple[str, str]] = Counter()
        for array, task, words, exited, qos, account, why, name in table(output, 8):
            entry = listing(array, words, why, state.uid, exited)
            token = name.removeprefix(self._prefix)
            if token == name:
                others[qos, account] += entry.live * (len(tasks_in(task)) or 1)
            elif token != KEEPER:
                arrays[token] = array
                listed.update({(token, each): entry for each in tasks_in(task)})
            elif entry.live:
                keepers[array] = entry
        # A pending task that was cancelled leaves no line. The rest of its array vouches for that.
        for job in jobs:
            if job.dismissed and job.token in arrays:
                listed.setdefault((job.token, job.task), Listing(arrays[job.token], Phase.ENDED))
        if os.environ.get("SLURM_JOB_NAME") == self._prefix + KEEPER and not keepers:
            raise BackendError("squeue does not list even the keeper that asked it")
        return Snapshot(listed, {}, keepers, self._against_the_cap(others))

    def _against_the_cap(self, others: Counter[tuple[str, str]]) -> int:
        state, site = self._state, self._state.site
        may_be_capped = site.accounting and (site.max_jobs is not None or not state.runs)
        if not (others.total() and may_be_capped):
            return others.total()
        requests = {run.resources for run in state.runs.values() if run.status not in ENDED}
        return CapInquiry(state.owner).counted(site.name, others, requests)

    def _accounting(self, jobs: Collection[Job]) -> dict[JobKey, Listing]:
        state = self._state
        if not jobs or not state.site.accounting:
            return {}
        names = ",".join(self._prefix + token for token in {job.token for job in jobs})
        since = min(job.created for job in jobs)
        output = slurm(
            *("sacct", "-XnP", "-u", state.owner, f"--name={names}"),
            *("-S", f"now-{round(time.time() - since) + 3600}"),
            *("-o", "JobID,State,ExitCode,JobName"),
        )
        accounted = {}
        for job_id, words, exited, name in table(output, 4):
            array, _, tasks = job_id.partition("_")
            entry = listing(array, words, "", state.uid, exited)
            for task in tasks_in(tasks):
                key = name.removeprefix(self._prefix), task
                # A folded line can go on naming a task that has a line of its own by now.
                if key not in accounted or entry.phase is not Phase.PENDING:
                    accounted[key] = entry
        return accounted


def _folded(job_ids: Sequence[str]) -> list[str]:
    """`7_[0-2,5]` for each array."""
    arrays: dict[str, list[int]] = {}
    for job_id in job_ids:
        array, _, task = job_id.partition("_")
        arrays.setdefault(array, []).append(int(task))
    return [f"{array}_[{','.join(spans(tasks))}]" for array, tasks in arrays.items()]


def _srun_inside(job_number: str, nodes: Sequence[str], terminal: bool) -> list[str]:
    return [
        *env_command(os.environ),
        *("srun", f"--jobid={job_number}", "--overlap", "--export=ALL"),
        *(f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"),
        *("--ntasks-per-node=1", "--chdir=/", *["--pty"] * terminal),
    ]


def _is_unclear(job: Job, listed: Listing | None) -> bool:
    return not job.dismissed and (listed is None or _is_cancelled(listed))


def _is_cancelled(entry: Listing) -> bool:
    return entry.fault is not None and entry.fault.reason is Reason.CANCELLED


def _pattern(path: os.PathLike[str]) -> str:
    return str(path).replace("%", "%%")
