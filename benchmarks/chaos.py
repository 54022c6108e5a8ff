"""A hundred rows through random faults on the Slurm testbed, with nobody watching.

Beside it, submitit alone is given the same rows and only the preemptions.
"""

import csv
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks.faults import Faults, preempt
from benchmarks.measure import STAND_IN, SWEEP, cost, scratch
from tests.testbed import NODES, Testbed, users

ROWS, STEPS, PACE = 100, 80, 0.5
TRUNKS = 70  # The next 20 rows branch from the last 20 of these, and the rest from those branches.
FAULTS, FAULT_EVERY = 500, 0.3
PARTITIONS, MANNERS = ("main", "cancel"), ("save", "die", "ignore")

# Packed rows have nodes of their own. Elsewhere no whole node would come free until the other rows
# had ended, and so most faults would be over before a worker ran.
OWN_JOBS, PACKS = ",".join(NODES[:2]), ",".join(NODES[2:])
SPLIT_CLUSTER = f"""PartitionName=own-main Nodes={OWN_JOBS} PriorityTier=1 PreemptMode=REQUEUE
PartitionName=own-cancel Nodes={OWN_JOBS} PriorityTier=1 PreemptMode=CANCEL
PartitionName=packs Nodes={PACKS} PriorityTier=1 PreemptMode=REQUEUE OverSubscribe=EXCLUSIVE"""

# The trainer's lock is held for as long as it lives, so a second one in its folder is seen.
LOCK = "exec 9>>${SWEEP_STAGE_DIR:-$SWEEP_RUN_DIR}/lock; flock -n 9 || echo $SWEEP_IDX >>doubled"
COMMAND = (
    f"{LOCK}; {STAND_IN} --steps {STEPS} --pace {PACE} --on-term {{{{ manner }}}} --n {{{{ n }}}}"
    " --save-at {{ 60 if parent else 30 }} {% if parent %}--init {{ parent.checkpoint }}{% endif %}"
)
CONFIG = f"""command = '{COMMAND}'
[resources]
gpus = 2
time = "1h"
[slurm]
keeper_every = "15s"
keeper_partition = "own-cancel"
max_queued = 40
pack_nodes = 2
[retry]
hang_after = "15s"
[branch]
parent = "{{{{ n - 20 if n >= {TRUNKS} }}}}"
step = "{{{{ 30 if n < {TRUNKS + 20} else 60 }}}}"
checkpoint = "step-{{{{ parent.step }}}}"
[after.score]
where = "n % 4 == 0"
command = '''{LOCK}; sleep 5; echo '{{"trained": '$(cat {{{{ run_dir }}}}/step)'}}' '''
"""

# Each misbehaves once for each file of its name that appears.
SHIMS = {
    "squeue": 'rm "$0.empty" 2>/dev/null && exit 0\nexec /usr/bin/squeue "$@"',
    "sbatch": '/usr/bin/sbatch "$@" >"$0.$$" || exit\n'
    'rm "$0.lost" 2>/dev/null && { echo "sbatch: error: Socket timed out" >&2; exit 1; }\n'
    'cat "$0.$$"',
}

SUBMITIT = f"""
import os, pathlib, shlex, submitit
for partition in {PARTITIONS}:
    executor = submitit.SlurmExecutor("logs")
    executor.update_parameters(time=60, gres="gpu:2", partition=partition)
    with executor.batch():
        for n in range({PARTITIONS}.index(partition), {ROWS}, 2):
            folder = pathlib.Path(f"runs/s/idx_{{n}}-run1").resolve()
            folder.mkdir(parents=True)
            ours = dict(SWEEP_RUN_DIR=str(folder), SWEEP_ATTEMPT="1", SWEEP_NODE_RANK="0")
            flags = f"--steps {STEPS} --pace {PACE} --on-term {{{MANNERS}[n % 3]}}"
            command = shlex.split(f"{STAND_IN} {{flags}}")
            executor.submit(submitit.helpers.CommandFunction(command, env=os.environ | ours))
"""


def partition_of(n: int) -> str:
    """Half of the rows are packed. A branch is packed if its parent is not."""
    return "packs" if n % 8 in range(2, 6) else f"own-{PARTITIONS[n % 2]}"


def reached_target(folder: Path) -> set[int]:
    checkpoints = {n: folder / f"runs/s/idx_{n}-run1/step" for n in range(ROWS)}
    return {
        n for n, path in checkpoints.items() if path.exists() and int(path.read_text()) == STEPS
    }


