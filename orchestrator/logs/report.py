"""What one line says about the run, in whatever format it said it."""

from msgspec import Struct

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
