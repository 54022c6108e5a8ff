"""What one-GPU rows are billed on a partition that gives only whole nodes, by Slurm's accounts."""

import json
import os
import random
import subprocess
import time

from benchmarks.measure import STAND_IN, SWEEP, bound, cost, scratch
from tests.testbed import Testbed

ROWS = 200
ROWS_UNPACKED = 8  # Each has a node to itself, so 200 would take an hour and show the same ratio.
SECONDS = range(20, 101)
GPUS_OF_A_NODE = 8
CONFIG = f"""command = '{STAND_IN} --steps {{{{ steps }}}} --pace 1 --n {{{{ n }}}}'
[resources]
gpus = 1
partition = "whole"
time = "5m"
[slurm]
keeper_partition = "main"
"""


def bill(cluster: Testbed, rows: int, config: str) -> tuple[float, float, float]:
    """The GPU-hours that the rows used, that sacct bills, and that `sweep` says are billed."""
    lengths = random.Random(1).choices(SECONDS, k=rows)
    with scratch() as folder:
        lines = (f"{n},{seconds}\n" for n, seconds in enumerate(lengths))
        (folder / "s.csv").write_text("n,steps\n" + "".join(lines))
        (folder / "s.toml").write_text(config)
        cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
        while cluster.jobs():
            time.sleep(5)
        time.sleep(10)  # Accounting hears of a job's end a little later.
        env = os.environ | cluster.env
        status = json.loads(
            subprocess.check_output([SWEEP, "status", "--json"], cwd=folder, env=env)
        )
        assert [row["status"] for row in status["rows"]] == ["done"] * rows
    elapsed = cluster.run("sacct", "-XnP", "-r", "whole", "-S", "now-1days", "-o", "ElapsedRaw")
    billed = GPUS_OF_A_NODE * sum(map(int, elapsed.split())) / 3600
    return status["spend"]["spent"], billed, status["spend"]["billed"]


def main() -> None:
    with Testbed() as cluster:
        used, billed, reported = bill(cluster, ROWS, CONFIG)
    bound(f"{ROWS} packed rows, billed", billed / used, "times what they used", 1.15)
    bound("spend.billed, off sacct by", 100 * abs(reported / billed - 1), "%", 1)
    with Testbed() as cluster:
        used, billed, _ = bill(cluster, ROWS_UNPACKED, CONFIG + "pack = false\n")
    print(f"{'with pack = false, billed':30} {billed / used:.3g} times what they used")


if __name__ == "__main__":
    main()
