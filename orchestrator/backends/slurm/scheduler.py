"""The Slurm backend."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.backends.api import InteractiveJob, Requests, RunInside, Scheduler
from orchestrator.backends.slurm.commands import (
    SlurmCall,
    env_command,
    hasten,
    slurm,
    slurm_again,
    table,
)
from orchestrator.backends.slurm.job_scripts import (
    keeper_script,
    keeper_variables,
    other_sweeps,
    row_script,
    worker_script,
)
from orchestrator.backends.slurm.options import option, parse_options, spell_options
from orchestrator.backends.slurm.site import CapInquiry, cluster_name, private_data
from orchestrator.backends.slurm.slots import Slots
from orchestrator.backends.slurm.states import listing, tasks_in
from orchestrator.backends.tables import Tables
from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.errors import BackendError, Refused
from orchestrator.model.script import Request, ScriptRef
from orchestrator.model.settings import Settings
from orchestrator.model.site import JobKey, Listing, Phase, Site, Snapshot, WorkerJob
from orchestrator.model.state import ENDED, Job, State, Ticket
from orchestrator.model.units import parse_duration, spans
from orchestrator.policy.packs import Hire, Queue, is_a_slot, slot_id
from orchestrator.store.environment import environment_of
from orchestrator.store.paths import Paths, job_log

if TYPE_CHECKING:
    from orchestrator.backends.probes import Finding, TrialSpec

KEEPER, WORKER = "keeper", "pack_"
_IN_PLACE = {"--time": "TimeLimit", "--partition": "Partition"}  # An owner may change these.
_QUEUE_FIELDS = (
    "ArrayJobID:0|,ArrayTaskID:0|,State:0|,exit_code:0|,QOS:0|,Account:0|,RestartCnt:0|,"
    "Reason:0|,Name:0"
)


class SlurmScheduler(Scheduler):
    """A job is named `NAME.SWEEP_ID.TOKEN`, and is known by that and never by its id."""

    keeper_advice = (
        "Each job makes a pass as it ends, but one that is killed cannot. Set keeper_partition, "
        "keeper_account or keeper_options under [slurm] and submit again, or leave `sweep watch` "
        "running. `sweep doctor` says which."
    )

    def __init__(self, paths: Paths, state: State) -> None:
        super().__init__(paths, state)
        self._prefix = re.sub(r"[^\w-]", "_", paths.name, flags=re.ASCII) + f".{state.id}."

    @staticmethod
    def place(site: Site) -> str:
        return f"Slurm ({site.name})"

    @staticmethod
    def requests(site: Site, tables: Tables, signal: str | int | None) -> Requests:
        from orchestrator.backends.slurm.requests import SlurmRequests

        return SlurmRequests(site, tables.slurm, signal)

    @staticmethod
    def settings(common: Settings, tables: Tables, example: Request) -> Settings:
        """The keeper has the rows' account unless it is given another."""
        slurm = tables.slurm
        keeper_job = {
            "time": "10",
            "partition": slurm.keeper_partition,
            "account": slurm.keeper_account or example.account,
            "qos": slurm.keeper_qos,
        }
        options = {name: value for name, value in keeper_job.items() if value}
        return replace(
            common,
            max_queued=slurm.max_queued,
            pack_nodes=slurm.pack_nodes,
            keeper=slurm.keeper,
            keeper_every=parse_duration(str(slurm.keeper_every)) or 0,
            keeper_options=spell_options(options | parse_options(slurm.keeper_options)),
        )

    @staticmethod
    def examine(site: Site, spec: TrialSpec) -> list[Finding]:
        from orchestrator.backends.slurm.doctor import examine

        return list(examine(site, spec))

    def snapshot(self, jobs: Collection[Job]) -> Snapshot:
        # Folded, since `squeue -r` leaves out the last task of a range such as 0-40:4.
        squeue = SlurmCall(
            "squeue", "--all", "-h", "-u", self.state.owner, "-t", "all", "-O", _QUEUE_FIELDS
        )
        try:
            if (here := cluster_name()) != (home := self.state.site.name):
                return Snapshot(error=f"its jobs are on cluster {home}, not {here}", elsewhere=True)
            queue = self._queue(squeue.answer(), jobs)
            is_colleague = os.getuid() not in (0, self.state.uid)
            if is_colleague and not (queue.listed or queue.keepers) and "jobs" in private_data():
                return Snapshot(hidden=True)
        except BackendError as error:
            return Snapshot(error=str(error))
        own = [job for job in jobs if not job.pool]
        # Only accounting says who cancelled a job, and what became of one that was forgotten.
        unclear = [job for job in own if _is_unclear(job, queue.listed.get((job.token, job.task)))]
        try:
            accounted = self._accounting(unclear)
        except BackendError:
            accounted = {}
        listed = queue.listed
        for key in ((job.token, job.task) for job in unclear):
            if key in listed and self.state.site.accounting:
                told = key in accounted and accounted[key].detail.startswith("CANCELLED")
                listed[key] = accounted[key] if told else replace(listed[key], unattributed=True)
        snapshot = replace(queue, accounted=accounted)
        if len(own) == len(jobs) and not queue.workers:
            return snapshot
        from orchestrator.backends.slurm.workers import with_slots

        return with_slots(self._paths, self.state, snapshot, jobs)

    def submit(self, ticket: Ticket) -> dict[int, str]:
        request = ticket.resources
        if request.pool:  # A slot is there as soon as the state has it.
            return {task: slot_id(ticket.token, task) for task in ticket.tasks}
        options = [*request.native, *self._for_rows(request, ticket.tasks, ticket.excluded)]
        frozen = next(iter(ticket.tasks.values())).script
        array = self._sbatch(row_script(self.state, ticket.token), ticket.token, options, frozen)
        return {task: f"{array}_{task}" for task in ticket.tasks}

    def offer(self, queue: Queue) -> None:
        Slots(self._paths).offer(queue)

    def hire(self, hire: Hire) -> None:
        from orchestrator.backends.slurm.packing import worker_options
        from orchestrator.backends.slurm.site import wall_limits

        longest = max((run.resources for run in hire.runs), key=lambda each: each.seconds or 0)
        common = self._for_rows(longest, range(hire.count), hire.excluded)
        script, refusals = worker_script(self.state, hire.pool), []
        walls = wall_limits(self.state.owner) if self.state.site.accounting else []
        for options in worker_options(hire, self.state.site, walls):
            try:
                self._sbatch(script, WORKER + hire.pool, [*options, *common], hire.runs[0].script)
            except Refused as refusal:
                refusals.append(refusal)
            else:
                return
        raise refusals[-1]

    def billed_gpu_hours(self) -> float | None:
        """Accounting is spared where each job is billed just what its run asked for."""
        state = self.state
        started = [each for run in state.runs.values() for each in run.attempts]
        if not (state.site.accounting and any(each.billed_gpus is not None for each in started)):
            return None
        pools = {WORKER + run.resources.pool for run in state.runs.values() if run.resources.pool}
        tokens = {KEEPER, *pools, *(each.token for each in started if not each.shared_job)}
        owners = ",".join([state.owner, *state.former_owners])
        since = time.time() - min(each.started for each in started) + 3600
        # Past some thousands of names a command line is too long, so all of the owner's are read.
        names = (
            [f"--name={','.join(self._prefix + t for t in tokens)}"] if len(tokens) < 500 else []
        )
        try:
            output = slurm(
                *("sacct", "-DXnP", "-u", owners, *names, "-S", f"now-{since:.0f}"),
                *("-o", "ElapsedRaw,AllocTRES,JobName"),
                timeout=10,
            )
        except BackendError:
            return None
        ours = (line for line in table(output, 3) if line[2].startswith(self._prefix))
        found = ((elapsed, re.search(r"gres/gpu=(\d+)", tres)) for elapsed, tres, _ in ours)
        return sum(int(elapsed) * int(gpus[1]) for elapsed, gpus in found if gpus) / 3600 or None

    def _for_rows(
        self, request: Request, tasks: Iterable[int], excluded: Sequence[str]
    ) -> list[str]:
        """The options that are sweep's to set, for an array whose jobs hold runs."""
        logs = self._paths.located(self.state.logs)
        logs.mkdir(parents=True, exist_ok=True)
        options = [
            f"--array={','.join(spans(tasks))}",
            f"--output={_pattern(logs)}/{job_log(logs, '%A_%a').name}",
            f"--signal=B:USR2@{min(65535, max(1, round(self._lead(request))))}",
        ]
        return [*options, f"--exclude={_avoided(request, excluded)}"] if excluded else options

    def cancel(self, job_ids: Sequence[str]) -> None:
        for slot in filter(is_a_slot, job_ids):
            Slots(self._paths).cancel(slot)
        if jobs := [each for each in job_ids if not is_a_slot(each)]:
            slurm_again("scancel", *_folded(jobs))

    def release(self, job_ids: Sequence[str]) -> None:
        slurm_again("scontrol", "release", ",".join(job_ids))

    def exclude(self, job_ids: Sequence[str], request: Request, nodes: Sequence[str]) -> None:
        # The pending tasks are changed, though scontrol complains of each that has started.
        for array in {job_id.partition("_")[0] for job_id in job_ids}:
            with suppress(BackendError):
                slurm(
                    "scontrol",
                    "update",
                    f"JobId={array}",
                    f"ExcNodeList={_avoided(request, nodes)}",
                )

    def amend(self, job_ids: Sequence[str], old: Request, new: Request) -> bool:
        changed = {each.partition("=")[0] for each in set(old.native) ^ set(new.native)}
        values = {
            field: option(new, name[2:]) for name, field in _IN_PLACE.items() if name in changed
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

    def _lead(self, resources: Request) -> float:
        """Seconds before its time limit at which a job is warned."""
        retry = resources.warned_in_time(self.state.settings.retry)
        return retry.warning_lead(resources.seconds) if resources.seconds else retry.warn_before

    def ways_in(self, attempts: Collection[Attempt]) -> dict[str, RunInside]:
        # srun takes a job's plain number, and not `1234_39`.
        owner = self.state.owner
        running = slurm_again("squeue", "--all", "-hr", "-u", owner, "-t", "R", "-o", "%i|%A")
        numbers = dict(table(running, 2))
        return {
            each.job_id: partial(_srun_inside, number, each.gpu_ids if each.shared_job else None)
            for each in attempts
            if (number := numbers.get(each.shared_job or each.job_id))
        }

    def run_interactively(self, job: InteractiveJob) -> int:
        from orchestrator.backends.slurm.interactive import run_with_salloc

        return run_with_salloc(job)

    def start_keeper(self, delay: float, options: Sequence[str]) -> str:
        options = [
            *options,
            # In a federation only an array is sure to run on the cluster that took it. --clusters
            # would pin it too, but fails wherever the accounting database cannot be reached.
            "--array=0",
            f"--begin=now+{round(delay)}",
            "--output=/dev/null",  # A job whose output cannot be opened would fail for good.
        ]
        return self._sbatch(keeper_script(self.state), KEEPER, options, None)

    def own_gpus(self) -> int:
        return int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))

    def other_sweeps(self) -> list[Path]:
        return other_sweeps(self.state)

    def hasten_keeper(self, keeper_id: str, delay: float) -> None:
        hasten(keeper_id, delay)

    def stop_keepers(self, keeper_ids: Sequence[str]) -> None:
        slurm_again("scancel", *keeper_ids)

    def _sbatch(self, script: str, token: str, options: list[str], frozen: ScriptRef | None) -> str:
        from orchestrator.backends.slurm.executor import sbatch  # submitit is slow to import.

        options = [*options, f"--job-name={self._prefix}{token}", "--open-mode=append", "--requeue"]
        workdir = self._paths.located(self.state.workdir)
        # The environment is read after that import, which sets a variable while it runs.
        env = environment_of(self._paths, frozen.file) if frozen else keeper_variables()
        return sbatch(script, options, workdir, env)

    def _queue(self, output: str, jobs: Collection[Job]) -> Snapshot:
        state = self.state
        listed: dict[JobKey, Listing] = {}
        keepers, arrays, workers = {}, {}, {}
        others: Counter[tuple[str, str]] = Counter()
        for array, tasks, words, exited, qos, account, restarts, why, name in table(output, 9):
            entry = listing(array, words, why, state.uid, exited)
            token = name.removeprefix(self._prefix)
            if token == name:
                others[qos, account] += (len(tasks_in(tasks)) or 1) if entry.live else 0
            elif token.startswith(WORKER):
                for job_id in (f"{array}_{task}" for task in tasks_in(tasks)):
                    pool = token.removeprefix(WORKER)
                    workers[job_id] = WorkerJob(pool, replace(entry, id=job_id), int(restarts))
            elif token != KEEPER:
                arrays[token] = array
                listed |= {(token, n): replace(entry, id=f"{array}_{n}") for n in tasks_in(tasks)}
            elif entry.live:
                keepers[array] = entry
        # A pending task that was cancelled leaves no line. The rest of its array vouches for that.
        for job in jobs:
            if job.dismissed and job.token in arrays:
                gone = Listing(f"{arrays[job.token]}_{job.task}", Phase.ENDED)
                listed.setdefault((job.token, job.task), gone)
        is_the_keeper = os.environ.get("SLURM_JOB_NAME") == self._prefix + KEEPER
        if is_the_keeper and state.uid == os.getuid() and not keepers:
            raise BackendError("squeue does not list even the keeper that asked it")
        return Snapshot(listed, {}, keepers, self._against_the_cap(others), workers)

    def _against_the_cap(self, others: Counter[tuple[str, str]]) -> int:
        state, site = self.state, self.state.site
        may_be_capped = site.accounting and (site.max_jobs is not None or not state.runs)
        if not (others.total() and may_be_capped):
            return others.total()
        requests = {run.resources for run in state.runs.values() if run.status not in ENDED}
        return CapInquiry(state.owner).counted(site.name, others, requests)

    def _accounting(self, jobs: Collection[Job]) -> dict[JobKey, Listing]:
        state = self.state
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
                    accounted[key] = replace(entry, id=f"{array}_{task}")
        return accounted


