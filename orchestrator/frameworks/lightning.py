"""The logs of PyTorch Lightning, and of NeMo and LitGPT, which are built on it."""

import re

from orchestrator.frameworks.megatron.log import loss_and_speeds, other_fields, split_fields
from orchestrator.trainer_logs.formats import (
    EARLY_STOP,
    STEP,
    TRAIN,
    VAL,
    Format,
    interrupted,
    unread_numbers,
    with_nan_from_validation,
)
from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.names import standard_names
from orchestrator.trainer_logs.reports import NUMBER, Report, numbers

EPOCH = "Epoch "
_COUNT = r"(?P<n>\d{1,12})(?:/(?:(?P<total>\d{1,12})|\?|-+)|it)"
_TQDM = rf"Epoch (?P<epoch>\d{{1,6}}):[: ]*(?:\d+%)?(?:\|[^|]*\|)? *{_COUNT} \[(?P<fields>[^\]]*)"
_RICH = rf"Epoch (?P<epoch>\d{{1,6}})(?:/-?\d+)? +[━╸╺ -]*{_COUNT} +\d+:\d\d:\d\d(?P<fields>.*)"
_FIELD = rf"(?<![\w/])([\w/]+)(?:=|: +)({NUMBER})"
_WRAPPED = " " * 20  # Rich wraps the figures inside the bar's last column.
_OWN_FIELDS = ("v_num=", "v_num:", "train_loss")
_EPOCH_MEANS = ("train_loss_epoch", "train/loss_epoch")  # For a bar with no step's loss.
_VALIDATION_BAR = "Validation"


def _nemo_line(match: re.Match[str]) -> Report:
    """NeMo's `iteration` restarts with each epoch, so the step is its `global_step`."""
    fields = split_fields(match["fields"])
    texts = loss_and_speeds(fields)
    texts["step"] = fields.get("global_step", match["step"] if match["epoch"] == "0" else "")
    figures = numbers(
        texts | {"total_steps": match["total"], "val_loss": fields.get("val_loss", "")}
    )
    if figures.get("train_loss") == 0:  # Pipeline stages other than the last have no loss.
        del figures["train_loss"]
    return Report(figures, repeats_val=True)


def _repeating_val(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()), repeats_val=True)


def _at_end(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()), finished=True)


FORMATS = {
    # NeMo 1 prints Lightning's progress bar instead.
    "nemo": [
        Format(
            "iteration",
            rf"Training epoch (?P<epoch>\d+), iteration {STEP}/"
            r"(?:(?P<total>\d+)|-\d+) \|(?P<fields>.*)",
            _nemo_line,
            others=other_fields,
        ),
    ],
    # `EpochBar` reads its progress bar. The bar is drawn again after any line about a stop.
    "lightning": [
        # Versions before 1.7 do not name the kind of GPU, and print no end marker.
        Format("GPU available: ", r"GPU available: True, used: ", Report()),
        Format("GPU available: ", r"GPU available: \w+.*, used: ", Report(marks_its_end=True)),
        Format(
            "Trainable params",
            r"^Trainable params: [\d.]+(?: [KMBT])?$|^[\d.]+ [ KMBT] +Trainable params$",
            Report(begins=True),
            ambiguous=True,
        ),
        Format(
            "Trainer.fit`",
            r"`Trainer.fit` stopped: `max_\w+=\d+` reached",
            Report(finished=True, overrules_stop=True),
        ),
        Format(
            "Trainer to stop",
            r"Time limit reached\. Elapsed time is .*Signaling Trainer to stop",
            interrupted("Lightning's max_time", steps_may_follow=True),
        ),
        Format("Trainer to stop", r"\. Signaling Trainer to stop\.", EARLY_STOP),
        Format(
            "Received SIGTERM",
            r"Received SIGTERM(?:: \d+|, saving checkpoint and exiting)",
            interrupted("a signal to Lightning", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Detected KeyboardInterrupt",
            r"Detected KeyboardInterrupt, attempting graceful shutdown",
            interrupted("a signal to Lightning", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Preemption detected",
            r"Preemption detected, saving checkpoint and exiting",
            interrupted("a signal to NeMo", steps_may_follow=True),
            ambiguous=True,
        ),
    ],
    "litgpt": [
        Format(
            "| loss train: ",
            rf"iter +\d+ step {STEP} \| loss train: +{TRAIN}(?:, val: {VAL})?",
            _repeating_val,
        ),
        Format(", iter time", rf"iter \d+ (?:\| )?step {STEP}: loss {TRAIN}, iter time"),
        Format(": val loss ", rf"(?:iter|step) \d+: val loss {VAL}, val time", ambiguous=True),
        Format("| val loss: ", rf"Final evaluation \| val loss: {VAL} \| val ppl", _at_end),
        Format(" parameters", r"^Total parameters:? (?P<params>[\d,]+)$", preamble=True),
    ],
}


class EpochBar:
    """Lightning's progress bar, which counts the batches of one epoch and names no target.

    It is followed from epoch to epoch, so its step is the number of batches trained on.
    """

    def __init__(self, *, reads_all: bool = False) -> None:
        self._reads_all = reads_all
        self.wrapping = ""  # The text so far of a Rich bar, which the next line may continue.
        self.was_drawn = False
        self._epoch = self._epoch_length = self._batches_before = 0
        self._loss: float | None = None
        self._loss_step = 0
        self._validated = False  # The next drawing's validation loss is new, even if it is equal.

    def note_other_bar(self, text: str) -> None:
        self._validated |= text.startswith(_VALIDATION_BAR)

    def read(self, text: str, is_lightning: bool) -> Report | None:
        """`is_lightning` says that the log has shown Lightning, so any such bar is its own."""
        if self.wrapping and text.startswith(_WRAPPED):
            text = f"{self.wrapping} {text.strip()}"
        match = regex(_TQDM).search(text) or regex(_RICH).search(text)
        self.wrapping = text if match and match.re is regex(_RICH) else ""
        if not match or not (is_lightning or any(own in text for own in _OWN_FIELDS)):
            return None
        if not (batches := int(match["n"])):  # A reset bar still has the last epoch's label.
            return None
        self.was_drawn = True
        step = self._step(int(match["epoch"]), batches, int(match["total"] or 0))
        fields = dict(regex(_FIELD).findall(match["fields"]))
        named = standard_names(fields).items()
        texts = {figure: fields[name] for figure, name in named if figure.endswith("_loss")}
        texts.setdefault("train_loss", next((fields[n] for n in _EPOCH_MEANS if n in fields), ""))
        figures = with_nan_from_validation(numbers(texts))
        # Each batch is drawn twice, first with the loss of the batch before it.
        if figures.get("train_loss") == self._loss and step <= self._loss_step + 1:
            figures.pop("train_loss", None)
        else:
            self._loss, self._loss_step = figures.get("train_loss"), step
            if self._reads_all and "train_loss" in figures:
                figures |= unread_numbers(fields, ("v_num", *_EPOCH_MEANS))
        validated, self._validated = self._validated, False
        return Report(figures | {"step": step}, repeats_val=not validated)

    def _step(self, epoch: int, batches: int, total: int) -> int:
        # Under max_steps the last epoch's total is short, so the longest epoch is the measure.
        if epoch != self._epoch:
            self._epoch, self._batches_before = epoch, epoch * max(self._epoch_length, total)
        self._epoch_length = max(self._epoch_length, total, batches)
        return self._batches_before + batches
