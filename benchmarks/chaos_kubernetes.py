"""Thirty rows through a hundred random faults on the Kubernetes testbed, with nobody watching."""

import csv
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import STAND_IN, SWEEP
from tests.testbed import kubernetes, users

ROWS, STEPS, PACE = 30, 120, 0.5
TRUNKS = 24  # The rest branch from the first few of these.
FAULTS, FAULT_EVERY = 100, 2.5
MANNERS = ("save", "die", "ignore")

# The trainer's lock is held for as long as it lives, so a second one in its folder is seen.
LOCK = "exec 9>>$SWEEP_RUN_DIR/lock-$SWEEP_NODE_RANK; flock -n 9 || echo $SWEEP_IDX >>doubled"
CONFIG = f"""backend = "kubernetes"
command = '''{LOCK}
{STAND_IN} --steps {STEPS} --pace {PACE} --on-term {{{{ manner }}}} --n {{{{ n }}}} --save-at 20 \\
    {{% if parent %}}--init {{{{ parent.checkpoint }}}}{{% endif %}}'''
[resources]
gpus = "{{{{ 2 * nodes }}}}"
time = "{{{{ '40s' if n % 7 == 0 else '1h' }}}}"
[retry]
warn_before = "8s"
[branch]
parent = "{{{{ n - {TRUNKS} if n >= {TRUNKS} }}}}"
step = 20
checkpoint = "step-{{{{ parent.step }}}}"
"""


class Faults:
    """Each strikes only this run's own cluster, and returns whether it found a victim."""

    def __init__(self, folder: Path, cluster: kubernetes.Cluster, seed: int) -> None:
        self.folder, self.cluster, self.random = folder, cluster, random.Random(seed)
        self.background = ThreadPoolExecutor()
        self._lasting: dict[str, Future[None]] = {}

    def kinds(self) -> dict[Callable[[], bool], float]:
        """How often each is drawn."""
        return {
            self.preemption: 3,
            self.eviction: 3,
            self.pod_deleted: 2,
            self.suspension: 3,
            self.runner_killed: 1,
            self.keeper_killed: 1,
            self.submit_killed: 2,
            self.api_hangs: 0.7,
            self.node_failure: 1,
        }

    def sweep(self, *arguments: str) -> "subprocess.Popen[bytes]":
        env, user = os.environ | self.cluster.env, users.as_user(users.USER)
        return subprocess.Popen([SWEEP, *arguments], cwd=self.folder, env=env, **user)

    def preemption(self) -> bool:
        pod = self._a_pod()
        return bool(pod) and self._for_a_while("preemption", lambda: self.cluster.preempt(pod))

    def eviction(self) -> bool:
        if pod := self._a_pod():
            self.cluster.evict(pod)
        return bool(pod)

    def pod_deleted(self) -> bool:
        pod = self._a_pod()
        return bool(pod and self.cluster.kubectl("delete", "pod", pod, "--wait=false"))

    def suspension(self) -> bool:
        job, seconds = self._a_pod().rsplit("-", 2)[0], self.random.uniform(0, 15)

        def resume() -> None:
            time.sleep(seconds)
            self.cluster.suspend(job, False)

        if job:
            self.cluster.suspend(job)
            self.background.submit(resume)
        return bool(job)

    def runner_killed(self) -> bool:
        return self._kill("orchestrator.runner", "orchestrator.backends.kubernetes.member")

    def keeper_killed(self) -> bool:
        return self._kill("orchestrator.keeper")

    def submit_killed(self) -> bool:
        with self.sweep("submit", "s.csv") as submit:
            time.sleep(self.random.uniform(0.3, 3))
            submit.kill()
        return True

    def api_hangs(self) -> bool:
        with self.cluster.frozen("control", "kube-apiserver"):
            time.sleep(self.random.uniform(3, 14))
        return True

    def node_failure(self) -> bool:
        node = self.random.choice(kubernetes.NODES)

        def fail() -> None:
            self.cluster.fail(node)
            time.sleep(30)
            self.cluster.up()
            time.sleep(20)

        return self._for_a_while("node", fail)

    def _a_pod(self) -> str:
        pods = self.cluster.names("pods", "-l=sweep-row", "--field-selector=status.phase=Running")
        return self.random.choice(pods or [""])

    def _kill(self, *modules: str) -> bool:
        home = str(self.folder / ".sweep/s")
        found = [
            process
            for process in psutil.process_iter(["cmdline"])
            if home in (words := process.info["cmdline"] or ()) and set(modules) & set(words)
        ]
        if found:
            self.random.choice(found).kill()
        return bool(found)

    def _for_a_while(self, kind: str, fault: Callable[[], None]) -> bool:
        if kind in self._lasting and not self._lasting[kind].done():
            return False
        self._lasting[kind] = self.background.submit(fault)
        return True


