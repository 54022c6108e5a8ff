"""Times the fit against the method of Hoffmann et al. (2022): L-BFGS from 4,500 starts.

python -m benchmarks.fit [TABLE] [--drop-worst K]
"""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from scipy.optimize import minimize

from orchestrator.scaling import fit
from orchestrator.scaling.descent import HUBER_DELTA
from orchestrator.scaling.law import Floats, solve
from orchestrator.scaling.runs import Runs

_DATA = Path(os.environ.get("SWEEP_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

# The paper's grid of log E, log A, log B, α and β.
_LOG_SCALES, _EXPONENTS = np.linspace(0, 25, 6), np.linspace(0, 2, 5)
_STARTS = np.linspace(-1, 1, 5), _LOG_SCALES, _LOG_SCALES, _EXPONENTS, _EXPONENTS


def papers_fit(runs: Runs) -> float:
    """The lowest objective from any start. It is given exact gradients, to be at its quickest."""
    log_n, log_d, log_loss = np.log([runs.params, runs.tokens, runs.loss])

    def objective(point: Floats) -> tuple[float, Floats]:
        e, a, b, alpha, beta = point
        size, data = a - alpha * log_n, b - beta * log_d
        predicted = np.logaddexp(e, np.logaddexp(size, data))
        miss = predicted - log_loss
        pull = np.clip(miss, -HUBER_DELTA, HUBER_DELTA)
        by_e, by_a, by_b = (pull * np.exp(term - predicted) for term in (e, size, data))
        gradient = [by_e.sum(), by_a.sum(), by_b.sum(), -by_a @ log_n, -by_b @ log_d]
        return pull @ (miss - pull / 2), np.array(gradient)

    return min(
        float(minimize(objective, np.array(start), jac=True, method="L-BFGS-B").fun)
        for start in itertools.product(*_STARTS)
    )


def timed(method: Callable[[], float]) -> tuple[float, float]:
    began = time.process_time()
    objective = method()
    return time.process_time() - began, objective


@click.command(help=__doc__)
@click.argument("table", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--drop-worst", default=5, show_default=True)
def main(table: Path | None, drop_worst: int) -> None:
    table = table or _DATA / "tables" / "epoch_chinchilla.csv"
    runs = fit(table, drop_worst=drop_worst).runs
    timings = {
        "4,500 starts of L-BFGS": timed(lambda: papers_fit(runs)),
        "point fit": timed(lambda: solve(runs.params, runs.tokens, runs.loss).objective),
        "whole fit, with intervals": timed(lambda: fit(table, drop_worst=drop_worst).objective),
    }
    baseline, _ = next(iter(timings.values()))
    print(f"{table.name}, {len(runs)} runs")
    print(f"{'method':<28}{'CPU s':>8}{'faster':>9}{'objective':>16}")
    for name, (seconds, objective) in timings.items():
        print(f"{name:<28}{seconds:>8.3f}{baseline / seconds:>8.0f}×{objective:>16.11f}")


if __name__ == "__main__":
    main()
