"""`submit`, `status`, `tail` and a keeper's pass, beside their peers on the Slurm testbed."""

import sys
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.measure import SWEEP, Cost, bound, compare, cost, medians, scratch
from orchestrator.backends.slurm.states import tasks_in
from orchestrator.model.attempt import Attempt, Progress
from orchestrator.model.state import Status
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.store.state_file import load_state, save_state
from tests.testbed import Testbed

CONFIG = """
command = "python train.py --layers {{ layers }} --width {{ width }} --lr {{ lr }} --iters {{ iters }} --save {{ save }} --out {{ run_dir }}"
[values]
save = "{{ [iters // 5, 1000] | max }}"
[resources]
gpus = "{{ num_gpu }}"
time = "20:00:00"
"""  # noqa: E501

MAP_ARRAY = """
import submitit
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(time=1200, gres="gpu:2", array_parallelism=1000)
executor.map_array(pow, range(1000), range(1000))
"""

SBATCH_LOOP = """
import pathlib, subprocess
for row in range(1000):
    script = pathlib.Path(f"{row}.sh")
    script.write_text(f"#!/bin/bash\\n#SBATCH --gres=gpu:2 --time=1200\\npython train.py {row}\\n")
    subprocess.run(["sbatch", script], check=True, capture_output=True)
"""


def write_sweep(folder: Path, rows: int) -> None:
    lines = (
        f"{2 + n % 30},{128 * (1 + n // 30 % 20)},{3e-4 + n * 1e-8:.4E},"
        f"{5000 + n},{2 << n % 4},3.00E+18,"
        for n in range(rows)
    )
    header = "layers,width,lr,iters,num_gpu,compute,notes"
    (folder / "s.csv").write_text("\n".join([header, *lines]) + "\n")
    (folder / "s.toml").write_text(CONFIG)


def queued(cluster: Testbed) -> int:
    arrays = cluster.run("env", "SLURM_BITSTR_LEN=0", "squeue", "-h", "-o", "%K").split()
    return sum(len(tasks_in(tasks)) or 1 for tasks in arrays)


def submitting(cluster: Testbed) -> None:
    def fresh(*command: str) -> Cost:
        with scratch() as folder:
            write_sweep(folder, 1000)
            spent = cost(command, folder, cluster.env)
            assert queued(cluster) >= 1000
            cluster.clear()
        return spent

    took = medians(
        15,
        sweep=lambda: fresh(SWEEP, "submit", "s.csv"),
        map_array=lambda: fresh(sys.executable, "-c", MAP_ARRAY),
    )
    loop = fresh(sys.executable, "-c", SBATCH_LOOP)
    compare(
        "submit, 1,000 rows", took["sweep"].seconds, "map_array", took["map_array"].seconds, 1.5
    )
    compare("submit, 1,000 rows", took["sweep"].seconds, "sbatch loop", loop.seconds, 1 / 8)


def looking(cluster: Testbed) -> None:
    with scratch() as folder:
        write_sweep(folder, 1000)
        cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
        age(folder)
        took = medians(
            11,
            pandas=lambda: cost([sys.executable, "-c", "import pandas"], folder),
            status=lambda: cost([SWEEP, "status"], folder, cluster.env),
            tail=lambda: cost([SWEEP, "tail", "39"], folder, cluster.env),
            help=lambda: cost([SWEEP, "--help"], folder),
        )
        cluster.clear()
    pandas = took["pandas"].seconds
    compare("status, 1,000 rows", took["status"].seconds, "import pandas", pandas, 1)
    compare("tail of a 1 GB log", took["tail"].seconds, "import pandas", pandas, 0.5)
    compare("--help", took["help"].seconds, "import pandas", pandas, 0.5)


def age(folder: Path) -> None:
    """Give every row an attempt, as in mid-sweep: half in the state, half in the runners' files."""
    paths = Paths.of_sheet(folder / "s.csv")
    state = load_state(paths)
    assert state
    runs, now = [], time.time()
    for run in state.runs.values():
        assert run.job
        progress = Progress(1, 900, 5000, 2.5, 2.4, 2.6, 900, metrics={"tokens_per_second": 1e5})
        attempt = Attempt(1, run.job.token, "1_1", now - 60, now, ("node",), 2, progress=progress)
        AttemptFiles(paths, run.key).update(attempt)
        runs.append(
            replace(run, attempts=(attempt,), status=Status.RUNNING) if run.idx % 2 else run
        )
    save_state(paths, state.with_runs(runs))
    with attempt_log(folder / "logs/s", "idx_39-run1", 1).open("wb") as log:
        log.seek(1 << 30)
        log.write(b"step\n" * 1000)


def scaling(cluster: Testbed) -> None:
    def whole_sweep(rows: int) -> dict[str, Cost]:
        with scratch() as folder:
            write_sweep(folder, rows)
            keeper = [sys.executable, "-m", "orchestrator.keeper", str(folder / ".sweep/s")]
            spent = {"submit": cost([SWEEP, "submit", "s.csv"], folder, cluster.env)}
            assert queued(cluster) > rows
            spent |= medians(
                3,
                status=lambda: cost([SWEEP, "status"], folder, cluster.env),
                keeper=lambda: cost(keeper, folder, cluster.env),
            )
            cluster.clear()
        return spent

    small, large = whole_sweep(1000), whole_sweep(10_000)
    for name, spent in large.items():
        compare(f"{name}, 10,000 rows", spent.seconds, "1,000 rows", small[name].seconds, 12)
        bound(f"{name}, 10,000 rows", spent.megabytes, "MB", 300)


def main() -> None:
    # With the partition down, jobs are queued and none starts.
    with Testbed(min_job_age=2, extra_conf="MaxJobCount=100000") as cluster:
        cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
        for part in (submitting, looking, scaling):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(cluster)


if __name__ == "__main__":
    main()
