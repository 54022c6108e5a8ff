"""What the runner costs an attempt, beside the same script under plain sbatch and srun."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.measure import STAND_IN, SWEEP, bound, compare, cost, scratch
from tests.testbed import Testbed

FLOODS = {
    "chatter": "[rank3]: INFO loading shard 12 of the data set from the parallel file system",
    "progress": '{"step": STEP, "total_steps": 2000, "train_loss": 2.71828, "lr": 0.0003}',
}
# Writes a line over and over, 20 MB a second for ten seconds, with a new step for each 100 kB.
FLOOD = """
import json, os, sys, time
writing, began = 0.0, time.time()
for step in range(1, 2001):
    line = LINE.replace("STEP", str(step)) + "\\n"
    text = line * (100_000 // len(line)) + json.dumps({"step": step, "total_steps": 2000}) + "\\n"
    before = time.time()
    os.write(1, text.encode())
    writing += time.time() - before
    time.sleep(max(0, began + step / 200 - time.time()))
open("flooded", "w").write(f"{writing} {time.time()}")
"""

# The controller runs these as a job starts and ends, which gives its length to the microsecond.
STAMP = '#!/bin/sh\n/bin/date +%s.%N >>"$SLURM_JOB_WORK_DIR/stamps"\n'


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


def submit(folder: Path, cluster: Testbed, command: str, config: str = "") -> None:
    (folder / "s.csv").write_text("n\n1\n")
    (folder / "s.toml").write_text(f"command = '{command}'\n{config}\n[slurm]\nkeeper = false")
    cost([SWEEP, "submit", "s.csv"], folder, cluster.env)


def plain_job(folder: Path, cluster: Testbed, command: str) -> None:
    cost(["sbatch", "--wrap", f"srun {command}"], folder, cluster.env)


def job_times(folder: Path) -> list[float]:
    stamps = folder / "stamps"
    wait_until(lambda: stamps.exists() and len(stamps.read_text().split()) == 2)
    return list(map(float, stamps.read_text().split()))


def overhead(cluster: Testbed) -> None:
    def length(start: Callable[[Path, Testbed, str], None]) -> float:
        with scratch() as folder:
            start(folder, cluster, "sleep 1")
            began, ended = job_times(folder)
        return ended - began

    pairs = [(length(submit), length(plain_job)) for _ in range(7)]
    ours, plain = (statistics.median(each) for each in zip(*pairs, strict=True))
    compare("a job of `sleep 1`", ours, "sbatch and srun", plain, (plain + 0.5) / plain)
    bound("added to an attempt", ours - plain, "s", 0.5)


def floods(cluster: Testbed) -> None:
    for name, line in FLOODS.items():
        print(f"A flood of {name}:")
        flood(cluster, FLOOD.replace("LINE", repr(line)))


def flood(cluster: Testbed, program: str) -> None:
    with scratch() as folder:
        (folder / "flood.py").write_text(program)
        plain_job(folder, cluster, f"{sys.executable} flood.py")
        job_times(folder)
        plain_writing = float((folder / "flooded").read_text().split()[0])
    with scratch() as folder:
        (folder / "flood.py").write_text(program)
        submit(folder, cluster, f"{sys.executable} flood.py")
        time.sleep(3)
        early = resident(folder)
        time.sleep(4)
        late = resident(folder)
        ended = job_times(folder)[1]
        writing, flooded = map(float, (folder / "flooded").read_text().split())
    bound("runner, agent and listener", late, "MB", 50)
    bound("growth over 100 MB of output", late - early, "MB", 1)
    bound("behind after 10 s at 20 MB/s", ended - flooded, "s", 0.5)
    compare("trainer's time in write()", writing, "sbatch and srun", plain_writing, 2)


def resident(folder: Path) -> float:
    """Over one second, since what is held at any instant includes a piece of the log."""
    ours = [
        process
        for process in psutil.process_iter(["cmdline"])
        if (words := process.info["cmdline"]) and words[0].startswith(sys.prefix)
        if "orchestrator.runner" in " ".join(words) and process.cwd() == str(folder)
    ]
    assert len(ours) == 3
    samples = []
    for _ in range(20):
        samples.append(sum(process.memory_info().rss for process in ours) / 1e6)
        time.sleep(0.05)
    return statistics.mean(samples)


def requeue(cluster: Testbed) -> None:
    for partition in ("main", "cancel"):
        with scratch() as folder:
            config = f'[resources]\ngpus = 8\npartition = "{partition}"'
            submit(folder, cluster, f"{STAND_IN} --hold-at 1", config)
            starts = folder / "runs/s/idx_0-run1/starts"
            wait_until((starts.with_name("step")).exists)
            trainer = psutil.Process(int(starts.read_text().split()[1]))
            node = cluster.run("squeue", "-h", "-o", "%N")
            urgent = (
                "-p",
                "urgent",
                "--exclusive",
                "-w",
                node,
                "-o",
                "/dev/null",
                "-D",
                str(folder),
            )
            cluster.run("sbatch", *urgent, "--wrap", "true")
            trainer.wait(60)
            exited = time.monotonic()
            wait_until(lambda: cluster.jobs("-t", "PENDING", "-p", partition))  # noqa: B023
            bound(f"back in the queue ({partition})", time.monotonic() - exited, "s", 5)
            cluster.clear()


def main() -> None:
    with scratch() as folder:
        stamp = folder / "stamp"
        stamp.write_text(STAMP)
        stamp.chmod(0o755)
        hooks = f"PrologSlurmctld={stamp}\nEpilogSlurmctld={stamp}"
        with Testbed(accounting=0, extra_conf=hooks) as cluster:
            for part in (overhead, floods, requeue):
                part(cluster)


if __name__ == "__main__":
    main()
