"""A Slurm job, seen from inside."""

import os
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.api import Allocation, JobStatus
from orchestrator.backends.slurm.commands import hasten, slurm, slurm_again, table
from orchestrator.backends.slurm.options import megabytes
from orchestrator.backends.slurm.site import gpus_in
from orchestrator.model.attempt import REQUEUED, TIME_IS_UP, Fault, Reason
from orchestrator.model.errors import BackendError
from orchestrator.model.script import Request, Script
from orchestrator.model.units import parse_duration
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper, mark_woken, was_woken

_FIELDS = "State:0|,Reason:0|,PreemptTime:0|,RestartCnt:0|,TimeLeft:0|,TimeLimit:0"
_NODE_FIELDS = "NodeList:0|,StateComplete:0"
_ORIGIN = "ArrayJobID:0|,AllocSID:0|,AllocNodes:0|,SubmitTime:0|,State:0|,Dependency:0|,Name:0"
SWEEPS_JOB = r"\.[0-9a-f]{6}\.\w+$"  # The end of the name of any sweep's job.
CLOCK_SKEW = 2  # Seconds by which the controller's clock may be behind this node's.
_ALIVE = ("RUNNING", "SIGNALING")
_NODE_DOWN = Fault(Reason.NODE_FAILURE, "a node of the job went down")
# With these, srun would give our one task on a node only one task's share of the node.
ONE_TASK_SHARES = (
    *("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_GPU_BIND"),
    *("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"),
)
# The file in which a cgroup counts its kills for memory, by its controllers: under v2 and v1.
_MEMORY_EVENTS = {
    "": "/sys/fs/cgroup{}/memory.events",
    "memory": "/sys/fs/cgroup/memory{}/memory.oom_control",
}


_GUARDS = Path(__file__).with_name("guards")
# The function keeps a guard in front when the script sets PATH anew, as `module load` may.
_FUNCTION = '() {{ PATH=$SWEEP_GUARDS:$PATH command {} "$@"; }}'
# srun runs this before each task of a user's own script, and exports what it prints.
_TASK_PROLOG = """#!/bin/sh
mkdir -p "$TMPDIR"
echo "export SWEEP_NODE_RANK=$SLURM_NODEID"
"""
_LEEWAY = 10  # Seconds before its worker's time limit by which a packed run has ended.


class SlurmJob:
    """The array task that this process is in."""

    def __init__(self, paths: Paths) -> None:
        self._paths, env = paths, os.environ
        self.task = int(env["SLURM_ARRAY_TASK_ID"])
        # In an array's last task, SLURM_JOB_ID names the whole array.
        self.id = f"{env['SLURM_ARRAY_JOB_ID']}_{self.task}"
        self.restarts = int(env.get("SLURM_RESTART_COUNT", "0"))
        self.incarnation = f"{self.id}.{self.restarts}"
        self.gpus_here = int(env.get("SLURM_GPUS_ON_NODE", "0"))
        self.started = min(time.time(), float(env.get("SLURM_JOB_START_TIME") or "inf"))
        names = env["SLURM_JOB_NODELIST"]
        folded = "[" in names
        self.nodes = tuple(
            slurm("scontrol", "show", "hostnames", names).split() if folded else names.split(",")
        )

    def memory_mb(self) -> int:
        """0 if Slurm does not count memory."""
        allocated = slurm_again("squeue", "-h", "-j", self.id, "-O", "tres-alloc:0")
        found = re.search(r"\bmem=([\d.]+[KMGT]?)", allocated)
        return megabytes(found[1]) if found and found[1] != "1M" else 0

    def job_status(self) -> JobStatus:
        try:
            answer = table(
                slurm_again("squeue", "-h", "-t", "all", "-j", self.id, "-O", _FIELDS), 6
            )
        except BackendError:
            return JobStatus()
        if not answer:
            return JobStatus()
        state, why, preempted_at, restarts, left, limit = answer[-1]
        requeued = restarts != str(self.restarts) or state == "PENDING"
        seconds_left = parse_duration(left)
        cause = _cause(state, why, preempted_at[:1].isdigit(), requeued)
        return JobStatus(
            cause=_NODE_DOWN if cause is REQUEUED and self._lost_a_node() else cause,
            requeued=requeued,
            # Requeueing a job that is ending would revive one that its owner cancelled.
            may_requeue=state in _ALIVE and not requeued,
            ends_at=None if seconds_left is None else time.time() + seconds_left,
            time_limit=parse_duration(limit),
        )

    def _lost_a_node(self) -> bool:
        """Slurm requeues a job whose node is down, and the queue keeps no word of why."""
        with suppress(BackendError):
            nodes = f"--nodes={','.join(self.nodes)}"
            if states := table(slurm("sinfo", "--all", "-hN", nodes, "-O", _NODE_FIELDS), 2):
                return any(re.search(r"down|not_responding", state, re.I) for _, state in states)
        with suppress(BackendError):  # The site hides its nodes, but accounting may know by now.
            ends = slurm("sacct", "-DXnP", "-j", self.id, "-o", "State", timeout=10).split()
            return [state for state in ends if state != "PENDING"][-1:] == ["NODE_FAIL"]
        return False

    def requeue(self) -> bool:
        try:
            slurm("scontrol", "requeue", self.id)
        except BackendError:
            return False
        return True

    def wake_keeper(self) -> None:
        """Bring the next pass forward. Only the first runner to end since the last pass does."""
        keeper = load_keeper(self._paths)
        if keeper.job_id is None or keeper.due < time.time() + 2:
            return
        with suppress(BackendError, OSError):
            if not was_woken(self._paths, keeper.job_id):
                hasten(keeper.job_id, 2)
                mark_woken(self._paths, keeper.job_id)


