"""The faults of the chaos run. Each strikes only that run's own testbed and processes."""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import SWEEP
from tests.testbed import NODES, Testbed


class Faults:
    """Each fault returns whether it found something to strike."""

    def __init__(self, folder: Path, cluster: Testbed, env: dict[str, str], seed: int) -> None:
        self.folder, self.cluster, self.env = folder, cluster, env
        self.random = random.Random(seed)

    def kinds(self) -> dict[Callable[[], bool], int]:
        """How often each is drawn."""
        return {
            self.preemption: 5,
            self.requeue: 2,
            self.time_limit: 2,
            self.hang: 2,
            self.node_failure: 1,
            self.runner_killed: 1,
            self.keeper_killed: 1,
            self.submit_killed: 2,
            self.controller_down: 1,
            self.empty_squeue: 2,
            self.lost_sbatch_reply: 2,
            self.sheet_shuffled: 2,
        }

    def preemption(self) -> bool:
        return preempt(self.cluster, self.random)

    def requeue(self) -> bool:
        return self._on_a_job(lambda job: ("requeue", job))

    def time_limit(self) -> bool:
        return self._on_a_job(lambda job: ("update", f"JobId={job}", "EndTime=now+2"))

    def hang(self) -> bool:
        return self._signal("stand_in.py", signal.SIGSTOP)

    def runner_killed(self) -> bool:
        return self._signal("orchestrator.runner ", signal.SIGKILL)

    def keeper_killed(self) -> bool:
        deadline = time.monotonic() + 5
        while not self._signal("orchestrator.keeper", signal.SIGKILL):
            if time.monotonic() > deadline:
                return False
        return True

    def node_failure(self) -> bool:
        self.cluster.fail(self.random.choice(NODES))
        self._mend()
        return True

    def controller_down(self) -> bool:
        self.cluster.stop("slurmctld")
        time.sleep(self.random.uniform(1, 12))
        self._mend()
        return True

    def submit_killed(self) -> bool:
        quiet = subprocess.DEVNULL
        command, env = [SWEEP, "submit", "s.csv"], os.environ | self.env
        with subprocess.Popen(
            command, cwd=self.folder, env=env, stdout=quiet, stderr=quiet
        ) as submit:
            time.sleep(self.random.uniform(0.3, 0.9))
            submit.kill()
        return submit.returncode == -signal.SIGKILL

    def empty_squeue(self) -> bool:
        return self._arm("squeue.empty")

    def lost_sbatch_reply(self) -> bool:
        return self._arm("sbatch.lost")

    def sheet_shuffled(self) -> bool:
        header, *lines = (self.folder / "s.csv").read_text().splitlines()
        self.random.shuffle(lines)
        (self.folder / "draft").write_text("\n".join([header, *lines]) + "\n")
        (self.folder / "draft").replace(self.folder / "s.csv")
        return True

    def _mend(self) -> None:
        try:
            self.cluster.up()
        except RuntimeError:  # It waits for every node to be ready, and one may never be idle.
            print(self.cluster.run("sinfo", "-hNp", "main", "-o", "%N %T %E"), file=sys.stderr)

    def _arm(self, name: str) -> bool:
        armed = (flag := self.folder / "bin" / name).exists()
        flag.touch()
        return not armed

    def _on_a_job(self, words: Callable[[str], tuple[str, ...]]) -> bool:
        jobs = [job for job, _, _ in self.cluster.jobs("-t", "RUNNING") if "_" in job]
        if jobs:
            self.cluster.run("scontrol", *words(self.random.choice(jobs)), check=False)
        return bool(jobs)

    def _signal(self, words: str, number: signal.Signals) -> bool:
        """Strike one of this run's own Python processes."""
        victims = [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if process.info["cwd"] == str(self.folder) and process.info["cmdline"]
            if process.info["cmdline"][0].startswith(sys.prefix)
            if words in " ".join(process.info["cmdline"])
        ]
        with suppress(IndexError, psutil.NoSuchProcess):
            self.random.choice(victims).send_signal(number)
            return True
        return False


def preempt(cluster: Testbed, chance: random.Random) -> bool:
    """Take two GPUs of a busy node from the higher tier."""
    nodes = cluster.run("squeue", "-h", "-t", "RUNNING", "-o", "%N").split()
    if nodes:
        request = ("-p", "urgent", "--gres=gpu:2", "-w", chance.choice(nodes), "-o", "/dev/null")
        cluster.run("sbatch", *request, "--wrap", "true")
    return bool(nodes)
