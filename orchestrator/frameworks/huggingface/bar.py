"""Hugging Face's Trainer, which prints its losses on one line and its step only in a tqdm bar.

That bar has no label, and neither has the evaluation's bar or many a script's own. So a bar counts
as training's only once it is confirmed: the Trainer announced its total, or logged a loss under it.
"""

import math
from collections import deque
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import Progress
from orchestrator.trainer_logs.lines import Line, clean, regex
from orchestrator.trainer_logs.names import figure_of, standard_names
from orchestrator.trainer_logs.progress import OnFigures, gaps_between, note_first_step
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, is_summary, report_of

_BAR = (
    r"%\|[^|]*\| *(?P<n>[\w.]{1,18})/(?P<total>[\w.]{1,18}) "
    r"\[(?P<elapsed>[\d:]+)<[^,\]]*, *(?P<rate>[\d.?]{1,18}) ?(?P<unit>[^,\]]*)[^\]]*\]"
)
_TRAINING_LABEL = r"(?i)(?:train(?:ing)?[ _]?)?(?:steps?|iterations?)?"
_TRAINING_UNIT = r"(?:it|steps?)/s|s/(?:it|steps?)"
_DRAWINGS_A_SECOND = 10  # tqdm's default mininterval.


class Drawing(Struct, frozen=True, gc=False):
    """One state of a bar that could be training's."""

    step: int
    total: int
    lasting: bool  # It has run for a minute or more.
    lagging: bool  # Steps come faster than it is drawn, so it may be behind.


def split_bar(line: Line) -> tuple[Drawing | None, Line]:
    """The bar that opens the line if it could be training's, and what was written after it."""
    match = regex(_BAR).search(line.text)
    if not match:
        return None, line
    rest = clean(line.text[match.end() :], line.offset)
    label = line.text[: match.start()].rstrip("0123456789").strip(": ")
    if (
        line.moves_up
        or not (match["n"] + match["total"]).isdecimal()
        or not regex(_TRAINING_LABEL).fullmatch(label)
        or not regex(_TRAINING_UNIT).fullmatch(match["unit"])
    ):
        return None, rest
    rate = match["rate"].partition(".")[0]
    fast = not rate.isdecimal() or int(rate) >= _DRAWINGS_A_SECOND
    return Drawing(
        step=int(match["n"]),
        total=int(match["total"]),
        lasting=bool(match["elapsed"][:-2].strip("0:")),
        lagging=fast and match["unit"].endswith("/s"),
    ), rest


# transformers 5 prints its numbers in quotes.
_FIELD = rf"'([^']+)': '?({NUMBER})'?(?=[,}}])"
CLEARED_BAR = " " * 20 + "\n"  # tqdm overwrites its bar with spaces before it writes a line.
_MOST_UNPAIRED = 1000


class _Bar(Struct):
    """One progress bar, followed across its drawings."""

    now: Drawing
    first_steps: list[int] = []  # After a resume it shows 0, and then jumps to the first of these.
    closed: bool = False

    @property
    def full(self) -> bool:
        return self.now.step >= self.now.total

    def continues_as(self, drawing: Drawing) -> bool:
        restarted = drawing.step == 0 < self.now.step
        return drawing.total == self.now.total and not restarted