def reached_target(folder: Path) -> set[int]:
    steps = {n: folder / f"runs/s/idx_{n}-run1/step" for n in range(ROWS)}
    return {n for n, path in steps.items() if path.exists() and int(path.read_text()) == STEPS}


def strike(faults: Faults) -> Counter[str]:
    struck: Counter[str] = Counter()
    kinds, deadline = faults.kinds(), time.monotonic() + 1800
    while struck.total() < FAULTS and time.monotonic() < deadline:
        time.sleep(FAULT_EVERY)
        [fault] = faults.random.choices(list(kinds), list(kinds.values()))
        with suppress(RuntimeError, psutil.Error):  # Its victim has just gone.
            if len(reached_target(faults.folder)) == ROWS:
                break
            if fault():
                struck[fault.__name__.replace("_", " ")] += 1
    faults.background.shutdown()
    return struck


def run(cluster: kubernetes.Cluster, seed: int) -> bool:
    folder = cluster.new_folder()
    lines = (f"{n},{2 if n % 5 == 0 else 1},{MANNERS[n % 3]}\n" for n in range(ROWS))
    (folder / "s.csv").write_text("n,nodes,manner\n" + "".join(lines))
    (folder / "s.toml").write_text(CONFIG + cluster.table(gang_timeout='"40s"', max_queued=12))
    users.hand_over(folder)
    faults = Faults(folder, cluster, seed)
    if faults.sweep("submit", "s.csv").wait():
        return False
    struck = strike(faults)
    deadline = time.monotonic() + 1800
    while (left := cluster.names("jobs")) and time.monotonic() < deadline:
        time.sleep(5)
    with (folder / "s.csv").open() as sheet:
        rows = list(csv.DictReader(sheet))
    done = {int(row["n"]) for row in rows if row["status"] == "done"}
    doubled = set((folder / "doubled").read_text().split()) if (folder / "doubled").exists() else ()
    wrong, attempts = done - reached_target(folder), sum(int(r["attempts"] or 0) for r in rows)
    print(f"{struck.total()} faults:", ", ".join(f"{n} {kind}" for kind, n in struck.most_common()))
    print(
        f"{len(done)} of {ROWS} done in {attempts} attempts; {ROWS - len(done)} lost, "
        f"{len(doubled)} doubled, {len(wrong)} wrongly done; {len(left)} Jobs left",
        flush=True,
    )
    if len(done) == ROWS and struck.total() >= FAULTS and not (doubled or wrong or left):
        return True
    faults.sweep("status").wait()
    print("The run's files are in", shutil.copytree(folder, f"{cluster.folder}-kept", True))
    return False


def main(seed: int = 1) -> int:
    if obstacle := kubernetes.obstacle():
        sys.exit(obstacle)
    cluster = kubernetes.Cluster(Path(f"/tmp/sweep-kubernetes-{os.getpid()}"))
    with users.reachable(kubernetes.MOUNTS):
        try:
            cluster.start()
            return 0 if run(cluster, seed) else 1
        finally:
            cluster.stop()


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
