"""The faults of the chaos run. Each strikes only that run's own testbed and processes."""

import os
import random
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import orchestrator
from orchestrator.store.lock import Busy, locked
from tests.testbed import NODES, Testbed
from tests.testbed.users import SmallDisk


class Faults:
    """Each fault returns whether it found something to strike."""

    def __init__(self, folder: Path, cluster: Testbed, env: dict[str, str], seed: int) -> None:
        self.folder, self.cluster, self.env = folder, cluster, env
        self.random = random.Random(seed)
        self._disks = [SmallDisk(folder / name, 64, 20_000) for name in ("logs", ".sweep")]
        self.python = _install(folder / "venv")
        self._lasting: dict[object, threading.Timer] = {}

    def kinds(self) -> dict[Callable[[], bool], int]:
        """How often each is drawn."""
        return {
            self.preemption: 5,
            self.requeue: 2,
            self.time_limit: 2,
            self.hang: 2,
            self.node_failure: 1,
            self.runner_killed: 1,
            self.worker_killed: 1,
            self.keeper_killed: 1,
            self.submit_killed: 2,
            self.controller_down: 1,
            self.empty_squeue: 2,
            self.lost_sbatch_reply: 2,
            self.sheet_shuffled: 2,
            self.full_disk: 1,
            self.missing_package: 1,
            self.unreadable_state: 1,
            self.cap_on_running_jobs: 1,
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

    def worker_killed(self) -> bool:
        return self._signal("orchestrator.worker ", signal.SIGKILL)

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
        command, env = [self.python, "-m", "orchestrator", "submit", "s.csv"], os.environ | self.env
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

    def full_disk(self) -> bool:
        disk = self.random.choice(self._disks)
        return self._for_a_while(
            disk, self.random.choice([disk.fill, disk.use_up_inodes]), disk.free
        )

    def missing_package(self) -> bool:
        [package] = self.folder.glob("venv/lib/*/site-packages")
        here, away = package / "orchestrator", package / "away"
        return self._for_a_while(package, lambda: here.rename(away), lambda: away.rename(here))

    def unreadable_state(self) -> bool:
        """No pass can write the state meanwhile, so it is put back as it was."""
        state = self.folder / ".sweep/s/state.json"

        def hide() -> None:
            with locked(state.with_name("lock"), patience=5):
                state.rename(state.with_name("away"))

        return self._for_a_while(state, hide, lambda: state.with_name("away").rename(state))

    def cap_on_running_jobs(self) -> bool:
        def cap(jobs: int) -> None:
            self.cluster.run(
                "sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxJobsPU={jobs}"
            )

        return self._for_a_while("cap", lambda: cap(self.random.randint(2, 8)), lambda: cap(-1))

    def wait_for_the_last(self) -> None:
        for timer in self._lasting.values():
            timer.join()

    def close(self) -> None:
        for disk in self._disks:
            disk.close()

    def _for_a_while(
        self, what: object, do: Callable[[], object], undo: Callable[[], object]
    ) -> bool:
        """Other faults go on striking while this one lasts."""
        if what in self._lasting and self._lasting[what].is_alive():
            return False
        try:
            do()
        except (OSError, Busy):  # Another fault is in the way.
            return False
        self._lasting[what] = threading.Timer(self.random.uniform(2, 12), undo)
        self._lasting[what].start()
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
        running = self.cluster.jobs("-t", "RUNNING")
        jobs = [job for job, _, name in running if not name.endswith(".keeper")]
        if jobs:
            self.cluster.run("scontrol", *words(self.random.choice(jobs)), check=False)
        return bool(jobs)

    def _signal(self, words: str, number: signal.Signals) -> bool:
        """Strike one of this run's own Python processes."""
        victims = [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if process.info["cwd"] == str(self.folder) and process.info["cmdline"]
            if process.info["cmdline"][0].startswith((sys.prefix, self.python))
            if words in " ".join(process.info["cmdline"])
        ]
        with suppress(IndexError, psutil.NoSuchProcess):
            self.random.choice(victims).send_signal(number)
            return True
        return False


def _install(venv: Path) -> str:
    """A Python with a copy of the package that can be taken away. Its dependencies are borrowed."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    shutil.copytree(Path(orchestrator.__file__).parent, packages / "orchestrator")
    return str(venv / "bin/python")


def preempt(cluster: Testbed, chance: random.Random) -> bool:
    """Take two GPUs of a busy node from the higher tier."""
    nodes = cluster.run("squeue", "-h", "-t", "RUNNING", "-o", "%N").split()
    if nodes:
        request = ("-p", "urgent", "--gres=gpu:2", "-w", chance.choice(nodes), "-o", "/dev/null")
        cluster.run("sbatch", *request, "--wrap", "true")
    return bool(nodes)
