"""Adds up the reports of an attempt's log lines to its progress."""

import math
from collections.abc import Callable
from itertools import pairwise

from orchestrator.model.attempt import FIRST_GAPS, Progress
from orchestrator.model.settings import DivergenceRule
from orchestrator.policy.divergence import Divergence
from orchestrator.trainer_logs.names import LONGEST_NAME
from orchestrator.trainer_logs.reports import STANDARD, Figures, Report, Stop

_COUNTERS = frozenset({"step", "total_steps"})
MOST_METRICS = 50  # Each becomes a column of the sheet.
_ROUNDING = 0.00051  # A repeated validation loss may be printed with only three decimals.

# Called with a step, "train_loss" or "val_loss", and the loss.
OnLoss = Callable[[int, str, float | None], None]
# Called with a step and all the figures that were reported for it.
OnFigures = Callable[[int, Figures], None]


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
        self.counts_batches = False  # Otherwise its step is that of an earlier checkpoint.

    @property
    def shortfall(self) -> tuple[int, int] | None:
        """Its step and target, if it fell short. It may really be a training that logs no loss."""
        short = self.running and self._step + self._counts_from_zero < self._total
        return (self._step, self._total) if short else None

    def owns_step(self, figures: Figures, went_back: bool, training_ended: bool) -> bool:
        """Whether the step among these figures is an evaluation's."""
        goes_on = self.running and (training_ended or figures.keys() == self._names)
        if not (went_back or goes_on) or self._is_like_training(figures):
            self.running, self._total, self._counts_from_zero = False, 0, False
            self.counts_batches = False
            if "train_loss" not in self._training_names:
                self._training_names.update(figures)
            return False
        self.running, self._names = True, set(figures)
        return True

    def count(self, step: int, total: int | None, training_total: int | None) -> None:
        self._counts_from_zero |= step == 0
        self.counts_batches |= step <= 1 or total not in (None, training_total)
        # Scores printed after the loop may carry a lower step and no target. That is no progress.
        if self.counts_batches and (total or step > self._step):
            self._step, self._total = step, total or self._total

    def _is_like_training(self, figures: Figures) -> bool:
        names = self._training_names
        return "train_loss" in figures or (
            "train_loss" not in names and figures.keys() <= names | _COUNTERS
        )


class FirstSteps:
    """The first few steps of training, which show where it began and how often it reports.

    Steps that come before the first training loss may be those of an evaluation or of a pass over
    the data. They count only if the steps with a loss carry on from them.
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._all: list[int] = []
        self._with_loss: list[int] = []
        self._leap = 0.0  # From the last step without a training loss to the first with one.
        self._pace_before = 0

    def add(self, step: int, before: int | None, *, has_loss: bool, target_changed: bool) -> None:
        if len(self._with_loss) > FIRST_GAPS:
            return
        if has_loss and not self._with_loss and before is not None:
            self._leap = math.inf if target_changed or step < before else step - before
            self._pace_before = max(gaps_between(self._all), default=0)
        note_first_step(self._all, step)
        if has_loss:
            note_first_step(self._with_loss, step)
        carries_on = self._leap <= max((self._pace_before, *gaps_between(self._with_loss)))
        self.steps = self._all if carries_on else self._with_loss


def note_first_step(steps: list[int], step: int) -> None:
    """Adds the step to an attempt's first steps, if it is higher and there are too few so far."""
    if len(steps) <= FIRST_GAPS and (not steps or step > steps[-1]):
        steps.append(step)


def gaps_between(steps: list[int]) -> tuple[int, ...]:
    return tuple(later - earlier for earlier, later in pairwise(steps))


class LogInterval:
    """For trainers that log every n steps, and print nothing when they end.

    Only nanotron states its interval. It logs the steps 1, 1 + n, 1 + 2n and so on.
    """

    def __init__(self) -> None:
        self._stated: int | None = None
        self._measured: int | None = None
        self._step: int | None = None
        self._cut_short = False

    def add(self, report: Report) -> None:
        self._stated = report.log_interval or self._stated
        self._cut_short |= report.stop is not None
        if (step := report.interval_from) is not None:
            # The first gap after a resume may be short. That errs towards "not finished".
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


