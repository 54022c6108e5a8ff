"""How `results`, write-back and a pass with `[prune]` grow, at ten times the usual size.

The figures are CPU times, less that of a sweep of one row, which is mostly imports. So a ratio of
10 is linear. Name parts to run only those: `python -m benchmarks.tables pruning`.
"""

import compileall
import random
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.measure import SWEEP, compare, cost, scratch
from orchestrator.model.attempt import REQUEUED, Attempt, Progress
from orchestrator.model.curve import BriefCurve
from orchestrator.model.state import Run, Status
from orchestrator.store.curves import save_curve
from orchestrator.store.lock import locked
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state, save_state
from tests.testbed import Testbed

ROUNDS, MOST = 3, 14
RESULTS = {
    "results": [],
    "results --json": ["--json"],
    "results -o .csv": ["-o", "out.csv"],
    "results -o .tex": ["-o", "out.tex"],
    "results --by": ["--by", "lr"],
}
Times = dict[str, float]


def submit(folder: Path, sheet: list[str], config: str, env: Mapping[str, str]) -> Paths:
    (folder / "s.csv").write_text("\n".join(sheet) + "\n")
    (folder / "s.toml").write_text('command = "train {{ lr }} {{ seed }}"\n' + config)
    cost([SWEEP, "submit", "s.csv"], folder, env)
    return Paths.of_sheet(folder / "s.csv")


def change_runs(paths: Paths, change: Callable[[Run], Run]) -> None:
    with locked(paths.lock) as lease:
        state = load_state(paths)
        assert state
        save_state(paths, lease, state.with_runs(map(change, list(state.runs.values()))))


def quickest(command: list[str], folder: Path, env: Mapping[str, str]) -> float:
    return min(cost(command, folder, env).cpu_seconds for _ in range(ROUNDS))


def wide(cluster: Testbed, rows: int, *, scores: int = 0, settings: int = 0) -> Times:
    """Finished rows in threes of one rate. Each has a stage with so many scores."""
    chance, now = random.Random(0), time.time()

    def finished(run: Run) -> Run:
        progress = Progress(1, 100, 100, chance.uniform(2, 3), 2, chance.uniform(2, 3), 100)
        if run.stage:
            progress = Progress(metrics={f"task{n}/acc": chance.random() for n in range(scores)})
        attempt = Attempt(1, "token", "1", now - 60, now, progress=progress, ended=True)
        return replace(run, attempts=(attempt,), status=Status.DONE, fault=None, job=None)

    header = ",".join(["lr", "seed", *(f"setting_{n}" for n in range(settings))])
    lines = (
        ",".join(map(str, [1 + n // 3, n % 3, *(chance.randrange(9) for _ in range(settings))]))
        for n in range(rows)
    )
    with scratch() as folder:
        config = 'write_back = ["*"]\nafter.eval.command = "true"\n'
        paths = submit(folder, [header, *lines], config, cluster.env)
        cost([SWEEP, "cancel", "all"], folder, cluster.env)
        cluster.clear()
        change_runs(paths, finished)
        sheet, firsts = (folder / "s.csv").read_bytes(), []
        for _ in range(ROUNDS):
            (folder / "s.csv").write_bytes(sheet)
            firsts.append(cost([SWEEP, "results", "--rows", "0"], folder, cluster.env).cpu_seconds)
        assert scores == 0 or b"eval_task0_acc" in (folder / "s.csv").read_bytes()
        return {"write-back": min(firsts)} | {
            name: quickest([SWEEP, "results", *flags], folder, cluster.env)
            for name, flags in RESULTS.items()
        }


def one_group(cluster: Testbed, rows: int, seeds: int = 1) -> Times:
    """Rows that are half done. Higher rates trail, so none is stopped and each pass judges all."""

    def halfway(run: Run) -> Run:
        assert run.job
        level, now = 3 + run.idx // seeds / rows, time.time()
        losses = [(float(step), level + 1 / step) for step in range(10, 510, 10)]
        (paths.attempts / run.key).mkdir(parents=True, exist_ok=True)
        save_curve(paths, run.key, BriefCurve(1000, 0, losses, losses))
        progress = Progress(1, 500, 1000, level, level, level, 500)
        attempt = Attempt(1, run.job.token, "1_1", now - 60, now, progress=progress)
        return replace(run, attempts=(replace(attempt.closed(REQUEUED), requeued=True),))

    with scratch() as folder:
        sheet = ["lr,seed", *(f"{1 + n // seeds},{n % seeds}" for n in range(rows))]
        paths = submit(folder, sheet, 'prune.over = "lr"\n', cluster.env)
        change_runs(paths, halfway)
        keeper = [sys.executable, "-m", "orchestrator.keeper", str(folder / ".sweep/s")]
        spent = quickest(keeper, folder, cluster.env)
        state = load_state(paths)
        assert state and all(run.contest and run.active for run in state.runs.values())
        cluster.clear()
    return {"a pass": spent}


def show(what: str, base: Times, usual: Times, large: Times) -> None:
    for name, fixed in base.items():
        compare(f"{name}, {what}", large[name] - fixed, "a tenth", usual[name] - fixed, MOST)


def columns(cluster: Testbed) -> None:
    timed, base = partial(wide, cluster, 100), wide(cluster, 1)
    show("9,000 scores", base, timed(scores=900), timed(scores=9000))
    timed = partial(wide, cluster, 1000)  # 100 rows of 90 columns cost less than the noise.
    show("900 columns", base, timed(settings=90), timed(settings=900))


def pruning(cluster: Testbed) -> None:
    timed, base = partial(one_group, cluster), one_group(cluster, 1)
    show("10,000 rates", base, timed(1000), timed(10_000))
    show("2 × 5,000 seeds", base, timed(1000, 500), timed(10_000, 5000))


def main() -> None:
    compileall.compile_dir(Path(__file__).parents[1] / "orchestrator", quiet=1)
    with Testbed(min_job_age=2, extra_conf="MaxJobCount=100000") as cluster:
        cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
        for part in (columns, pruning):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(cluster)


if __name__ == "__main__":
    main()
