"""The report of 1,000 rows of 1,000 steps: making it, and using it.

Also that of a sweep whose stage gives each row 1,200 scores.
"""

import json
import math
import random
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from benchmarks.commands import MEGATRON_LINE
from benchmarks.measure import SWEEP, bound, compare, cost, scratch
from orchestrator.model.attempt import Attempt, Progress
from orchestrator.model.state import Status
from orchestrator.store.lock import locked
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.store.state_file import load_state, save_state

ROWS = STEPS = 1000
SCORES = 1200
FORMATS: dict[str, Callable[..., str]] = {
    "JSON lines": lambda step, samples, loss: json.dumps({"step": step, "loss": loss}),
    "Megatron": MEGATRON_LINE.format,
}


def write_finished_sweep(folder: Path, rows: int, scores: int = 0) -> list[float]:
    """Ten sizes, twenty lengths and five rates, in 60 columns. Returns each row's final loss."""
    runs = [(1e7 * 1.7 ** (n % 10), 1e9 * 1.3 ** (n // 10 % 20), n // 200) for n in range(rows)]
    header = ["params", "tokens", "lr", *(f"setting_{n}" for n in range(57))]
    settings = ",".join(f"value {n}" if n % 3 else str(n * 64) for n in range(57))
    lines = (f"{n:.0f},{d:.0f},{1e-4 * 2**rate:g},{settings}" for n, d, rate in runs)
    (folder / "s.csv").write_text("\n".join([",".join(header), *lines]) + "\n")
    config = 'command = "train {{ params }} {{ tokens }} {{ lr }}"\nbackend = "local"\n'
    stage = 'after.eval.command = "evaluate"\n' if scores else ""
    (folder / "s.toml").write_text(f"{config}local.jobs = 1\n{stage}")
    chance = random.Random(0)
    losses = [
        (1.7 + 400 / n**0.34 + 410 / d**0.28)
        * math.exp(0.01 * (rate - 2) ** 2 + chance.gauss(0, 0.003))
        for n, d, rate in runs
    ]
    cost([SWEEP, "submit", "s.csv"], folder)
    cost([SWEEP, "cancel", "all"], folder)
    paths = Paths.of_sheet(folder / "s.csv")
    state, began = load_state(paths), time.time() - 1e6
    assert state
    done = []
    for run in state.runs.values():
        start, loss = began + 600 * run.idx, losses[run.idx]
        progress = Progress(1, STEPS, STEPS, loss, loss, loss, STEPS)
        if run.stage:
            progress = Progress(metrics={f"task{n}_acc": chance.random() for n in range(scores)})
        attempt = Attempt(
            1, "token", "1", start, start + 9000, gpus=8, progress=progress, ended=True
        )
        done.append(replace(run, attempts=(attempt,), status=Status.DONE, fault=None, job=None))
    with locked(paths.lock) as lease:  # The keeper may still be making its last pass.
        save_state(paths, lease, state.with_runs(done))
    return losses


def write_logs(folder: Path, losses: list[float], line_of: Callable[..., str]) -> None:
    chance = random.Random(0)
    for idx, final in enumerate(losses):
        curve = (final + 8 / n**0.5 - 0.25 + chance.gauss(0, 0.02) for n in range(1, STEPS + 1))
        lines = (line_of(step=n, samples=256 * n, loss=loss) for n, loss in enumerate(curve, 1))
        attempt_log(folder / "logs/s", f"idx_{idx}-run1", 1).write_text("\n".join(lines) + "\n")


def using(what: str, path: Path) -> None:
    def seconds(action: Callable[[], object]) -> float:
        began = time.perf_counter()
        action()
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - began

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        opening = seconds(partial(page.goto, path.as_uri()))
        opening += seconds(page.locator(".drawn").wait_for)
        painted = page.evaluate("performance.getEntriesByType('paint').at(-1).startTime")
        bound(what, path.stat().st_size / 1e6, "MB", 5)
        bound(f"{what}, first screen", painted / 1000, "s", 1)
        bound(f"{what}, every chart", opening, "s", 5)
        bound(f"{what}, sorting", seconds(page.locator("#rows th").nth(2).click), "s", 1)
        filtering = seconds(partial(page.fill, "#filter input", "val_loss < 3"))
        bound(f"{what}, a filter", filtering, "s", 1)


def main() -> None:
    with scratch() as folder:
        losses, page = write_finished_sweep(folder, ROWS), folder / "s-report.html"
        for name, line_of in FORMATS.items():
            write_logs(folder, losses, line_of)
            pandas = cost([sys.executable, "-c", "import pandas"], folder)
            made = cost([SWEEP, "report"], folder)
            assert 'id="loss-curves"' in page.read_text()
            compare(f"report, {name}", made.seconds, "import pandas", pandas.seconds, 20)
            bound(f"report, {name}", made.megabytes, "MB", 300)
        using("page", page)
    for rows in (ROWS // 10, ROWS):
        with scratch() as folder:
            write_logs(folder, write_finished_sweep(folder, rows, SCORES), FORMATS["JSON lines"])
            bound(f"{rows} scored rows, making", cost([SWEEP, "report"], folder).seconds, "s", 20)
            assert 'id="score-eval_task0_acc"' in (folder / "s-report.html").read_text()
            using(f"{rows} scored rows", folder / "s-report.html")


if __name__ == "__main__":
    main()