def _folded(job_ids: Sequence[str]) -> list[str]:
    """`7_[0-2,5]` for each array."""
    arrays: dict[str, list[int]] = {}
    for job_id in job_ids:
        array, _, task = job_id.partition("_")
        arrays.setdefault(array, []).append(int(task))
    return [f"{array}_[{','.join(spans(tasks))}]" for array, tasks in arrays.items()]


def _avoided(request: Request, nodes: Sequence[str]) -> str:
    return ",".join(filter(None, [option(request, "exclude"), *nodes]))


def _srun_inside(
    job_number: str, gpus: str | None, nodes: Sequence[str], terminal: bool
) -> list[str]:
    return [
        *env_command(),
        *("srun", f"--jobid={job_number}", "--overlap", "--export=ALL"),
        *(f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"),
        *("--ntasks-per-node=1", "--chdir=/", *(["--pty"] if terminal else [])),
        *([] if gpus is None else ["--whole", "--mem=0", "env", f"CUDA_VISIBLE_DEVICES={gpus}"]),
    ]


def _is_unclear(job: Job, listed: Listing | None) -> bool:
    return not job.dismissed and (listed is None or _is_cancelled(listed))


def _is_cancelled(entry: Listing) -> bool:
    return entry.fault is not None and entry.fault.reason is Reason.CANCELLED


def _pattern(path: os.PathLike[str]) -> str:
    return str(path).replace("%", "%%")
