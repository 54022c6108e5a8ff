"""Recording a run's brief curve while its attempt goes on."""

from contextlib import suppress
from itertools import groupby

from orchestrator.model.attempt import latest_progress
from orchestrator.model.curve import PARTS, BriefCurve, Series
from orchestrator.runner.claim import Claim
from orchestrator.runner.watcher import Watcher
from orchestrator.store.curves import load_curve, save_curve
from orchestrator.trainer_logs.curves import Curve


class CurveRecorder:
    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._logged = Curve()
        self._earlier = load_curve(claim.paths, claim.task.key) if claim.earlier else None
        self._total = latest_progress(claim.earlier).total_steps or claim.script.last_step
        self._saved_at: tuple[int, int] | None = None

    def on_loss(self, step: int, name: str, loss: float | None) -> None:
        self._logged.add(self._claim.attempt.number, step, name, loss)

    def save(self, watcher: Watcher, *, ended: bool = False) -> None:
        """Write the curve, if training or validation has reached another part of the run."""
        progress, point = watcher.progress, self._claim.task.branch
        total, step = progress.total_steps or self._total, progress.step
        if not (total and step):
            return
        start = (point and point.pinned) or 0
        if not start <= min(total - 1, (progress.first_step or 0) + 1):  # Its steps restart at 0.
            start = 0

        def part(step: float) -> int:
            return int((step - start - 1) * PARTS // (total - start))

        reached = part(step), part(progress.val_step or 0)
        if reached == self._saved_at and not ended:
            return
        train, val = self._losses(watcher)
        parts = [list(points) for _, points in groupby(train, lambda each: part(each[0]))]
        # The mean of a part that has only just begun would be noisier than the others.
        train = [_mean(points) for points in parts if ended or part(points[0][0]) < reached[0]]
        val = list({part(at): (at, loss) for at, loss in val}.values())
        if earlier := self._earlier:
            # Losses from steps that are being trained again belong to weights that were lost.
            resumed = progress.first_step or 0
            train, val = _joined(earlier.train, train, resumed), _joined(earlier.val, val, resumed)
        with suppress(OSError):  # A full disk must not stop training.
            curve = BriefCurve(total, start, val, train)
            save_curve(self._claim.paths, self._claim.task.key, curve)
            self._saved_at = reached

    def _losses(self, watcher: Watcher) -> tuple[Series, Series]:
        """This attempt's training and validation losses: the log's, or else the metric files'."""
        filed = watcher.metric_files.curve() if watcher.metric_files else Curve()
        (train, val), (filed_train, filed_val) = _split(self._logged), _split(filed)
        return train or filed_train, val or filed_val


def _split(curve: Curve) -> tuple[Series, Series]:
    train: Series = [(step, loss) for step, _, loss, _ in curve if loss is not None]
    return train, [(step, loss) for step, _, _, loss in curve if loss is not None]


def _mean(points: Series) -> tuple[float, float]:
    step, loss = (sum(column) / len(points) for column in zip(*points, strict=True))
    return round(step, 1), float(f"{loss:.6g}")


def _joined(earlier: Series, later: Series, resumed: int) -> Series:
    until = min(resumed, later[0][0]) if later else resumed
    return [point for point in earlier if point[0] < until] + later
