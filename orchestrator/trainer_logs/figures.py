"""A line's figures, and the two general ways to print them: JSON, and the user's own patterns."""

import json
import re
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]  # The one way to see a pattern's literals.
from typing import Any

from msgspec import Struct

from orchestrator.model.errors import InputError
from orchestrator.trainer_logs.lines import regex

# Numbers by name: the five below, and any metric. A loss may be NaN.
Figures = dict[str, float]

STANDARD = frozenset({"step", "total_steps", "train_loss", "val_loss", "val_step"})
NUMBER = r"[-+]?(?:\d[\d,]*\.?\d*(?:[eE][-+]?\d+)?|(?i:nan|inf))"

_SUFFIXES = {"K": 1e3, "k": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12, "P": 1e15}


class Report(Struct, frozen=True, gc=False):
    figures: Figures = {}
    finished: bool = False
    cut_short: bool = False  # The end marker that follows does not mean the target.
    evaluated_last: bool = False
    rank_params: float | None = None  # The parameters that the first model-parallel rank holds.
    model_is_split: bool = False  # Over several ranks, whose counts do not add up to the model's.
    scores: Figures = {}  # Numbers with no step or loss beside them: results, or a config.
    log_interval: int | None = None  # As the config of a trainer with no end marker states it.
    interval_from: int | None = None  # The step after which that trainer's next line is due.


def number(text: str) -> float | None:
    """The value of `2.5`, `1,024`, `11.5K` or `nan`; None for anything else."""
    text = text.replace(",", "").strip()
    scale = _SUFFIXES.get(text[-1:])
    try:
        return float(text) if scale is None else round(float(text[:-1]) * scale, 3)
    except ValueError:
        return None


def numbers(texts: dict[str, str]) -> Figures:
    """Those of a match's groups that hold a number."""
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
# these are believed of it.
_STANDING_ALONE = (
    "total_steps",
    "params",
    "tokens_per_second",
    "tokens_per_second_per_gpu",
    "tflops_per_gpu",
)

# Unlike msgspec it accepts NaN, and reading integers as floats lets none overflow.
_DECODER = json.JSONDecoder(parse_int=float)


def read_json(text: str) -> Report | None:
    """What the object that ends the line says; None if there is no object."""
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
    believed: Figures = {key: given[key] for key in _STANDING_ALONE if key in given}
    return Report(believed, scores=figures)


_EXAMPLE = r"'step (?P<step>\d+): loss (?P<train_loss>\S+)'"


def check_pattern(pattern: str) -> None:
    """Raises InputError unless the pattern can read something from a log."""
    where = f"[logs] patterns: '{pattern}'"
    try:
        names = regex(pattern).groupindex
    except re.error as error:
        raise InputError(
            f"{where} is not a regex: {error}. Write it in Python's syntax, such as {_EXAMPLE}."
        ) from None
    if not names:
        raise InputError(f"{where} names no group. Name each number to read: {_EXAMPLE}.")


def trigger_of(pattern: str) -> str:
    """The longest word that every match holds, so that lines without it can be skipped."""
    parsed = _parser.parse(pattern)
    if parsed.state.flags & re.IGNORECASE:
        return ""
    literals = "".join(chr(value) if kind is _parser.LITERAL else " " for kind, value in parsed)
    return max(re.split(r"\W", literals), key=len)


def read_patterns(patterns: Sequence[str], text: str) -> Figures:
    """What all the patterns find in one line."""
    figures: Figures = {}
    for pattern in patterns:
        if match := regex(pattern).search(text):
            figures |= numbers(match.groupdict())
    return figures
