"""Starting local jobs as the CPUs and GPUs allow. The keeper is the only one to do so."""

import os
import subprocess
from collections.abc import Collection

from orchestrator.backends.api import InteractiveJob
from orchestrator.backends.foreground import run_in_foreground
from orchestrator.backends.local.ledger import Ledger, kill_orphans
from orchestrator.backends.local.machine import cpu_count, gpu_ids, is_used_by, reserve_gpus
from orchestrator.backends.worker import SharedGpus, Worker
from orchestrator.model.errors import SweepError
from orchestrator.model.script import Request
from orchestrator.model.state import State, Status, Ticket
from orchestrator.model.units import count
from orchestrator.policy.packs import Slot
from orchestrator.store.environment import environment_of
from orchestrator.store.paths import Paths, job_log

# The shell takes the job under its own process id, and then becomes the runner. It is
# bash, since dash drops exported functions such as `module`.
_TAKE_AND_RUN = 'ln -s "$$" "$0" && exec "$@"'

Locks = dict[str, int]
"""For each GPU, the open file that locks it."""


class LocalLauncher:
    backfills = False

    def __init__(self, paths: Paths, state: State) -> None:
        self.state = state  # The keeper keeps it up to date.
        self._paths, self._ledger, self._gpus = paths, Ledger(paths), gpu_ids()
        self._shared = SharedGpus(lambda: self._reserve(1), _close)
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def has_room(self, wanted: Request, running: Collection[Request]) -> bool:
        if (jobs := self.state.settings.local_jobs) is not None:
            return len(running) < jobs
        # A job that has GPUs and names no CPUs is limited by the GPUs alone.
        shares = (each.cpus or (0 if each.gpus else 1) for each in [wanted, *running])
        return not running or sum(shares) <= cpu_count()

    def launch(self, slot: Slot, ticket: Ticket) -> bool | None:
        if os.path.lexists(self._ledger.folder / slot.id):
            return None
        request = ticket.resources
        if request.gpu_share < 1:
            locks = self._shared.place(slot.id, request.gpu_share)
        else:
            locks = self._reserve(request.gpus)
        if locks is None:
            return False
        try:
            self._start(slot, ticket, locks)
        finally:
            if request.gpu_share == 1:
                _close(locks)
            elif slot.id not in self._children:
                self._shared.leave(slot.id)
        return True

    def has_ended(self, job_id: str) -> bool:
        child = self._children.get(job_id)
        if (child.poll() is None) if child else self._ledger.runner(job_id):
            return False
        self._children.pop(job_id, None)
        self._shared.leave(job_id)
        if not child or child.returncode not in (0, 1):  # The runner may have been killed.
            kill_orphans([job_id])
        return True

    def _reserve(self, wanted: int) -> Locks | None:
        """The jobs of a former owner hold their GPUs by that user's locks."""
        owners = self.state.former_owners
        uids = {owners[job.sent_by] for job in self.state.jobs if job.sent_by} if owners else ()
        free = [gpu for gpu in self._gpus if not any(is_used_by(uid, gpu) for uid in uids)]
        return reserve_gpus(free, wanted)

    def _start(self, slot: Slot, ticket: Ticket, locks: Locks) -> None:
        state, logs = self.state, self._paths.located(ticket.logs)
        frozen = environment_of(self._paths, ticket.tasks[slot.task].script.file)
        env = {k: v for k, v in frozen.items() if not k.startswith("SWEEP_JOB")}
        if self._gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(locks)
        runner = [state.python, "-P", "-m", "orchestrator.runner", state.home, slot.token, slot.id]
        logs.mkdir(parents=True, exist_ok=True)
        self._ledger.folder.mkdir(exist_ok=True)
        with job_log(logs, slot.id).open("ab") as log:
            self._children[slot.id] = subprocess.Popen(
                ["bash", "-c", _TAKE_AND_RUN, self._ledger.folder / slot.id, *runner],
                cwd=self._paths.located(state.workdir),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=list(locks.values()),
                start_new_session=True,
            )


class LocalWorker(Worker):
    def __init__(self, paths: Paths, state: State) -> None:
        """Takes over the jobs of a keeper that died."""
        self.keeper_id = str(os.getpid())
        self._own, self._ledger = LocalLauncher(paths, state), Ledger(paths)
        taken, runs = self._ledger.entries(), state.runs.values()
        running = {r.job.id: r.resources for r in runs if r.job and r.job.id and r.job.id in taken}
        super().__init__(paths, self._own, running)
        self.reap()

    def reap(self) -> dict[str, Request]:
        ended = super().reap()
        for job_id in ended:
            if not os.path.lexists(self._ledger.folder / job_id):
                self.forget(job_id)
        return ended

    def dispatch(self, state: State) -> None:
        self._own.state = state
        queued = (run for run in state.runs.values() if run.status is Status.QUEUED)
        jobs = (run.job for run in sorted(queued, key=lambda run: run.turn))
        self.fill(Slot(job.id, job.token, job.task, "") for job in jobs if job and job.id)


def run_here(job: InteractiveJob) -> int:
    """It takes GPUs that none of this user's sweeps has, and keeps them until it ends."""
    gpus = gpu_ids()
    if (locks := reserve_gpus(gpus, job.request.gpus)) is None:
        raise SweepError(
            f"It needs {count(job.request.gpus, 'GPU')}, and running rows leave too few. "
            "Wait for one to end, or stop one with `sweep pause ROW --now`."
        )
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(locks)} if gpus else {}
    try:
        return run_in_foreground(job.command, os.environ | job.variables | visible, job.workdir)
    finally:
        _close(locks)


def _close(locks: Locks) -> None:
    for descriptor in locks.values():
        os.close(descriptor)
