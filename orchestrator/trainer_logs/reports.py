"""What one log line reports, and how JSON lines are read into such a report."""

import json
from typing import Any

from msgspec import Struct

# Numbers by name: those in STANDARD, and any other metric. A loss may be NaN.
Figures = dict[str, float]

STANDARD = frozenset({"step", "total_steps", "train_loss", "val_loss", "val_step"})
NUMBER = r"[-+]?(?:\d[\d,]*\.?\d*(?:[eE][-+]?\d+)?|(?i:nan|inf))"

_SUFFIXES = {"K": 1e3, "k": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12, "P": 1e15}


class Report(Struct, frozen=True, gc=False):
    """What one log line says about the run."""

    figures: Figures = {}
    finished: bool = False
    cut_short: bool = False  # Training stopped early, so the next end marker means nothing.
    cancelled: bool = False  # Like `cut_short`, but a few more steps may come before the marker.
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
    text = text.replace(",", "").strip()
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


_ALIASES = {
    "step": ("global_step", "iteration", "iter"),
    "total_steps": ("max_steps", "train_iters", "max_iters"),
    "train_loss": ("loss", "train/loss", "training_loss", "lm_loss"),
    "val_loss": ("eval_loss", "valid_loss", "validation_loss", "val/loss", "eval/loss"),
    "tokens_per_second": ("tokens_per_sec",),
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
_SPLITS = {"val": "val", "valid": "val", "validation": "val", "eval": "val", "test": "test"}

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


def report_of(fields: dict[str, Any]) -> Report:
    """The numeric fields under their standard names."""
    given = {key: value for key, value in fields.items() if type(value) is float}
    figures = given.copy()
    for alias in given:
        if _NAMES.get(alias, alias) not in figures:
            figures[_NAMES[alias]] = figures.pop(alias)
    if "loss" in given and "train_loss" not in given:
        split = fields.get("split") or fields.get("phase") or fields.get("mode")
        if split := _SPLITS.get(str(split).lower()):
            figures[f"{split}_loss"] = figures.pop("train_loss")
    if "step" in figures or "train_loss" in figures or "val_loss" in figures:
        return Report(figures)
    trusted: Figures = {key: given[key] for key in _VALID_WITHOUT_A_STEP if key in given}
    return Report(trusted, scores=figures)
