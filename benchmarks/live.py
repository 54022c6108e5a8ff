"""What one look of a live page costs beside one pass of `watch`, with 1,000 running rows.

A live page never has more looks than `watch` has passes, which a test of policy/looks.py shows.
"""

import os
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.commands import age, all_listed_as_running, write_sweep
from benchmarks.measure import SWEEP, bound, compare, cost, scratch
from orchestrator import Sweep
from orchestrator.cli.status import status_screen
from orchestrator.commands.live import LiveFeed
from orchestrator.model.curve import BriefCurve
from orchestrator.model.live import LiveRequest
from orchestrator.policy.looks import seconds_between_passes
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.curves import save_curve
from orchestrator.store.paths import Paths
from tests.testbed import Testbed

ROWS, ROUNDS = 1000, 5
FILES, COMMANDS = "files opened or listed", "Slurm commands"
KINDS = dict.fromkeys(["open", "os.listdir", "os.scandir"], FILES) | {"subprocess.Popen": COMMANDS}


def train_on(paths: Paths, step: int) -> None:
    """Every row gets to this step of its 5,000."""
    for idx in range(ROWS):
        files = AttemptFiles(paths, key := f"idx_{idx}-run1")
        [attempt] = files.read()
        progress = replace(attempt.progress, step=step, train_loss=2 + 9 / step**0.3)
        files.update(replace(attempt, progress=progress, updated=time.time()))
        losses = [(at + 0.5, 2 + 9 / at**0.3 + idx / 1e4) for at in range(25, step - 25, 50)]
        save_curve(paths, key, BriefCurve(5000, train=losses))


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(folder: Path) -> None:
    sweep, counts, sizes = Sweep(folder / "s.csv"), Counter[str](), []

    def count(event: str, arguments: tuple[Any, ...]) -> None:
        if event in KINDS and (KINDS[event] == COMMANDS or str(folder) in str(arguments[0])):
            counts[KINDS[event]] += 1

    def spent(action: Callable[[], object]) -> dict[str, float]:
        counts.clear()
        began = cpu_seconds()
        action()
        return {"CPU": cpu_seconds() - began, FILES: counts[FILES], COMMANDS: counts[COMMANDS]}

    def look() -> None:
        sizes.append(len(feed(LiveRequest("update")).gzipped))

    sys.addaudithook(count)
    train_on(sweep.paths, 4000)
    assert {row.status for row in sweep.step().rows} == {"running"}
    feed, ours, theirs = LiveFeed(sweep.paths, sweep.sheet, {}), [], []
    began = time.monotonic()
    for step in range(4010, 4010 + 10 * ROUNDS, 10):
        train_on(sweep.paths, step)
        time.sleep(2 * seconds_between_passes(True, time.monotonic() - began))  # A look is due.
        ours.append(spent(look))
        theirs.append(spent(lambda: status_screen(sweep.step(), 80, 24, bars=True)))
    live, watch = (
        {k: statistics.median(e[k] for e in all_) for k in ours[0]} for all_ in (ours, theirs)
    )
    assert live[COMMANDS]
    compare("a live look, CPU", live["CPU"], "watch", watch["CPU"], 1)
    bound("a look every 20 s", 100 * live["CPU"] / 20, "% of a processor", 5)
    for kind in (FILES, COMMANDS):
        bound("a live look", live[kind], kind, watch[kind])
    bound("a live update", max(sizes) / 1e6, "MB", 1)


def main() -> None:
    with Testbed(extra_conf="MaxJobCount=100000") as cluster, scratch() as folder:
        cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
        write_sweep(folder, ROWS)
        cost([SWEEP, "submit", "s.csv"], folder, cluster.env)
        age(folder)
        os.environ.update(cluster.env)
        os.environ.update(all_listed_as_running(folder))
        measure(folder)


if __name__ == "__main__":
    main()
