"""The commands and a keeper's pass, beside their peers on the Slurm testbed.

Without arguments it times `submit`, `status` and a pass. Name parts to run those instead, as in
`python -m benchmarks.commands counting scaling`, or say `all`.
"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from benchmarks.measure import SWEEP, Cost, bound, compare, cost, medians, scratch, traced
from orchestrator.backends.slurm.states import tasks_in
from orchestrator.model.attempt import Attempt, Progress
from orchestrator.model.state import State, Status
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.lock import locked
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

BRANCHES_AND_STAGES = """
[branch]
parent = "{{ parent }}"
step = "{{ branch_step }}"
same = []
[after.convert]
command = "python convert.py {{ run_dir }} --width {{ width }}"
[after.eval]
needs = "convert"
command = "python evaluate.py {{ run_dir }} --layers {{ layers }}"
"""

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

MEGATRON_LINE = (
    " iteration {step:8}/ 1000000 | consumed samples: {samples:12} | elapsed time per iteration "
    "(ms): 412.3 | learning rate: 3.000E-04 | global batch size:   256 | lm loss: {loss:.6E} | "
    "grad norm: 0.412 | number of skipped iterations:   0 | number of nan iterations:   0 |"
)


def write_sweep(folder: Path, rows: int) -> None:
    lines = (
        f"{2 + n % 30},{128 * (1 + n // 30 % 20)},{3e-4 + n * 1e-8:.4E},"
        f"{5000 + n},{2 << n % 4},3.00E+18,"
        for n in range(rows)
    )
    header = "layers,width,lr,iters,num_gpu,compute,notes"
    (folder / "s.csv").write_text("\n".join([header, *lines]) + "\n")
    (folder / "s.toml").write_text(CONFIG)


def write_tree(folder: Path, rows: int) -> None:
    """Every fourth row is a trunk, the next three branch from it, and each row has two stages."""
    write_sweep(folder, rows)
    header, *lines = (folder / "s.csv").read_text().splitlines()
    places = (f"r{n},r{n - n % 4},{1000 * (n % 4)}" if n % 4 else f"r{n},," for n in range(rows))
    lines = [f"{place},{line}" for place, line in zip(places, lines, strict=True)]
    (folder / "s.csv").write_text("\n".join([f"name,parent,branch_step,{header}", *lines]) + "\n")
    (folder / "s.toml").write_text(CONFIG + BRANCHES_AND_STAGES)


def stored(folder: Path) -> State:
    state = load_state(Paths.of_sheet(folder / "s.csv"))
    assert state
    return state


def queued(cluster: Testbed) -> int:
    arrays = cluster.run("env", "SLURM_BITSTR_LEN=0", "squeue", "-h", "-o", "%K").split()
    return sum(len(tasks_in(tasks)) or 1 for tasks in arrays)


def submitting(cluster: Testbed) -> None:
    def fresh(*command: str, **env: str) -> Cost:
        with scratch() as folder:
            write_sweep(folder, 1000)
            spent = cost(command, folder, cluster.env | env)
            assert queued(cluster) >= 1000
            cluster.clear()
        return spent

    took = medians(
        11,
        sweep=lambda: fresh(SWEEP, "submit", "s.csv"),
        map_array=lambda: fresh(sys.executable, "-c", MAP_ARRAY),
    )
    loop, ours = fresh(sys.executable, "-c", SBATCH_LOOP), took["sweep"].seconds
    compare("submit, 1,000 rows", ours, "map_array", took["map_array"].seconds, 1.3)
    compare("submit, 1,000 rows", ours, "sbatch loop", loop.seconds, 1 / 8)


def branching(cluster: Testbed) -> None:
    """Both sheets make 3,000 runs, so that the time to start weighs the same on each run."""

    def fresh(write: Callable[[Path, int], None], rows: int) -> Cost:
        with scratch() as folder:
            write(folder, rows)
            spent = cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
            assert len(stored(folder).runs) == 3000
            cluster.clear()
        return spent

    took = medians(5, tree=lambda: fresh(write_tree, 1000), flat=lambda: fresh(write_sweep, 3000))
    compare("submit, branches and stages", took["tree"].seconds, "flat", took["flat"].seconds, 1)


def looking(cluster: Testbed) -> None:
    with scratch() as folder:
        write_sweep(folder, 1000)
        cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
        age(folder)
        with attempt_log(folder / "logs/s", "idx_39-run1", 1).open("wb") as log:
            log.seek(1 << 30)
            log.write(b"step\n" * 1000)
        took = medians(
            11,
            pandas=lambda: cost([sys.executable, "-c", "import pandas"], folder),
            status=lambda: cost([SWEEP, "status"], folder, cluster.env),
            tail=lambda: cost([SWEEP, "tail", "39"], folder, cluster.env),
            help=lambda: cost([SWEEP, "--help"], folder),
        )
        cluster.clear()
    pandas = took["pandas"].seconds
    compare("status, 1,000 rows", took["status"].seconds, "import pandas", pandas, 0.4)
    compare("tail of a 1 GB log", took["tail"].seconds, "import pandas", pandas, 0.5)
    compare("--help", took["help"].seconds, "import pandas", pandas, 0.5)


def age(folder: Path) -> None:
    """Give every row an attempt, as in mid-sweep: half in the state, half in the runners' files."""
    paths, state = Paths.of_sheet(folder / "s.csv"), stored(folder)
    runs, now = [], time.time()
    for run in state.runs.values():
        assert run.job
        progress = Progress(1, 900, 5000, 2.5, 2.4, 2.6, 900, metrics={"tokens_per_second": 1e5})
        attempt = Attempt(1, run.job.token, "1_1", now - 60, now, ("node",), 2, progress=progress)
        AttemptFiles(paths, run.key).update(attempt)
        runs.append(
            replace(run, attempts=(attempt,), status=Status.RUNNING) if run.idx % 2 else run
        )
    with locked(paths.lock) as lease:
        save_state(paths, lease, state.with_runs(runs))