class SlurmAllocation(Allocation):
    """A job that holds one run."""

    gives_notice = enforces_time = makes_passes = True

    def __init__(self, paths: Paths, request: Request) -> None:
        self._job = job = SlurmJob(paths)
        self.job_id, self.task, self.nodes = job.id, job.task, job.nodes
        self.master_addr = job.nodes[0]
        allocated = job.gpus_here * len(job.nodes)
        self.billed_gpus = allocated if allocated > request.gpus else None

    def job_status(self) -> JobStatus:
        return self._job.job_status()

    def requeue(self) -> bool:
        return self._job.requeue()

    def wake_keeper(self) -> None:
        self._job.wake_keeper()

    def on_each_node(self) -> list[str]:
        count, cpus = len(self.nodes), os.environ.get("SLURM_CPUS_PER_TASK")
        shares = [name for name in ONE_TASK_SHARES if name in os.environ]
        divided = any("gpu" in f"{name}={os.environ[name]}".lower() for name in shares)
        gpus = self._gpus_on_every_node() if divided else 0
        return [
            *("env", *(f"--unset={name}" for name in shares)),
            shutil.which("srun") or "srun",  # Not the guard, which the script has on its PATH.
            *(f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"),
            *("--overlap", "--whole", "--cpu-bind=none", "--export=ALL", "--input=all"),
            *("--kill-on-bad-exit=0", "--wait=0"),  # One node's exit must not cut another's save.
            *([f"--gres=gpu:{gpus}"] if gpus else []),
            *(["env", f"SLURM_CPUS_PER_TASK={cpus}"] if cpus else []),  # For OMP_NUM_THREADS.
        ]

    def script_variables(self, script: Script, file: Path, *, is_spread: bool) -> dict[str, str]:
        """These put the scripts in guards/ in front of sbatch, srun and their like."""
        guarded = ("sbatch", "scontrol", *(["scancel"] if self.shared_job else []))
        functions = {f"BASH_FUNC_{name}%%": _FUNCTION.format(name) for name in guarded}
        variables = {name: text for name, text in functions.items() if name not in os.environ} | {
            "PATH": f"{_GUARDS}:{os.environ.get('PATH', os.defpath)}",
            "SWEEP_GUARDS": str(_GUARDS),
            "SWEEP_SCRIPT": str(file),
            "SWEEP_TEMPLATE": script.template,
            "SWEEP_SHARED_JOB": self.shared_job,
        }
        if not (is_spread or script.makes_its_steps):
            return variables | self._of_one_task()
        # Under Pyxis a task's prolog runs in the container, which would not have the file.
        if (
            script.own
            and "--container-" not in script.text
            and "SLURM_TASK_PROLOG" not in os.environ
        ):
            (prolog := file.with_suffix(".prolog")).write_text(_TASK_PROLOG)
            prolog.chmod(0o755)
            variables["SLURM_TASK_PROLOG"] = str(prolog)
        return variables

    def _of_one_task(self) -> dict[str, str]:
        """What a step's only task would have. Lightning and JAX take their ranks from these."""
        counts = ("NTASKS", "NPROCS", "TASKS_PER_NODE", "STEP_NUM_NODES", "STEP_NUM_TASKS")
        variables = {f"SLURM_{name}": "1" for name in counts}
        if "SLURM_NTASKS_PER_NODE" in os.environ:
            variables["SLURM_NTASKS_PER_NODE"] = "1"
        return variables | {"SLURM_STEP_NODELIST": self.nodes[0]}

    def had_memory_kill(self) -> bool:
        """The cgroup is asked, since Slurm reports such a kill only after the step has ended."""
        with suppress(OSError):
            for line in Path("/proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                if controllers in _MEMORY_EVENTS and re.search(r"/step_(batch|\d+)\b", group):
                    events = Path(_MEMORY_EVENTS[controllers].format(group)).read_text()
                    return bool(re.search(r"^oom_kill [1-9]", events, re.MULTILINE))
        return False

    def jobs_submitted_since(self, moment: float) -> dict[str, bool]:
        """Slurm records the host and the session that a job was submitted from."""
        try:
            jobs = table(slurm("squeue", "--all", "-h", "--me", "-t", "all", "-O", _ORIGIN), 7)
        except BackendError:
            return {}
        session, hosts = str(os.getsid(0)), (self.nodes[0], os.uname().nodename.partition(".")[0])
        since = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment - CLOCK_SKEW))
        return {
            job_id: dependency != "(null)"
            for job_id, sid, host, submitted, state, dependency, name in jobs
            if sid == session and host in (*hosts, "localhost") and submitted >= since
            if state != "COMPLETED" and not re.search(SWEEPS_JOB, name)
        }

    def cancel_job(self, job_id: str) -> None:
        with suppress(BackendError):
            slurm_again("scancel", job_id)

    def _gpus_on_every_node(self) -> int:
        """A step can only ask for the same number on each node, so this is the least."""
        counts = [self._job.gpus_here]
        if len(self.nodes) > 1:
            with suppress(BackendError):
                shown = slurm_again("scontrol", "--details", "show", "job", self._job.id)
                counts += map(gpus_in, re.findall(r"^ +Nodes=.* GRES=(.*)", shown, re.MULTILINE))
        return min(counts)