class ProgressTracker:
    """The latest of each figure, whichever format gave it."""

    def __init__(
        self,
        earlier: Progress | None,
        on_loss: OnLoss | None,
        rule: DivergenceRule,
        on_figures: OnFigures | None = None,
    ) -> None:
        self.divergence = Divergence(rule, earlier)
        self.evaluation = Evaluation()
        self._first = FirstSteps()
        self.first_step: int | None = None
        self.step: int | None = None
        self.total_steps: int | None = None
        self._earlier = earlier or Progress()
        self._on_loss, self._on_figures = on_loss, on_figures
        self._interval = LogInterval()
        self._widest_gap: int | None = None  # The most steps between two reports.
        self._train_loss: float | None = None
        self._val_loss: float | None = None
        self._val_step: int | None = None
        self._val_is_furthest = False  # Training has not gone back since the validation loss.
        self._is_test_set = False  # The latest heading was a test set's.
        self._finished = self._marks_its_end = self._began = False
        self._stop: Stop | None = None
        self._has_step_losses = False
        self._evaluated_last = False
        self._metrics: Figures = {}  # These, like the two losses, may be NaN.
        self._scores: Figures = {}  # Numbers printed without a step since the last training step.
        self._rank_params: int | None = None
        self._model_is_split = False

    @property
    def progress(self) -> Progress:
        step, total, finished = self.step, self.total_steps, self._finished
        metrics = self._metrics.copy()
        if self._rank_params and not self._model_is_split:
            metrics.setdefault("params", float(self._rank_params))
        if self._scores and self._may_have_ended:
            _add_metrics(metrics, self._scores)
        if (short := self.evaluation.shortfall) and self._may_have_ended:
            (step, total), finished = short, False
        stop = self._stop or Stop()
        losses = {"train_loss": self._train_loss, "val_loss": self._val_loss}
        return Progress(
            first_step=self.first_step,
            step=step,
            total_steps=total,
            train_loss=_finite(self._train_loss),
            best_loss=self.divergence.best,
            val_loss=_finite(self._val_loss),
            val_step=self._val_step,
            finished=finished,
            evaluated_last=self._evaluated_last,
            ended_early="early_stopping" if stop.early_stopping else None,
            interrupted_by=stop.interrupted_by,
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
            first_gaps=gaps_between(self._first.steps),
            cleared=tuple(k for k, v in (losses | metrics).items() if v and not math.isfinite(v)),
        )

    @property
    def _has_ended(self) -> bool:
        """Whether training is at its last step, which is one short if it counts from 0."""
        step, total = self.step, self.total_steps or self._earlier.total_steps
        if self._finished or (step is None and self._earlier.finished):
            return True
        step = self._earlier.step if step is None else step
        from_zero = 0 in (self.first_step, self._earlier.first_step)
        return step is not None and total is not None and step + from_zero >= total

    @property
    def _may_have_ended(self) -> bool:
        trained = self.step is not None or self._train_loss is not None
        return self._has_ended or (trained and self.total_steps is None)

    def add(self, report: Report, offset: int) -> bool:
        """Takes in a report, and says whether it shows that training went on."""
        figures, before, was_finished = report.figures, self.step, self._finished
        step, total = _step_count(figures.get("step")), _step_count(figures.get("total_steps"))
        val_step = _step_count(figures.get("val_step"))
        if step is not None and self._is_evaluation(figures, step, total):
            self.evaluation.count(step, total, self.total_steps)
            if val_step is None and not self.evaluation.counts_batches:
                val_step = step
        else:
            self._add_position(step, total, has_loss="train_loss" in figures)
        stepped = self.step != before or (step is None and "train_loss" in figures)
        if report.open_ended:
            self.total_steps = None
        if "train_loss" in figures and not (report.epoch_mean and self._has_step_losses):
            self._has_step_losses = not report.epoch_mean
            self._add_train_loss(figures["train_loss"], offset)
        self._add_ending(report, stepped)
        if stepped or report.heading:
            self._is_test_set = report.heading == "test"
        if "val_loss" in figures and self._is_test_set:
            _add_metrics(self._metrics, {"test_loss": figures["val_loss"]})
        elif "val_loss" in figures:
            self._add_val_loss(figures["val_loss"], val_step, report)
        self._add_metrics_and_scores(report, stepped)
        self._interval.add(report)
        if self._on_figures and (at := self.step if val_step is None else val_step) is not None:
            self._on_figures(at, figures)
        return stepped or (self._finished and not was_finished)

    def forget_steps(self) -> None:
        """Drops the steps so far, for a source that counts them better."""
        self._first, self.first_step, self.step = FirstSteps(), None, None

    def exited_cleanly(self, *, has_trained: bool, has_ended: bool) -> None:
        """Notes an exit with code 0. The arguments say what a progress bar has shown."""
        if self._stop:
            return
        if has_ended:
            self._finished = True
        elif self.total_steps and self._interval.no_line_is_due(self.total_steps):
            self.step, self._finished = self.total_steps, True
        elif self._marks_its_end and (self._began or has_trained):
            # Lightning's EarlyStopping is silent by default. So is a callback that stops for any
            # other reason, which is why a run with a known target is still held to it.
            has_target = self.total_steps or self._earlier.total_steps
            if not (self._finished or has_target):
                self._stop = Stop(early_stopping=True)

    def _add_position(self, step: int | None, total: int | None, *, has_loss: bool) -> None:
        before, target_changed = self.step, bool(total and self.total_steps not in (None, total))
        if total and total != self.total_steps:
            self._set_total(total)
        if step is not None and step != before:
            self._set_step(step)
        if self.step is not None and (step is not None or (has_loss and not self._finished)):
            at = self.step if step is None else step
            self._first.add(at, before, has_loss=has_loss, target_changed=target_changed)
            self.first_step = self._first.steps[0]

    def _add_ending(self, report: Report, stepped: bool) -> None:
        self._marks_its_end |= report.marks_its_end
        if report.begins:
            self._began, self._finished = True, False
        if stop := report.stop or self._stop:
            went_on = stepped and not (report.stop or stop.steps_may_follow)
            at_target = self.total_steps is not None and (self.step or 0) >= self.total_steps
            self._stop = None if went_on or at_target or report.overrules_stop else stop
        if self._stop:
            self._finished = self._stop.early_stopping and (self._finished or report.finished)
        elif report.finished:
            self._finish()

    def _is_evaluation(self, figures: Figures, step: int, total: int | None) -> bool:
        if "train_loss" in figures:  # The common case: a training loss marks a training step.
            return self.evaluation.owns_step(figures, went_back=False, training_ended=False)
        ended = self._has_ended
        reached: float | None = self.step
        if reached is None and ended:
            reached = self._earlier.step or math.inf
        # Another rank's line can arrive late, with training's own target.
        late = total is not None and total == self.total_steps and step > (self.first_step or 0)
        went_back = reached is not None and step < reached and not late
        return self.evaluation.owns_step(figures, went_back, ended)

    def _set_total(self, total: int) -> None:
        if self._finished and self.total_steps is not None:
            self._begin_again()
            self.step = None
        self.total_steps = total

    def _set_step(self, step: int) -> None:
        if self.step is not None and step <= (self.first_step or 0):
            self._begin_again()
        elif self._finished and self.first_step is not None:
            # The last rank's last line can arrive after rank 0's end marker, and so can a bar.
            if self.total_steps or step < (self.step or 0):
                return
        elif step < (self.step or 0):
            self._val_is_furthest = False
        if self.step is not None:
            self._widest_gap = max(self._widest_gap or 0, step - self.step)
        self.step = step

    def _begin_again(self) -> None:
        """The script went on to a second training, which the first's end says nothing about."""
        self._finished = self._evaluated_last = False
        self._stop = self._val_loss = self._val_step = None
        self.divergence = Divergence(self.divergence.rule)

    def _finish(self) -> None:
        self._finished = True
        if self.total_steps is None:
            return
        # If more steps remain than lie between two log lines, another limit ended the run,
        # such as Megatron's --train-tokens.
        gap = self._widest_gap
        if self.step is None or not gap or self.total_steps - self.step <= gap:
            self.step = self.total_steps

    def _add_train_loss(self, loss: float, offset: int) -> None:
        self._train_loss = loss
        self.divergence.add(loss, self.step, offset)
        if self._on_loss and self.step is not None:
            self._on_loss(self.step, "train_loss", _finite(loss))

    def _add_val_loss(self, loss: float, step: int | None, report: Report) -> None:
        if report.repeats_val and self._val_loss and abs(loss - self._val_loss) < _ROUNDING:
            return
        if report.evaluated_last:
            self._evaluated_last = True
            if step is not None and (self._finished or step == self.total_steps):
                self.step, self._finished = step, True
        is_dated = step is not None
        step = step if is_dated else self.step
        if self._on_loss and step is not None:
            self._on_loss(step, "val_loss", _finite(loss))
        if not (is_dated and self._val_is_furthest and (step or 0) < (self._val_step or 0)):
            self._val_loss, self._val_step, self._val_is_furthest = loss, step, True

    def _add_metrics_and_scores(self, report: Report, stepped: bool) -> None:
        _add_metrics(self._metrics, report.figures)
        if stepped:
            self._scores.clear()
        elif self._scores:
            self._scores = {k: v for k, v in self._scores.items() if k not in report.figures}
        if report.scores:
            _add_metrics(self._scores, report.scores)
        self._rank_params = _step_count(report.rank_params) or self._rank_params
        self._model_is_split |= report.model_is_split


def _add_metrics(metrics: Figures, figures: Figures) -> None:
    for name, value in figures.items():
        has_room = name in metrics or (len(metrics) < MOST_METRICS and len(name) <= LONGEST_NAME)
        if has_room and name not in STANDARD:
            metrics[name] = value


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None


def _step_count(value: float | None) -> int | None:
    """The value, if it can be a number of steps."""
    return int(value) if value is not None and 0 <= value < 2**53 and not value % 1 else None
