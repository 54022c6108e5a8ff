"""What a run trains (shape, tokens and learning-rate schedule), and the flags that set it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

VOCABULARY = 256  # A token is a byte.
WARMUP_FRACTION = 0.05
WARMUP_STEPS = 20  # With --cooldown, so that runs of any length begin alike.


@dataclass(frozen=True)
class Recipe:
    """Everything that the loss depends on."""

    width: int = 32
    layers: int = 2
    heads: int = 2
    seq: int = 32
    batch: int = 16
    tokens: int = 196_608
    lr: float = 0.006
    seed: int = 0
    warmup: int | None = None
    cooldown: int | None = None  # 0 is a constant rate, and None a linear decay throughout.

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.seq

    @property
    def total_steps(self) -> int:
        return math.ceil(self.tokens / self.tokens_per_step)

    @property
    def non_embedding_params(self) -> int:
        return self.layers * (12 * self.width**2 + 13 * self.width) + 2 * self.width

    @property
    def params(self) -> int:
        return self.non_embedding_params + (VOCABULARY + self.seq) * self.width

    def lr_at(self, step: int) -> float:
        """The rate for a step, counted from 1: a linear warm-up, then a decay or a cooldown."""
        end = self.total_steps
        if self.cooldown is None:
            warmup = math.ceil(WARMUP_FRACTION * end) if self.warmup is None else self.warmup
            falling = (end + 1 - step) / max(1, end + 1 - warmup)
        else:
            warmup = WARMUP_STEPS if self.warmup is None else self.warmup
            falling = 1 - math.sqrt(max(0, step - end + self.cooldown) / (self.cooldown + 1))
        return self.lr * min(step / max(1, warmup), falling)

    def continues(self, saved: "Recipe", step: int) -> bool:
        """Whether this recipe trains just as `saved` did up to the step, and goes on."""
        rest = replace(saved, tokens=self.tokens, warmup=self.warmup, cooldown=self.cooldown)
        same_rates = (self.lr_at(each) == saved.lr_at(each) for each in range(1, step + 1))
        return rest == self and step < self.total_steps and all(same_rates)


def initial_std(width: int) -> float:
    """GPT-2's 0.02 at width 1,000. With a fixed 0.02, tiny models improve unevenly with size."""
    return math.sqrt(0.4 / width)


POSITIVE = click.IntRange(min=1)
STEPS = click.IntRange(min=0)
RATE = click.FloatRange(min=0, min_open=True)
FOLDER = click.Path(file_okay=False, path_type=Path)

SHARED_OPTIONS = [
    click.option("--width", type=POSITIVE, default=Recipe.width, help="Hidden size."),
    click.option("--layers", type=POSITIVE, default=Recipe.layers, help="Transformer blocks."),
    click.option("--heads", type=POSITIVE, default=Recipe.heads, help="Attention heads."),
    click.option("--seq", type=POSITIVE, default=Recipe.seq, help="Tokens in a sequence."),
    click.option("--batch", type=POSITIVE, default=Recipe.batch, help="Sequences a step, in all."),
    click.option("--tokens", type=POSITIVE, default=Recipe.tokens, help="Tokens to train on."),
    click.option("--lr", type=RATE, default=Recipe.lr, help="Peak learning rate."),
    click.option("--warmup", type=STEPS, help="Steps of warm-up: 5%, or 20 with --cooldown."),
    click.option("--cooldown", type=STEPS, help="Hold the rate until so many steps are left."),
    click.option("--seed", type=click.IntRange(min=0), default=Recipe.seed, help="Random seed."),
    click.option("--out", type=FOLDER, required=True, help="Run folder, to save and resume in."),
    click.option("--save-every", type=POSITIVE, default=500, help="Steps between checkpoints."),
    click.option("--log-every", type=POSITIVE, default=20, help="Steps between JSON lines."),
]


@dataclass(frozen=True)
class Flags:
    recipe: Recipe
    out: Path
    save_every: int
    log_every: int

    @classmethod
    def parse(cls, out: Path, save_every: int, log_every: int, **choices: Any) -> "Flags":
        recipe = Recipe(**choices)
        require_multiple("--width", recipe.width, of=recipe.heads, what="--heads")
        if (recipe.cooldown or 0) > (steps := recipe.total_steps):
            raise click.UsageError(f"--cooldown is longer than the run. Use {steps} or less.")
        return cls(recipe, out, save_every, log_every)


def trainer_command(main: Callable[..., None]) -> click.Command:
    """Make `main` a command that takes the shared flags, besides any of its own."""
    for option in reversed(SHARED_OPTIONS):
        main = option(main)
    return click.command(context_settings={"show_default": True})(main)


def require_multiple(name: str, value: int, *, of: int, what: str) -> None:
    if value % of:
        raise click.UsageError(
            f"{name} {value} is not a multiple of {what} ({of}). Use {value + -value % of}."
        )
