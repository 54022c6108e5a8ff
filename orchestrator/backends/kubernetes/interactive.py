"""An interactive job: a row's pods, whose first idles while `kubectl exec` runs the command."""

import os
import shutil
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.backends.api import InteractiveJob
from orchestrator.backends.foreground import run_in_foreground
from orchestrator.backends.kubernetes import kubectl, manifests, states
from orchestrator.backends.kubernetes.client import Api
from orchestrator.backends.kubernetes.objects import JOB_LABEL, Job, Pod
from orchestrator.backends.kubernetes.requests import table_in
from orchestrator.model.errors import BackendError
from orchestrator.store.paths import Paths

RENEW_EVERY = 20  # Seconds. The first pod ends by itself once its lease is a few minutes old.


def run_in_a_pod(api: Api, paths: Paths, job: InteractiveJob) -> int:
    kubectl.require()
    name, table = f"sweep-debug-{os.urandom(4).hex()}", table_in(job.request.native)
    folder, over = paths.gangs / name, threading.Event()
    folder.mkdir(parents=True)
    (lease := folder / "lease").touch()
    with ExitStack() as cleanup:
        cleanup.callback(_remove, api, name, folder)
        cleanup.callback(over.set)
        threading.Thread(target=_renew, args=(lease, over), daemon=True).start()
        api.create_job(manifests.interactive_job(name, job, lease, table))
        words = kubectl.exec_in(api.namespace, _first_pod(api, name), terminal=job.terminal)
        script = f'{manifests.preamble(sys.executable)}exec "$SWEEP_PYTHON" "$@"'
        return run_in_foreground([*words, "bash", "-c", script, *job.command])


def _first_pod(api: Api, name: str) -> str:
    """Its name, once all the pods run. The user is told each new reason for the wait."""
    told = ""
    while True:
        job, pods = api.get(Job, name), api.find(Pod, {JOB_LABEL: name})
        if job is None or job.status.failed or any(pod.has_ended for pod in pods):
            raise BackendError(f"The Job {name} ended before all its pods had started.")
        running = {pod.rank: pod.name for pod in pods if pod.is_running}
        if len(running) == job.spec.completions:
            return running[0]
        if (why := states.wait_of(job, pods, api.latest_warnings().get).why) != told:
            print(f"Waiting for the Job {name}: {(told := why)}.", file=sys.stderr)
        time.sleep(1)


def _renew(lease: Path, over: threading.Event) -> None:
    while not over.wait(RENEW_EVERY):
        with suppress(OSError):
            lease.touch()


def _remove(api: Api, name: str, folder: Path) -> None:
    with suppress(BackendError):
        api.delete_job(name)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # A sweep that was never submitted is left with no folder.
        folder.parent.rmdir()
        folder.parents[1].rmdir()
