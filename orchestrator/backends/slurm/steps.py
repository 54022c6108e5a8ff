"""Starting packed runs as steps of their worker's job, each with its own GPUs, CPUs and memory."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import psutil

from orchestrator.backends.slurm.allocation import ONE_TASK_SHARES, SlurmJob, as_the_job_sees
from orchestrator.backends.slurm.commands import cleaned
from orchestrator.backends.slurm.slots import Slots
from orchestrator.backends.worker import SharedGpus
from orchestrator.model.script import Request
from orchestrator.model.state import Ticket
from orchestrator.policy.packs import Slot
from orchestrator.store.environment import environment_of
from orchestrator.store.paths import Paths, job_log

_SRUN = ("srun", "--nodes=1", "--ntasks=1", "--export=ALL", "--kill-on-bad-exit=0")
_OF_THE_JOB = ("SLURM_", "SLURMD_", "TMPDIR")
# srun would take these sizes of the whole job for the step's.
_JOB_SIZES = (*ONE_TASK_SHARES, "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU")
_KEPT_MEMORY = 0.02  # The part of the job's memory that is kept for the worker and its passes.


class Share(NamedTuple):
    cpus: float
    mem_mb: float


class HeldGpu(NamedTuple):
    """Slurm gives a step only whole GPUs. So an idle step holds one for the runs that share it."""

    step: "subprocess.Popen[str]"
    name: str  # As the job's CUDA_VISIBLE_DEVICES has it.


class StepLauncher:
    backfills = True

    def __init__(self, paths: Paths, job: SlurmJob) -> None:
        self._paths, self._job, self._slots = paths, job, Slots(paths)
        self._gpus, self._cpus = job.gpus_here, int(os.environ["SLURM_CPUS_ON_NODE"])
        self._mem_mb = job.memory_mb() * (1 - _KEPT_MEMORY)
        self._shared = SharedGpus(self._hold_a_gpu, _let_go)
        self._steps: dict[str, subprocess.Popen[bytes]] = {}
        self._env = {k: v for k, v in os.environ.items() if k.startswith(_OF_THE_JOB)}
        os.environ["SWEEP_JOB_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self._env["SWEEP_JOB_DEVICES"] = os.environ["SWEEP_JOB_DEVICES"]

    def has_room(self, wanted: Request, running: Collection[Request]) -> bool:
        """A run that is larger than this node starts alone, and Slurm then says what it lacks."""
        whole = sum(each.gpus for each in (wanted, *running) if each.gpu_share == 1)
        held = len(self._shared)
        if wanted.gpu_share < 1 and not self._shared.has_room(wanted.gpu_share):
            held += 1
        cpus, memory = map(sum, zip(*map(self._share_of, (wanted, *running)), strict=True))
        fits = whole + held <= self._gpus and cpus < self._cpus + 1e-9 and memory < self._mem_mb + 1
        return fits or not running

    def launch(self, slot: Slot, ticket: Ticket) -> bool | None:
        request, logs = ticket.resources, self._paths.located(ticket.logs)
        gpu = self._shared.place(slot.id, request.gpu_share) if request.gpu_share < 1 else None
        if request.gpu_share < 1 and gpu is None:
            return False
        task = ticket.tasks[slot.task]
        runner = [sys.executable, "-P", "-m", "orchestrator.runner", str(self._paths.home)]
        step = [*_SRUN, f"--job-name={task.key}", *self._options(request, gpu)]
        # The step opens the log itself, or all of its output would pass through srun.
        step += ["bash", "-c", 'exec "$@" >>"$0" 2>&1', str(job_log(logs, slot.id))]
        try:
            frozen = cleaned(environment_of(self._paths, task.script.file) | {"SLURM_JOB_ID": ""})
            if not self._slots.take(slot.id, self._job.id, self._job.restarts):
                return None
            with job_log(logs, slot.id).open("ab") as log:
                self._steps[slot.id] = subprocess.Popen(
                    [*step, *self._seeing(request, gpu), *runner, slot.token, slot.id],
                    env=self._for_a_step(frozen),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        finally:  # After an error the slot is still ours, and the next look tries it again.
            if slot.id not in self._steps:
                self._shared.leave(slot.id)
        return True

    def has_ended(self, job_id: str) -> bool:
        if (code := self._steps[job_id].poll()) is None:
            return False
        try:
            self._slots.note_exit(job_id, code if code >= 0 else 128 - code)
        except OSError:  # As on a full disk. Until it is noted, the slot counts as running.
            return False
        del self._steps[job_id]
        self._shared.leave(job_id)
        return True

    def warn_runners(self) -> None:
        """Pass the job's warning to the runners alone. Sent by Slurm, it would hit trainers too."""
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or [""]
            if words[0] == sys.executable and words[-1] in self._steps:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGUSR2)

    def kill(self, job_id: str) -> None:
        """srun answers SIGTERM by killing its step."""
        self._steps[job_id].terminate()

    def _share_of(self, request: Request) -> Share:
        """What a run does not name, it gets in proportion to its GPUs, or else to its CPUs."""
        part = request.gpus_used / max(1, self._gpus) or (request.cpus or 1) / self._cpus
        cpus = request.cpus or part * self._cpus
        cpus = cpus if request.gpu_share < 1 else max(1, math.floor(cpus + 1e-9))
        memory = min(self._mem_mb, request.mem_mb or math.floor(part * self._mem_mb))
        return Share(cpus, memory)

    def _options(self, request: Request, gpu: HeldGpu | None) -> list[str]:
        cpus, memory = self._share_of(request)
        options = [f"--mem={memory:.0f}M" if memory >= 1 else "--mem=0"]
        if gpu:  # Only a step that has all of the job's GPUs is sure to reach the one that is held.
            return [*options, "--overlap", "--whole", "--cpu-bind=none", f"--gres=gpu:{self._gpus}"]
        gres = f"gpu:{request.gpus}" if request.gpus else "none"
        return [*options, "--exact", f"--cpus-per-task={cpus:.0f}", f"--gres={gres}"]

    def _seeing(self, request: Request, gpu: HeldGpu | None) -> list[str]:
        """The words that hide from a run the GPUs which Slurm has not hidden."""
        if request.gpus and not gpu:
            return []
        lists = {"CUDA_VISIBLE_DEVICES": gpu.name if gpu else ""}
        if gpu and "ROCR_VISIBLE_DEVICES" in os.environ:
            lists["ROCR_VISIBLE_DEVICES"] = gpu.name
        return ["env", *(f"{name}={value}" for name, value in lists.items())]

    def _for_a_step(self, env: dict[str, str]) -> dict[str, str]:
        return {k: v for k, v in (env | self._env).items() if k not in _JOB_SIZES}

    def _hold_a_gpu(self) -> HeldGpu | None:
        holder = [
            "--job-name=shared-gpu",
            "--exact",
            "--cpus-per-task=1",
            "--mem=0",
            "--gres=gpu:1",
        ]
        step = subprocess.Popen(
            [
                *_SRUN,
                *holder,
                "--immediate=30",
                "sh",
                "-c",
                "trap '' TERM; echo $SLURM_STEP_GPUS; cat",
            ],
            env=self._for_a_step(dict(os.environ)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert step.stdout
        if number := step.stdout.readline().strip():
            return HeldGpu(step, as_the_job_sees(number))
        step.communicate()
        return None


def _let_go(gpu: HeldGpu) -> None:
    gpu.step.communicate()
