"""What jobs ask of the shared disk: while they are idle, and when many end at the same moment."""

import multiprocessing
import os
import re
import statistics
import subprocess
import time
from collections import Counter
from multiprocessing.synchronize import Barrier
from pathlib import Path

import psutil

from benchmarks.measure import STAND_IN, SWEEP, bound, cost, scratch
from orchestrator.backends.slurm.allocation import SlurmAllocation
from orchestrator.model.script import Request
from orchestrator.runner.claim import Recorder, claim
from orchestrator.store.attempts import load_ticket
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths
from tests.testbed import NODES, Testbed

SETTLE, WATCH = 45, 60  # Seconds for which a job is idle before and while it is traced.
# These only finish what an `open` began, and NFS answers them without its server.
LOCAL_CALLS = {"close", "fstat", "newfstatat", "getdents64", "lseek", "ioctl"}


def submit(folder: Path, cluster: Testbed, rows: int, command: str, config: str = "") -> None:
    (folder / "s.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(rows)))
    (folder / "s.toml").write_text(f"command = '{command} # {{{{ n }}}}'\n{config}")
    cost([SWEEP, "submit", "s.csv"], folder, cluster.env)


def idle_job(cluster: Testbed, nodes: int) -> None:
    with scratch() as folder:
        submit(folder, cluster, 1, f"{STAND_IN}; sleep 600", f"resources.nodes = {nodes}")
        time.sleep(SETTLE)
        ours = [
            f"--attach={process.pid}"
            for process in psutil.process_iter(["cmdline", "cwd"])
            if process.info["cwd"] == str(folder)
            and "orchestrator.runner" in " ".join(process.info["cmdline"])
        ]
        strace = ["timeout", "-s", "INT", str(WATCH), "strace", "-f", "-y", "-s", "0", *ours]
        trace = re.sub(
            "AT_FDCWD<.*?>", "", subprocess.run(strace, capture_output=True).stderr.decode()
        )
        found = (re.search(r"(\w+)\(", line) for line in trace.splitlines() if str(folder) in line)
        calls = Counter(call[1] for call in found if call)
        cluster.clear()
    assert calls["openat"], trace[-500:]
    remote = sum(number for name, number in calls.items() if name not in LOCAL_CALLS)
    bound(f"idle job on {nodes}: opens", calls["openat"] / WATCH, "a second", 1)
    bound(f"idle job on {nodes}: calls", remote / WATCH, "a second", 1)


def end_job(paths: Paths, task: int, together: Barrier) -> None:
    """The end of a real runner, without the hundreds of jobs that one machine could not hold."""
    os.environ.update(
        SLURM_ARRAY_JOB_ID="1", SLURM_ARRAY_TASK_ID=str(task), SLURM_JOB_NODELIST=NODES[0]
    )
    allocation, [ticket] = SlurmAllocation(paths, Request()), names_in(paths.tickets)
    claimed = claim(paths, load_ticket(paths, Path(ticket).stem), allocation)
    assert claimed
    together.wait()
    began, recorder = time.monotonic(), Recorder(claimed)
    recorder.record(ended=True, exit_code=0, script_started=True)
    recorder.make_a_pass(allocation)
    (paths.base / "held" / str(task)).write_text(str(time.monotonic() - began))


def jobs_that_end_together(cluster: Testbed, rows: int) -> None:
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    os.environ.update(cluster.env)
    with scratch() as folder:
        submit(folder, cluster, rows, "true", "slurm.keeper = false")
        (folder / "held").mkdir()
        paths, together = Paths.of_sheet(folder / "s.csv"), multiprocessing.Barrier(rows)
        before = max(map(int, names_in(paths.lock)))
        jobs = [
            multiprocessing.Process(target=end_job, args=(paths, n, together)) for n in range(rows)
        ]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        held = [float(file.read_text()) for file in (folder / "held").iterdir()]
        passes = (max(map(int, names_in(paths.lock))) - before) / 2
        assert (folder / "s.csv").read_text().count("done") == len(held) == rows
        cluster.clear()
    bound(f"{rows} jobs end: mean wait", statistics.mean(held), "s", 1)
    bound(f"{rows} jobs end: longest wait", max(held), "s", 5)
    bound(f"{rows} jobs end: passes", passes, "", 5)


def main() -> None:
    with Testbed(accounting=0) as cluster:
        for nodes in (1, 4):
            idle_job(cluster, nodes)
        for rows in (50, 500):
            jobs_that_end_together(cluster, rows)


if __name__ == "__main__":
    main()