def look_for_doubles(cluster: Testbed, doubled: set[str], over: threading.Event) -> None:
    while not over.wait(0.5):
        # A stage's job has its row's task number, and no GPU.
        # A job that holds many rows belongs to none, so those are checked by the lock alone.
        listed = cluster.run("squeue", "-hr", "-t", "PD,R", "-o", "%K %b %j", check=False)
        lines = (line.split() for line in listed.splitlines())
        jobs = [task for task, gres, name in lines if "gpu" in gres and ".pack_" not in name]
        doubled |= {task for task, n in Counter(jobs).items() if n > 1 and task.isdigit()}


def wait_for_an_empty_queue(cluster: Testbed) -> None:
    deadline = time.monotonic() + 900
    while cluster.jobs() and time.monotonic() < deadline:
        time.sleep(2)


def with_sweep(faults: Faults) -> tuple[bool, list[float]]:
    """Whether all went well, and when the preemptions came."""
    folder, cluster = faults.folder, faults.cluster
    lines = (f"{n},{partition_of(n)},{MANNERS[n % 3]}\n" for n in range(ROWS))
    (folder / "s.csv").write_text("n,partition,manner\n" + "".join(lines))
    (folder / "s.toml").write_text(CONFIG)
    (folder / "bin").mkdir()
    for name, script in SHIMS.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    cost([faults.python, "-m", "orchestrator", "submit", "s.csv"], folder, faults.env)
    doubled: set[str] = set()
    over = threading.Event()
    threading.Thread(target=look_for_doubles, args=(cluster, doubled, over), daemon=True).start()
    struck, preemptions = strike(faults)
    faults.wait_for_the_last()
    wait_for_an_empty_queue(cluster)
    over.set()
    with (folder / "s.csv").open() as sheet:
        rows = list(csv.DictReader(sheet))
    done = {
        int(r["n"]) for r in rows if r["status"] == "done" and r["score_status"] in ("", "done")
    }
    if (folder / "doubled").exists():
        doubled.update((folder / "doubled").read_text().split())
    attempts = sum(int(row["attempts"]) for row in rows)
    wrong = done - reached_target(folder)
    # A stage that started too early saw another step. A branch that did would have had no file.
    wrong |= {int(row["n"]) for row in rows if row["score_trained"] not in ("", str(STEPS))}
    print(f"{struck.total()} faults:", ", ".join(f"{n} {kind}" for kind, n in struck.most_common()))
    print(
        f"sweep: {len(done)} of {ROWS} done in {attempts} attempts; "
        f"{ROWS - len(done)} lost, {len(doubled)} doubled, {len(wrong)} wrongly done",
        flush=True,
    )
    return len(done) == ROWS and not doubled and not wrong and struck.total() >= FAULTS, preemptions


def strike(faults: Faults) -> tuple[Counter[str], list[float]]:
    """Go on for as long as rows are training."""
    struck: Counter[str] = Counter()
    preemptions, began, kinds = [], time.monotonic(), faults.kinds()
    while len(reached_target(faults.folder)) < ROWS - 2 and struck.total() < FAULTS:
        time.sleep(FAULT_EVERY)
        [fault] = faults.random.choices(list(kinds), list(kinds.values()))
        if fault():
            struck[fault.__name__.replace("_", " ")] += 1
            preemptions += [time.monotonic() - began] * (fault == faults.preemption)
    return struck, preemptions


def with_submitit(folder: Path, cluster: Testbed, seed: int, preemptions: list[float]) -> None:
    cost([sys.executable, "-c", SUBMITIT], folder, cluster.env)
    began, chance, struck = time.monotonic(), random.Random(seed), 0
    for moment in preemptions:
        time.sleep(max(0, began + moment - time.monotonic()))
        if not cluster.jobs():
            break
        struck += preempt(cluster, chance)
    wait_for_an_empty_queue(cluster)
    reached = reached_target(folder)
    completed = (
        len(cluster.run("sacct", "-XnP", "--name=submitit", "-o", "State").split("COMPLETED")) - 1
    )
    print(
        f"submitit alone, {struck} preemptions only: {len(reached)} of {ROWS} done; "
        f"{ROWS - len(reached)} lost, of which {completed - len(reached)} look COMPLETED"
    )


def main(seed: int = 1) -> int:
    if obstacle := users.mount_obstacle():  # Before the testbed starts, so that it sees our disks.
        sys.exit(obstacle)
    with scratch() as folder, Testbed(extra_conf=SPLIT_CLUSTER) as cluster:
        env = cluster.env | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
        faults = Faults(folder, cluster, env, seed)
        well, preemptions = with_sweep(faults)
        if not well:
            subprocess.run([SWEEP, "status"], cwd=folder, env=os.environ | cluster.env, check=False)
            print(
                "The run's files are in", shutil.copytree(folder, f"{folder}-kept", symlinks=True)
            )
        faults.close()
    with scratch() as folder, Testbed() as cluster:
        with_submitit(folder, cluster, seed, preemptions)
    return 0 if well else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