def passing(cluster: Testbed) -> None:
    """A keeper's pass that finds one more of 10,000 rows done, and writes that into the sheet."""

    def one_more_done() -> Cost:
        run, now = next(runs), time.time()
        assert run.job
        progress = Progress(1, 5000, 5000, 2.5, 2.4, 2.6, 5000)
        attempt = Attempt(1, run.job.token, "1_1", now - 60, now, progress=progress, ended=True)
        AttemptFiles(paths, run.key).update(attempt)
        return cost(keeper, folder, cluster.env)

    with scratch() as folder:
        write_sweep(folder, 10_000)
        cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
        paths, runs = Paths.of_sheet(folder / "s.csv"), iter(stored(folder).runs.values())
        keeper = [sys.executable, "-m", "orchestrator.keeper", str(paths.home)]
        took = medians(7, keeper=one_more_done)
        assert (folder / "s.csv").read_text().count(",done,") == 7
        cluster.clear()
    bound("a pass, 1 of 10,000 rows", took["keeper"].seconds, "s", 0.65)


def counting(cluster: Testbed) -> None:
    """System calls on the sweep's folder. Each is a round trip on a shared file system."""

    def calls(rows: int) -> dict[str, list[str]]:
        with scratch() as folder:
            write_sweep(folder, rows)
            cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
            age(folder)
            env = cluster.env | all_listed_as_running(folder)
            keeper = [sys.executable, "-m", "orchestrator.keeper", str(folder / ".sweep/s")]
            status = subprocess.check_output([SWEEP, "status", "--json"], cwd=folder, env=env)
            assert {row["status"] for row in json.loads(status)["rows"]} == {"running"}
            made = {
                "status": traced([SWEEP, "status"], folder, env),
                "keeper": traced(keeper, folder, env),
                "cancel all": traced([SWEEP, "cancel", "all"], folder, env),
            }
            cluster.clear()
        return made

    few, many = calls(100), calls(1000)
    for name in ("status", "keeper"):
        bound(f"{name}, a running row", (len(many[name]) - len(few[name])) / 900, "system calls", 5)
    bound("cancel all, 1,000 rows", many["cancel all"].count("fsync"), "fsyncs", 10)


def all_listed_as_running(folder: Path) -> dict[str, str]:
    """Variables under which squeue calls pending rows running. Four nodes cannot run 1,000."""
    squeue = folder / "bin/squeue"
    squeue.parent.mkdir()
    squeue.write_text(
        f'#!/bin/sh\n{shutil.which("squeue")} "$@" | sed "/keeper/!s/PENDING/RUNNING/"\n'
    )
    squeue.chmod(0o755)
    return {"PATH": f"{squeue.parent}:{os.environ['PATH']}"}


def exporting(cluster: Testbed) -> None:
    """`results --curves` of one run of a million steps, which is the hardest case for memory."""

    def write_log(line_of: Callable[..., str]) -> None:
        with attempt_log(folder / "logs/s", "idx_0-run1", 1).open("w") as log:
            for step in range(1, 1_000_001):
                print(line_of(step=step, samples=256 * step, loss=2 + 9 / step**0.3), file=log)

    def export(what: str, name: str, most_seconds: float) -> None:
        spent = cost([SWEEP, "results", "--curves", "-o", name], folder, cluster.env)
        bound(f"curves, {what}", spent.cpu_seconds, "s of CPU", most_seconds)
        bound(f"curves, {what}", spent.megabytes, "MB", 200)

    with scratch() as folder:
        write_sweep(folder, 1)
        cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
        age(folder)
        write_log(MEGATRON_LINE.format)
        export("Megatron to CSV", "curves.csv", 40)
        assert (folder / "curves.csv").read_bytes().count(b"\n") == 1_000_001
        write_log(lambda **figures: json.dumps(figures))
        export("JSON lines to CSV", "curves.csv", 20)
        export("JSON lines to XLSX", "curves.xlsx", 120)
        write_log(lambda **f: json.dumps(f | {f"norm_{n}": n / 7 for n in range(50)}))
        export("50 metrics to CSV", "curves.csv", 200)
        cluster.clear()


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
    compileall.compile_dir(Path(__file__).parents[1] / "orchestrator", quiet=1)
    # With the partition down, jobs are queued and none starts.
    with Testbed(min_job_age=2, extra_conf="MaxJobCount=100000") as cluster:
        cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
        usual = (submitting, looking, branching, passing)
        asked = sys.argv[1:] or [part.__name__ for part in usual]
        for part in (*usual, counting, scaling, exporting):
            if part.__name__ in asked or "all" in asked:
                part(cluster)


if __name__ == "__main__":
    main()