class StepAllocation(SlurmAllocation):
    """A step of a worker's job, which holds a packed run. It has a time limit of its own."""

    enforces_time = False

    def __init__(self, paths: Paths, request: Request, slot: str) -> None:
        super().__init__(paths, request)
        self.shared_job, self.job_id = self._job.id, slot
        self.task, self.billed_gpus = int(slot.rpartition("_")[2]), 0
        is_placed = request.gpus and request.gpu_share == 1
        own = os.environ.get("SLURM_STEP_GPUS" if is_placed else "CUDA_VISIBLE_DEVICES", "")
        self.gpu_ids = as_the_job_sees(own) if is_placed else own
        self._began, self._limit = time.time(), request.seconds

    def job_status(self) -> JobStatus:
        """A packed run never requeues the shared job. Only a pass gives it another slot."""
        of_job = self._job.job_status()
        ends = [self._began + self._limit] if self._limit else []
        ends += [of_job.ends_at - _LEEWAY] if of_job.ends_at else []
        ends_at = min(ends, default=None)
        return JobStatus(
            of_job.cause, ends_at=ends_at, time_limit=ends_at and ends_at - self._began
        )

    def on_each_node(self) -> list[str]:
        return []

    def jobs_submitted_since(self, moment: float) -> dict[str, bool]:
        return {}

    def wake_keeper(self) -> None:
        """Nothing is needed, since the run's worker makes a pass or wakes the keeper."""


class TrialAllocation(SlurmAllocation):
    """A job of `doctor` or `debug`. It is not looked up or requeued, and makes no pass."""

    makes_passes = False

    def __init__(self, paths: Paths) -> None:
        os.environ.update(SLURM_ARRAY_JOB_ID=os.environ["SLURM_JOB_ID"], SLURM_ARRAY_TASK_ID="0")
        super().__init__(paths, Request())

    def job_status(self) -> JobStatus:
        return JobStatus()

    def give_notice(self, *, by_user_signal: bool) -> None:
        if by_user_signal:  # Slurm then sends the job's own --signal, which is for the runner.
            os.kill(os.getpid(), signal.SIGUSR2)
        else:
            slurm("scancel", "--signal=TERM", os.environ["SLURM_JOB_ID"])


def as_the_job_sees(step_gpus: str) -> str:
    """Slurm's numbers for a step's GPUs, as CUDA has them in a step with all of the job's."""
    of_job, own = os.environ.get("SLURM_JOB_GPUS", "").split(","), step_gpus.split(",")
    seen = os.environ.get("SWEEP_JOB_DEVICES", "").split(",")
    if len(seen) != len(of_job) or not set(own) <= set(of_job):
        return step_gpus
    return ",".join(seen[of_job.index(each)] for each in own)


def _cause(state: str, why: str, preempted: bool, requeued: bool) -> Fault | None:
    if preempted or state == "PREEMPTED":
        return Fault(Reason.PREEMPTED, "Slurm preempted the job")
    if why == "TimeLimit" or state == "TIMEOUT":
        return TIME_IS_UP
    if why == "NodeDown" or state == "NODE_FAIL":
        return _NODE_DOWN
    if requeued:
        return REQUEUED
    return None if state in _ALIVE else Fault(Reason.CANCELLED, "the job was cancelled in Slurm")
