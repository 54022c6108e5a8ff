"""The command line that both trainers share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from orchestrator.trainers.recipe import Recipe

POSITIVE = click.IntRange(min=1)
RATE = click.FloatRange(min=0, min_open=True)
FOLDER = click.Path(file_okay=False, path_type=Path)

SHARED = [
    click.option("--width", type=POSITIVE, default=Recipe.width, help="Hidden size."),
    click.option("--layers", type=POSITIVE, default=Recipe.layers, help="Transformer blocks."),
    click.option("--heads", type=POSITIVE, default=Recipe.heads, help="Attention heads."),
    click.option("--seq", type=POSITIVE, default=Recipe.seq, help="Tokens in a sequence."),
    click.option("--batch", type=POSITIVE, default=Recipe.batch, help="Sequences a step, in all."),
    click.option("--tokens", type=POSITIVE, default=Recipe.tokens, help="Tokens to train on."),
    click.option("--lr", type=RATE, default=Recipe.lr, help="Peak learning rate."),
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
        return cls(recipe, out, save_every, log_every)


def trainer_command(main: Callable[..., None]) -> click.Command:
    """Make `main` a command that takes the shared flags, besides any of its own."""
    for option in reversed(SHARED):
        main = option(main)
    return click.command(context_settings={"show_default": True})(main)


def require_multiple(name: str, value: int, *, of: int, what: str) -> None:
    if value % of:
        raise click.UsageError(
            f"{name} {value} is not a multiple of {what} ({of}). Use {value + -value % of}."
        )
