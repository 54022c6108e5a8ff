"""What one log line reports, and how JSON lines are read into such a report."""

import json
import re
from typing import Any

from msgspec import Struct

from orchestrator.trainer_logs.names import STEP_NAMES, Split, split_of, standard_names

# Numbers by name: those in STANDARD, and any other metric. A loss may be NaN.
Figures = dict[str, float]

STANDARD = frozenset({"step", "total_steps", "train_loss", "val_loss", "val_step"})
NUMBER = r"[-+]?(?:\d[\d,]*(?:\.\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf))"

_WITH_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)? ?[KkMGBTP]?"
_SUFFIXES = {"K": 1e3, "k": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12, "P": 1e15}


class Stop(Struct, frozen=True, gc=False):
    """A line says that training stops early, so the next end marker does not mean it is done."""

    interrupted_by: str | None = None  # The time limit or the signal, after which it can resume.
    early_stopping: bool = False  # It stops for good, since more training would not help.
    steps_may_follow: bool = False  # Later steps do not show that training went on after all.


class Report(Struct, frozen=True, gc=False):
    """What one log line says about the run."""

    figures: Figures = {}
    finished: bool = False
    stop: Stop | None = None
    overrules_stop: bool = False  # This end marker is printed only at the true end.
    marks_its_end: bool = False  # The framework will print an end marker, unless it stops early.
    begins: bool = False  # A new training begins, so an earlier end marker no longer counts.
    heading: Split | None = None  # The figures below this line were measured on that data.
    open_ended: bool = False  # This training has no target, even if one before it had.
    repeats_val: bool = False  # The line repeats the latest validation loss until there is another.
    epoch_mean: bool = False  # The training loss is an epoch's mean, so a step's loss outranks it.
    evaluated_last: bool = False  # The validation loss is that of the final evaluation.
    rank_params: float | None = None  # The parameter count of the first model-parallel rank.
    model_is_split: bool = False  # The model spans ranks, so `rank_params` is not its size.
    scores: Figures = {}  # Numbers with no step or loss beside them: results, or a config.
    log_interval: int | None = None  # Steps between log lines, for a trainer with no end marker.
    interval_from: int | None = None  # The step from which that interval is counted.


def number(text: str) -> float | None:
    """The value of `2.5`, `1,024`, `11.5K` or `nan`; None for anything else."""
    text = text.strip()
    if "," in text:
        text = text.strip(", ")
        if "," in text and not re.fullmatch(_WITH_THOUSANDS, text):
            return None  # It is a list, or has a decimal comma, so 2,5 must not be read as 25.
        text = text.replace(",", "")
    scale = _SUFFIXES.get(text[-1:])
    try:
        return float(text) if scale is None else round(float(text[:-1]) * scale, 3)
    except ValueError:
        return None


def numbers(texts: dict[str, str]) -> Figures:
    """The entries whose text is a number, parsed."""
    return {
        name: value for name, text in texts.items() if text and (value := number(text)) is not None
    }


# The keys under which a record says which data its loss was measured on.
_SPLIT_KEYS = ("split", "phase", "mode", "stage", "set", "subset")
# Such a name may also be a setting, so it is the step only on a line with a loss and a target.
_COUNTER = (
    r"(?i)(?:(?:n|num|cur|completed|train|training|optim|optimizer)[_/ ]?)?"
    r"(?:steps?|it|iters?|iterations?|updates?)(?:_done|_count)?"
)

# A line with neither step nor loss may be a dump of the config. Until training has ended, only
# these keys are read from it.
_VALID_WITHOUT_A_STEP = (
    "total_steps",
    "params",
    "tokens_per_second",
    "tokens_per_second_per_gpu",
    "tflops_per_gpu",
)

# Unlike msgspec, json accepts NaN. Integers are read as floats, so a huge one cannot overflow.
_DECODER = json.JSONDecoder(parse_int=float)


def read_json(text: str) -> Report | None:
    """Reads the JSON object that ends the line; None if there is none."""
    try:
        fields, end = _DECODER.raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return None
    return report_of(fields) if end == len(text) else None


def report_of(fields: dict[str, Any], split: Split | None = None) -> Report:
    """The numeric fields under their standard names. `split` is that of the record's file."""
    figures = {key: value for key, value in fields.items() if type(value) is float}
    names = standard_names(figures)
    for figure, name in names.items():
        figures[figure] = figures.pop(name)
    if len(figures) < len(fields):
        figures = _position_in_text(fields) | figures
        stated = (split_of(text) for key in _SPLIT_KEYS if type(text := fields.get(key)) is str)
        split = next(filter(None, stated), split)
    if is_summary(fields):
        figures = {name: figures[name] for name in figures.keys() & STANDARD - {"train_loss"}}
    elif split in ("val", "test"):
        _assign_losses(figures, names, split)
    has_loss = "train_loss" in figures or "val_loss" in figures
    if has_loss and "total_steps" in figures and "step" not in figures:
        counters = [name for name in figures if re.fullmatch(_COUNTER, name)]
        if len(counters) == 1:
            figures["step"] = figures.pop(counters[0])
    if has_loss or "step" in figures:
        return Report(figures)
    trusted = {k: v for k, v in figures.items() if k in _VALID_WITHOUT_A_STEP and k in fields}
    return Report(trusted, scores=figures)


def is_summary(fields: dict[str, Any]) -> bool:
    """Whether this is the Trainer's last record, whose `train_loss` is the mean of the run."""
    return "train_runtime" in fields and "train_samples_per_second" in fields


def _position_in_text(fields: dict[str, Any]) -> Figures:
    """Reads a step that is written as `40/100`, as ms-swift's `global_step/max_steps` is."""
    for key, text in fields.items():
        is_step = type(text) is str and key.partition("/")[0] in STEP_NAMES
        if is_step and (match := re.fullmatch(r"(?P<step>\d+) ?/ ?(?P<total_steps>\d+)", text)):
            return numbers(match.groupdict())
    return {}


def _assign_losses(figures: Figures, names: dict[str, str], split: Split) -> None:
    """Renames the losses of a record that is about a validation set or a test set."""
    if split == "test" and "val_loss" in figures:
        figures["test_loss"] = figures.pop("val_loss")
    if "train_loss" in figures and split_of(names["train_loss"]) is None:
        figures.setdefault(f"{split}_loss", figures.pop("train_loss"))