class Trainer:
    """Joins the Trainer's log lines to the steps of its bar."""

    def __init__(self, *, reads_all: bool = False) -> None:
        self._figures = all_figures if reads_all else _figures
        self._training: _Bar | None = None
        self._latest: _Bar | None = None
        self._reported: _Bar | None = None
        self._held: list[Figures] = []  # Logged under a bar that is about to be redrawn.
        self._summarised = False
        self._end_reported = False  # The end is reported once, as another training may follow.
        self._last_epoch = 0.0  # As the summary gives it.

    @property
    def ran_out_of_epochs(self) -> bool:
        bar = self._training
        if not (bar and self._summarised):
            return False
        return ran_out_of_epochs(bar.now.step, bar.now.total, self._last_epoch)

    def unconfirmed_progress(self, unsettled: bool, earlier_target: int | None) -> Progress | None:
        """Where the run stands according to an unconfirmed bar, if that is safe to say.

        The bar may not be training's, so it must never decide whether a run is done, nor where
        it began. `unsettled` says that the attempt is still running, or has a fault.
        """
        bar = self._latest
        if self._training or not bar or not bar.now.step:
            return None
        step, total, first = bar.now.step, bar.now.total, bar.first_steps
        if total == earlier_target:
            return Progress(first[0], step, total, first_gaps=gaps_between(first))
        if unsettled and bar.now.lasting and not bar.full:
            return Progress(step=step, total_steps=total)
        return None

    def draw(self, drawing: Drawing, target: int | None) -> Iterator[Report]:
        bar = self._bar_of(drawing)
        announced = self._training is None and drawing.total == target
        if announced or (self._held and bar is self._latest):
            self._training = bar
        self._latest = bar
        if drawing.step >= bar.now.step:
            bar.now = drawing
            if drawing.step:
                note_first_step(bar.first_steps, drawing.step)
        if self._held or bar is self._training:
            yield from self.flush()
        # The training bar is drawn once more after the summary. Later losses are not its own.
        if self._summarised and bar is self._training:
            bar.closed = True

    def log(self, text: str) -> Iterator[Report]:
        """Reads a line on which the Trainer printed a Python dict."""
        fields = _fields(text)
        if is_summary(fields):
            self._summarised, self._end_reported = True, False
            self._last_epoch = fields.get("epoch", 0)
            self._training = self._training or self._latest
            yield from self.flush()
        elif "step" in fields or "global_step" in fields:
            yield report_of(fields)
        elif _is_training(fields):
            yield from self._log_training(self._figures(fields))
        elif _is_evaluation(fields):
            yield from self._log_evaluation(self._figures(fields))
        elif "loss" in fields:
            yield Report(self._figures(fields))
        elif fields:
            yield Report(scores=fields)

    def flush(self) -> Iterator[Report]:
        """Reports the bar's position with whatever was logged there."""
        bar = self._training
        position: Figures = {"total_steps": bar.now.total} if bar else {}
        if bar and bar.now.step:
            position["step"] = bar.now.step
            if bar is not self._reported:
                self._reported = bar
                for step in (*bar.first_steps, bar.now.step):
                    yield Report(position | {"step": step})
        held, self._held = self._held, []
        for figures in held or [{}]:
            yield Report(position | figures)
        ended = self._summarised and (not bar or bar.full)
        if ended and not self._end_reported:
            self._end_reported = True
            yield Report(finished=True)

    def _log_training(self, figures: Figures) -> Iterator[Report]:
        bar = self._latest
        self._summarised = False
        if bar and not (bar.full or bar.closed):
            self._training = bar
        self._held.append(figures)
        # tqdm redraws an open bar with the current step after each line, so the figures wait
        # for that. A full bar may have closed long ago, and would not be redrawn.
        if not (bar and len(self._held) == 1 and (bar.now.lagging or bar is not self._training)):
            yield from self.flush()

    def _log_evaluation(self, figures: Figures) -> Iterator[Report]:
        bar = self._latest = self._training or self._latest
        if self._held:
            yield from self.flush()
        self._held.append(figures)
        if not bar or bar.full or bar.closed or not bar.now.lagging:
            yield from self.flush()

    def _bar_of(self, drawing: Drawing) -> _Bar:
        latest, training = self._latest, self._training
        if latest and latest.continues_as(drawing) and drawing.step >= latest.now.step:
            return latest
        return training if training and training.continues_as(drawing) else _Bar(drawing)


