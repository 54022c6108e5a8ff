"""Starting local jobs as the CPUs and GPUs allow. The keeper is the only one to do so."""

import os
import subprocess

from orchestrator.backends.local.ledger import Ledger, kill_orphans
from orchestrator.backends.local.machine import cpu_count, gpu_ids, reserve_gpus
from orchestrator.model.script import Resources
from orchestrator.model.state import Run, State, Status
from orchestrator.store.environment import environment_of, load_digests, missing_secrets
from orchestrator.store.paths import Paths, job_log

# The shell takes the job under its own process id, and then becomes the runner. It is
# bash, since dash drops exported functions such as `module`.
_TAKE_AND_RUN = 'ln -s "$$" "$0" && exec "$@"'


class Queue:
    def __init__(self, paths: Paths, state: State) -> None:
        """Takes over the jobs of a keeper that died."""
        self._paths = paths
        self._ledger = Ledger(paths)
        self._gpus = gpu_ids()
        self._running: dict[str, Resources] = {}
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._seen = self._ledger.entries()
        for run in state.runs.values():
            if run.job and (job_id := f"{run.job.token}_{run.job.task}") in self._seen:
                self._running[job_id] = run.resources
        self.reap()

    def reap(self) -> int:
        """How many jobs have ended since the last call."""
        ended = [job_id for job_id in self._running if not self._is_running(job_id)]
        for job_id in ended:
            del self._running[job_id]
        # A runner that exits by itself has ended its processes.
        if killed := [job_id for job_id in ended if self._exit_code(job_id) not in (0, 1)]:
            kill_orphans(killed)
        return len(ended)

    def dispatch(self, state: State) -> None:
        """Start queued runs in their turn, until the first that does not fit."""
        queued = [run for run in state.runs.values() if run.status is Status.QUEUED]
        for run in sorted(queued, key=lambda run: run.turn):
            job_id = run.job.id if run.job else None
            if job_id is None or job_id in self._seen:
                continue
            if not self._has_room(run.resources, state.settings.local_jobs):
                return
            scripts = run.script.file
            if missing_secrets(scripts, load_digests(self._paths, scripts), [os.environ]):
                continue  # They were rotated just now, and another keeper is taking over.
            gpus = reserve_gpus(self._gpus, run.resources.gpus)
            if gpus is None:
                return
            self._start(state, run, job_id, gpus)

    def _has_room(self, wanted: Resources, jobs: int | None) -> bool:
        if jobs is not None:
            return len(self._running) < jobs
        # A job that has GPUs and names no CPUs is limited by the GPUs alone.
        shares = (each.cpus or int(not each.gpus) for each in [wanted, *self._running.values()])
        return not self._running or sum(shares) <= cpu_count()

    def _start(self, state: State, run: Run, job_id: str, gpus: dict[str, int]) -> None:
        assert run.job
        token, logs = run.job.token, self._paths.located(state.logs)
        frozen = environment_of(self._paths, run.script.file)
        env = {k: v for k, v in frozen.items() if not k.startswith("SWEEP_JOB")}
        if self._gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        runner = [state.python, "-P", "-m", "orchestrator.runner", state.home, token, job_id]
        try:
            logs.mkdir(parents=True, exist_ok=True)
            with job_log(logs, token, run.job.task).open("ab") as log:
                self._children[job_id] = subprocess.Popen(
                    ["bash", "-c", _TAKE_AND_RUN, self._ledger.folder / job_id, *runner],
                    cwd=self._paths.located(state.workdir),
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=list(gpus.values()),
                    start_new_session=True,
                )
        finally:
            for descriptor in gpus.values():
                os.close(descriptor)
        self._running[job_id] = run.resources
        self._seen.add(job_id)

    def _is_running(self, job_id: str) -> bool:
        if job_id in self._children:
            return self._children[job_id].poll() is None
        return self._ledger.runner(job_id) is not None

    def _exit_code(self, job_id: str) -> int | None:
        child = self._children.pop(job_id, None)
        if child and not (self._ledger.folder / job_id).is_symlink():
            self._seen.discard(job_id)  # It could not be taken, as on a full disk: try again.
        return child.returncode if child else None
