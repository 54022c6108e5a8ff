"""The format that any trainer can print: one JSON object a line."""

import json
from typing import Any

from orchestrator.logs.report import Figures, Report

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
