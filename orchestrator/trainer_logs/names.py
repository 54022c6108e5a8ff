"""The names under which trainers report their step, their target and their losses.

Each list has the best name first, for a record that holds several. A loss's name matches in any
case, punctuation and order of words, so `val_loss` also stands for `val/loss` and `Loss/val`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

Split = Literal["train", "val", "test"]

LONGEST_NAME = 100

TRAINING_WORDS = ("train", "training")
VALIDATION_WORDS = (
    *("val", "valid", "validation", "eval"),
    *("evaluation", "validating", "dev", "heldout"),
)
TEST_WORDS = ("test", "testing")

TRAIN_LOSS_NAMES = (
    *(
        shape.format(word)
        for shape in ("{}_loss", "{}_loss_step", "reduced_{}_loss")
        for word in TRAINING_WORDS
    ),
    *("loss_step", "loss", "lm_loss"),
    *(f"{word}_lm_loss" for word in TRAINING_WORDS),
)
VAL_LOSS_NAMES = tuple(
    shape.format(word)
    # Hugging Face's Trainer puts `eval_` before the name of each of several evaluation sets.
    for shape in ("{}_loss", "{}_loss_epoch", "{}_lm_loss", "{}_lm_loss_epoch", "eval_{}_loss")
    for word in VALIDATION_WORDS
)
STEP_NAMES = (
    *("step", "global_step", "iteration", "iter", "global_steps", "current_step", "current_steps"),
    *("iter_num", "train/global_step", "trainer/global_step", "_step"),
)
_SPELT_EXACTLY = {
    "step": STEP_NAMES,
    "total_steps": ("total_steps", "max_steps", "train_iters", "max_iters"),
    "tokens_per_second": ("tokens_per_second", "tokens_per_sec"),
}


def words_of(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", name.lower()))


def split_of(name: str) -> Split | None:
    """The data that a name such as `dev` or `eval/c4-test` stands for. A test set outranks all."""
    words = {word.rstrip("0123456789") for word in words_of(name)}
    if not words.isdisjoint(TEST_WORDS):
        return "test"
    if not words.isdisjoint(VALIDATION_WORDS):
        return "val"
    return None if words.isdisjoint(TRAINING_WORDS) else "train"


def figure_of(name: str) -> str | None:
    """Our name for what a trainer calls so, such as `val_loss` for `eval/loss`."""
    match = _match(name)
    return match[0] if match else None


def standard_names(names: Iterable[str]) -> dict[str, str]:
    """For each of our figures that is among these names, the best of its names."""
    best: dict[str, tuple[int, str]] = {}
    for name in names:
        if match := _match(name):
            figure, rank = match
            if figure not in best or name == figure or rank < best[figure][0]:
                best[figure] = rank, name
    return {figure: name for figure, (_, name) in best.items()}


def _match(name: str) -> tuple[str, int] | None:
    return _cached_match(name) if len(name) <= LONGEST_NAME else None


@lru_cache(maxsize=1024)
def _cached_match(name: str) -> tuple[str, int] | None:
    """The figure, and the name's place in its list."""
    for figure, names in _SPELT_EXACTLY.items():
        if name in names:
            return figure, names.index(name)
    if "loss" in (words := words_of(name)):
        for figure, names in (("train_loss", TRAIN_LOSS_NAMES), ("val_loss", VAL_LOSS_NAMES)):
            for rank, known in enumerate(names):
                if words == set(known.split("_")):
                    return figure, rank
    return None