class Redrawings:
    """Finds the exact step of each line that the Trainer logs, however late its bar is.

    The bar and the losses are on separate streams, and srun holds back the bar, which has no line
    ends. But tqdm clears the bar for each line that it writes, and then draws it at that line's
    step. So the nth line belongs to the nth such drawing, wherever the two stand in the log.
    """

    def __init__(self, on_figures: OnFigures | None, *, reads_all: bool = False) -> None:
        self.cut = ""  # The start of a drawing, after which srun has put the other stream's lines.
        self.last_validation: tuple[int, float] | None = None
        self._on_figures = on_figures
        self._figures = all_figures if reads_all else _figures
        self._lines: deque[Figures] = deque()
        self._steps: deque[int] = deque()
        self._cleared = self._summarised = self._gave_up = False

    @property
    def is_exact(self) -> bool:
        """Whether lines and drawings came in equal numbers. Until the end, the bar may lag."""
        return not (self._gave_up or self._steps or (self._summarised and self._lines))

    def read(self, line: Line) -> None:
        if self._gave_up:
            return
        before, opening, rest = line.text.partition("{'")
        if opening:
            self.cut = self.cut or before
            self._read_logged(_fields(opening + rest))
        else:
            self._read_bar(replace(line, text=self.cut + line.text))
            self.cut = ""
        if self._lines and self._steps:
            self._pair(self._steps.popleft(), self._lines.popleft())
        if len(self._lines) + len(self._steps) > _MOST_UNPAIRED:
            self._gave_up, self.cut = True, ""

    def _read_logged(self, fields: Figures) -> None:
        if self._summarised:
            return
        self._summarised = is_summary(fields)
        if self._summarised or _is_training(fields) or _is_evaluation(fields):
            self._lines.append({} if self._summarised else self._figures(fields))

    def _read_bar(self, line: Line) -> None:
        if not line.text.strip():
            self._cleared = True
        elif self._cleared and (drawing := split_bar(line)[0]):
            self._cleared = False
            self._steps.append(drawing.step)

    def _pair(self, step: int, figures: Figures) -> None:
        if "val_loss" in figures:
            self.last_validation = step, figures["val_loss"]
        if self._on_figures:
            self._on_figures(step, figures)


def ran_out_of_epochs(step: int, total: int, epoch: float) -> bool:
    """Whether a training that ended short of its total had gone through all of its epochs.

    With gradient accumulation, Transformers 4 loses a step in each epoch in which it resumes. A
    training that was stopped at the end of an earlier epoch lacks more steps, or has no such total.
    """
    is_whole = epoch >= 1 and epoch % 1 == 0 and total % epoch == 0
    return is_whole and 0 < total - step < min(max(epoch, 2), step / epoch)


def _fields(text: str) -> Figures:
    return {key: float(value.replace(",", "")) for key, value in regex(_FIELD).findall(text)}


def _is_training(fields: Figures) -> bool:
    return "loss" in fields and "epoch" in fields


def _is_evaluation(fields: Figures) -> bool:
    return any(key.startswith("eval_") and key.endswith(("_runtime", "_loss")) for key in fields)


def _figures(fields: Figures) -> Figures:
    figures = {
        key: value
        for key, value in fields.items()
        if key.startswith("eval_") and not key.endswith(("runtime", "_time", "_per_second"))
    }
    if name := standard_names(figures).get("val_loss"):
        figures["val_loss"] = figures.pop(name)
    for name, key in (("train_loss", "loss"), ("tokens_per_second", "train_tokens_per_second")):
        if key in fields:
            figures[name] = fields[key]
    # logging_nan_inf_filter, on by default, prints a stretch of NaN losses as 0.
    if fields.get("loss") == 0 and math.isnan(fields.get("grad_norm", 0)):
        figures["train_loss"] = math.nan
    return figures


def all_figures(fields: Figures) -> Figures:
    """The losses and the rest of a line, such as `learning_rate`, `grad_norm` and a reward."""
    figures = _figures(fields)
    if _is_evaluation(fields):
        return figures
    others = (name for name in fields if name != "train_tokens_per_second" and not figure_of(name))
    return {name: fields[name] for name in others} | figures
