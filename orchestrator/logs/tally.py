"""Adds up an attempt's reports to its progress."""

import math
from collections.abc import Callable

from orchestrator.logs.divergence import Divergence
from orchestrator.logs.report import STANDARD, Figures, Report
from orchestrator.records.progress import Progress

MOST_METRICS = 50  # Each becomes a column of the sheet.
_LONGEST_NAME = 100
_MOST_SHARDS = 1 << 14

# Called with a step, "train_loss" or "val_loss", and the loss.
OnLoss = Callable[[int, str, float | None], None]


class Tally:
    """The latest of each figure, whichever format gave it."""

    def __init__(self, earlier: Progress | None, on_loss: OnLoss | None) -> None:
        self.divergence = Divergence(earlier)
        self.first_step: int | None = None
        self.step: int | None = None
        self.total_steps: int | None = None
        self._on_loss = on_loss
        self._stride: int | None = None  # The most steps between two reports.
        self._train_loss: float | None = None
        self._val_loss: float | None = None
        self._val_step: int | None = None
        self._finished = self._cut_short = False
        self._evaluated_last = False
        self._metrics: Figures = {}
        self._shards: Figures = {}

    @property
    def progress(self) -> Progress:
        shards = {"params": sum(self._shards.values())} if self._shards else {}
        return Progress(
            first_step=self.first_step,
            step=self.step,
            total_steps=self.total_steps,
            train_loss=self._train_loss,
            best_loss=self.divergence.best,
            val_loss=self._val_loss,
            val_step=self._val_step,
            finished=self._finished,
            evaluated_last=self._evaluated_last,
            metrics=shards | self._metrics,
        )

    def add(self, report: Report, offset: int) -> bool:
        """Takes in a report, and says whether it shows that training went on."""
        figures, before, was_finished = report.figures, self.step, self._finished
        if (total := _count(figures.get("total_steps"))) and total != self.total_steps:
            self._retarget(total)
        if (step := _count(figures.get("step"))) is not None and step != before:
            self._move(step)
        stepped = self.step != before or (step is None and "train_loss" in figures)
        if "train_loss" in figures:
            self._add_train_loss(figures["train_loss"], offset)
        self._cut_short = report.cut_short or (self._cut_short and not stepped)
        if report.finished and not self._cut_short:
            self._finish()
        if "val_loss" in figures:
            self._add_val_loss(figures["val_loss"], _count(figures.get("val_step")), report)
        self._add_metrics(figures)
        if report.shards and len(self._shards) < _MOST_SHARDS:
            self._shards.update(item for item in report.shards.items() if _count(item[1]))
        return stepped or (self._finished and not was_finished)

    def _retarget(self, total: int) -> None:
        if self._finished and self.total_steps is not None:
            self._begin_again()
            self.step = None
        self.total_steps = total

    def _move(self, step: int) -> None:
        if self.first_step is None:
            self.first_step = step
        elif self.step is not None and step <= self.first_step:
            self._begin_again()
        elif self._finished:
            return  # The last rank's last line can arrive after rank 0's end marker.
        if self.step is not None:
            self._stride = max(self._stride or 0, step - self.step)
        self.step = step

    def _begin_again(self) -> None:
        """The script went on to a second training, which the first's end says nothing about."""
        self._finished = self._evaluated_last = False
        self.divergence = Divergence()

    def _finish(self) -> None:
        self._finished = True
        if self.total_steps is None:
            return
        # A longer gap than between log lines means another limit ended it, such as --train-tokens.
        if self.step is None or not self._stride or self.total_steps - self.step <= self._stride:
            self.step = self.total_steps

    def _add_train_loss(self, loss: float, offset: int) -> None:
        self._train_loss = loss if math.isfinite(loss) else None
        self.divergence.add(loss, self.step, offset)
        if self._on_loss and self.step is not None:
            self._on_loss(self.step, "train_loss", self._train_loss)

    def _add_val_loss(self, loss: float, step: int | None, report: Report) -> None:
        if report.evaluated_last:
            self._evaluated_last = True
            if step is not None and (self._finished or step == self.total_steps):
                self.step, self._finished = step, True
        self._val_loss = loss if math.isfinite(loss) else None
        self._val_step = self.step if step is None else step
        if self._on_loss and self._val_step is not None:
            self._on_loss(self._val_step, "val_loss", self._val_loss)

    def _add_metrics(self, figures: Figures) -> None:
        metrics = self._metrics
        for name, value in figures.items():
            if name in STANDARD:
                continue
            if not math.isfinite(value):
                metrics.pop(name, None)
            elif name in metrics or (len(metrics) < MOST_METRICS and len(name) <= _LONGEST_NAME):
                metrics[name] = value


def _count(value: float | None) -> int | None:
    """The value, if it can be a number of steps."""
    return int(value) if value is not None and 0 <= value < 2**53 and not value % 1 else None
