"""Where training ends, when the log's last step is not training's last step.

An evaluation may count steps of its own after it, and nanotron may end between two log lines.
"""

from orchestrator.logs.report import Figures, Report

_COUNTERS = frozenset({"step", "total_steps"})


class Evaluation:
    """Tells the steps that an evaluation counts from those of training.

    A step that goes back starts an evaluation, unless its line is like training's: it has a
    training loss or, if training reports none, it has only figures that training has too.
    """

    def __init__(self) -> None:
        self.running = False
        self._training_names: set[str] = set()
        self._names: set[str] = set()  # Those of the evaluation's latest line.
        self._step = self._total = 0
        self._counts_from_zero = False

    @property
    def shortfall(self) -> tuple[int, int] | None:
        """Its step and target if it is short of one, since it may be a training with no loss."""
        short = self.running and self._step + self._counts_from_zero < self._total
        return (self._step, self._total) if short else None

    def claims(self, figures: Figures, went_back: bool, training_ended: bool) -> bool:
        """Whether the step among these figures is an evaluation's."""
        goes_on = self.running and (training_ended or figures.keys() == self._names)
        if not (went_back or goes_on) or self._is_like_training(figures):
            self.running, self._total, self._counts_from_zero = False, 0, False
            if "train_loss" not in self._training_names:
                self._training_names.update(figures)
            return False
        self.running, self._names = True, set(figures)
        return True

    def count(self, step: int, total: int | None) -> None:
        self._counts_from_zero |= step == 0
        # A line of scores that follows the loop, with a step and no target, is not the loop's.
        if total or step > self._step:
            self._step, self._total = step, total or self._total

    def _is_like_training(self, figures: Figures) -> bool:
        names = self._training_names
        return "train_loss" in figures or (
            "train_loss" not in names and figures.keys() <= names | _COUNTERS
        )


class LogInterval:
    """nanotron logs the steps 1, 1 + n, 1 + 2n and so on, and prints nothing when it ends."""

    def __init__(self) -> None:
        self._stated: int | None = None
        self._measured: int | None = None
        self._step: int | None = None
        self._cut_short = False

    def add(self, report: Report) -> None:
        self._stated = report.log_interval or self._stated
        self._cut_short |= report.cut_short
        if (step := report.interval_from) is not None:
            # After a resume the first gap may be short, which cannot make a run done too early.
            if self._step is not None and step > self._step:
                self._measured = step - self._step
            self._step = step

    def no_line_is_due(self, total: int) -> bool:
        """Whether a run that reached `total` would have logged nothing more."""
        if self._step is None or self._cut_short:
            return False
        if self._stated:
            return self._step + self._stated - (self._step - 1) % self._stated > total
        return self._measured is not None and self._step + self._measured > total
