"""Hugging Face's Trainer, which prints its losses on one line and its step only in a tqdm bar.

That bar has no label, and neither has the evaluation's bar or many a script's own. So a bar counts
as training's only once it is confirmed: the Trainer announced its total, or logged a loss under it.
"""

import math
from collections.abc import Iterator

from msgspec import Struct

from orchestrator.model.attempt import Progress
from orchestrator.trainer_logs.lines import Line, clean, regex
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, report_of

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
_NAMES = {
    "loss": "train_loss",
    "eval_loss": "val_loss",
    # With a dict of evaluation sets, each has its name in its keys.
    **{f"eval_{name}_loss": "val_loss" for name in ("validation", "valid", "val", "dev")},
    "train_tokens_per_second": "tokens_per_second",
}


class _Bar(Struct):
    """One progress bar, followed across its drawings."""

    now: Drawing
    first_step: int = 0  # After a resume it shows 0, then jumps to this.
    closed: bool = False

    @property
    def full(self) -> bool:
        return self.now.step >= self.now.total

    def continues_as(self, drawing: Drawing) -> bool:
        restarted = drawing.step == 0 < self.now.step
        return drawing.total == self.now.total and not (restarted or self.closed)


class Trainer:
    """Joins the Trainer's log lines to the steps of its bar."""

    def __init__(self) -> None:
        self._training: _Bar | None = None
        self._latest: _Bar | None = None
        self._reported: _Bar | None = None
        self._held: list[Figures] = []  # Logged under a bar that is about to be redrawn.
        self._summarised = False
        self._end_reported = False  # The end is reported once, as another training may follow.
        self._interrupted = False

    def unconfirmed_progress(self, unsettled: bool, earlier_target: int | None) -> Progress | None:
        """Where the run stands according to an unconfirmed bar, if that is safe to say.

        The bar may not be training's, so it must never decide whether a run is done.
        `unsettled` says that the attempt is still running, or has a fault.
        """
        bar = self._latest
        if self._training or not bar or not bar.now.step:
            return None
        if bar.now.total == earlier_target or (unsettled and bar.now.lasting and not bar.full):
            return Progress(bar.first_step, bar.now.step, bar.now.total)
        return None

    def draw(self, drawing: Drawing, target: int | None) -> Iterator[Report]:
        bar = self._bar_of(drawing)
        announced = self._training is None and drawing.total == target
        if announced or (self._held and bar is self._latest):
            self._training = bar
        self._latest = bar
        if drawing.step >= bar.now.step:
            bar.now, bar.first_step = drawing, bar.first_step or drawing.step
        if self._held or bar is self._training:
            yield from self.flush()
        # The training bar is drawn once more after the summary. Later bars are an evaluation's.
        if self._summarised and bar is self._training:
            bar.closed = True

    def log(self, text: str) -> Iterator[Report]:
        """Reads a line on which the Trainer printed a Python dict."""
        fields = {key: float(value.replace(",", "")) for key, value in regex(_FIELD).findall(text)}
        if "train_runtime" in fields and "train_samples_per_second" in fields:
            # The final summary. Its train_loss is the mean of the whole run, so it is not read.
            self._summarised, self._end_reported = True, False
            self._training = self._training or self._latest
            yield from self.flush()
        elif "step" in fields or "global_step" in fields:
            yield report_of(fields)
        elif "loss" in fields and "epoch" in fields:
            yield from self._log_training(_figures(fields))
        elif any(key.startswith("eval_") and key.endswith(("_runtime", "_loss")) for key in fields):
            yield from self._log_evaluation(_figures(fields))
        elif "loss" in fields:
            yield Report(_figures(fields))
        elif fields:
            yield Report(scores=fields)

    def interrupt(self) -> None:
        """The Trainer will stop on a signal, and print the same summary as at its target."""
        self._interrupted = True

    def flush(self) -> Iterator[Report]:
        """Reports the bar's position with whatever was logged there."""
        bar = self._training
        position: Figures = {"total_steps": bar.now.total} if bar else {}
        if bar and bar.now.step:
            position["step"] = bar.now.step
            if bar is not self._reported:
                self._reported = bar
                yield Report(position | {"step": bar.first_step})
        held, self._held = self._held, []
        for figures in held or [{}]:
            yield Report(position | figures)
        ended = self._summarised and (bar.full if bar else not self._interrupted)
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


def _figures(fields: Figures) -> Figures:
    figures = {
        _NAMES.get(key, key): value
        for key, value in fields.items()
        if key in _NAMES
        or (key.startswith("eval_") and not key.endswith(("runtime", "_time", "_per_second")))
    }
    # logging_nan_inf_filter, on by default, prints a stretch of NaN losses as 0.
    if fields.get("loss") == 0 and math.isnan(fields.get("grad_norm", 0)):
        figures["train_loss"] = math.nan
    return figures
