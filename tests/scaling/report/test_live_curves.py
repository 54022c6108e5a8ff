import math
from types import SimpleNamespace

import numpy as np

from orchestrator.model.curve import BriefCurve
from orchestrator.model.state import Status
from orchestrator.results.view import RowStatus
from orchestrator.scaling.report.live_curves import LiveCurves
from orchestrator.store.curves import save_curve
from orchestrator.store.paths import Paths


def training(curves, step, attempts=1):
    """The steps of the one row's curve, once its status has this step."""
    row = RowStatus(0, Status.RUNNING, None, attempts, step=step, total_steps=1e5, train_loss=2.0)
    entry = SimpleNamespace(idx=0, run=SimpleNamespace(key="run"), row=True, report=row)
    [(_, points)] = curves.update([entry], None)
    return points[~np.isnan(points[:, 1]), 0].tolist()


def test_a_curve_grows_by_its_status_and_is_read_again_after_a_gap_or_a_restart(tmp_path):
    paths = Paths.of_sheet(tmp_path / "s.csv")

    def save(*steps):
        save_curve(paths, "run", BriefCurve(100_000, train=[(step, math.e) for step in steps]))

    curves = LiveCurves(paths)
    save(500)
    assert training(curves, 1100) == [500, 1100]
    save(500, 1500)
    assert training(curves, 2100) == [500, 1100, 2100]
    save(500, 1500, 2500, 3500, 4500)
    assert training(curves, 5100) == [500, 1500, 2500, 3500, 4500, 5100]
    save(500, 1500, 2500)
    assert training(curves, 3100, attempts=2) == [500, 1500, 2500, 3100]
    for step in range(3200, 100_001, 100):
        steps = training(curves, step, attempts=2)
    assert (steps[0], steps[-1], steps) == (500, 100_000, sorted(steps)) and len(steps) < 900
