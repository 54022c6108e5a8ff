"""Tells a loss that blew up and stayed up from a spike, and from noise."""

import math
from collections import deque

from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.model.settings import DivergenceRule

# A loss is high when it exceeds the best level by all three of these.
_MARGIN = 1.0
_SHARE_OF_BEST = 0.5
_JITTERS = 6  # The jitter is the usual change in the loss between two reports.

# The loss has stayed high once it has been so for this many reports and this share of the steps.
_REPORTS = 5
_SHARE_OF_STEPS = 0.01

_JITTER_MEMORY = 20  # The jitter is a moving average over about this many reports.

_IF_INTENDED = (
    '. If that is intended, set [logs] divergence = "nan" and run `sweep results --reparse`'
)


class Divergence:
    """Judges the training losses of one attempt. A loss that comes back clears the verdict."""

    def __init__(self, rule: DivergenceRule, earlier: Progress | None = None) -> None:
        self.rule = rule
        self.best: float | None = None  # The lowest median of a few reports in a row.
        self.fault: Fault | None = None
        self._earlier = earlier
        self._recent: deque[float] = deque(maxlen=_REPORTS)
        self._jitter = 0.0
        self._high_reports = 0
        self._high_since: int | None = None

    def add(self, loss: float, step: int | None, offset: int) -> None:
        self._inherit_best(step)
        if not math.isfinite(loss):
            self._diverge(f"The loss became {'NaN' if math.isnan(loss) else loss}", step, offset)
            return
        if self._is_high(loss):
            self._high_reports += 1
            self._high_since = self._high_since or step
            if self.rule == "rise" and self._has_lasted(step):
                message = f"The loss rose from {self.best:.4g} to {loss:.4g} and stayed up"
                self._diverge(message, step, offset, _IF_INTENDED)
            self._recent.append(loss)
        else:
            self._add_normal_loss(loss)

    def _inherit_best(self, step: int | None) -> None:
        """Adopts the previous attempt's best loss, but only once this one has passed its step.

        An attempt that restarts from an old checkpoint, or from none, rightly starts higher.
        """
        earlier = self._earlier
        if earlier and earlier.best_loss is not None and (step or 0) > (earlier.step or 0):
            self._lower_best(earlier.best_loss)
            self._earlier = None

    def _is_high(self, loss: float) -> bool:
        if self.best is None or self.best <= 0:
            return False
        return loss - self.best > max(_MARGIN, _SHARE_OF_BEST * self.best, _JITTERS * self._jitter)

    def _has_lasted(self, step: int | None) -> bool:
        if self._high_reports < _REPORTS:
            return False
        return not step or not self._high_since or step - self._high_since >= _SHARE_OF_STEPS * step

    def _add_normal_loss(self, loss: float) -> None:
        self.fault, self._high_reports, self._high_since = None, 0, None
        recent = self._recent
        if recent:
            self._jitter += (abs(loss - recent[-1]) - self._jitter) / _JITTER_MEMORY
        recent.append(loss)
        if self.best is None or loss < self.best:
            self._lower_best(sorted(recent)[len(recent) // 2])

    def _lower_best(self, level: float) -> None:
        self.best = level if self.best is None else min(self.best, level)

    def _diverge(self, what: str, step: int | None, offset: int, advice: str = "") -> None:
        where = "" if step is None else f" at step {step}"
        self.fault = self.fault or Fault(Reason.DIVERGED, f"{what}{where}{advice}", offset)
