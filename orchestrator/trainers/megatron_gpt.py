"""The reference trainer on megatron-core, with tensor, pipeline and data parallelism."""

import os
import warnings
from typing import Any

import click

from orchestrator.trainers import process
from orchestrator.trainers.recipe import (
    POSITIVE,
    VOCABULARY,
    Flags,
    require_multiple,
    trainer_command,
)


@trainer_command
@click.option("--tp", type=POSITIVE, default=1, help="Ranks that share each layer.")
@click.option("--pp", type=POSITIVE, default=1, help="Pipeline stages.")
def main(tp: int, pp: int, **shared: Any) -> None:
    """Train megatron-core's GPTModel under torchrun. Ranks beyond tp × pp are data-parallel."""
    flags = Flags.parse(**shared)
    _check_layout(flags, tp, pp)
    process.set_up()
    # Compiling Megatron's fused functions would add seconds to every attempt.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # Silence each rank's warnings about missing optional kernels and Megatron's deprecated calls.
    warnings.filterwarnings("ignore", module=r"megatron|torch\.distributed\.checkpoint")
    # Importing torch takes seconds, so it comes after SIGTERM is blocked.
    from orchestrator.trainers.loop import Loop
    from orchestrator.trainers.megatron_engine import MegatronEngine

    Loop(flags, MegatronEngine(flags.recipe, tp=tp, pp=pp)).run()


def _check_layout(flags: Flags, tp: int, pp: int) -> None:
    if "WORLD_SIZE" not in os.environ:
        raise click.UsageError("Start this trainer with torchrun, even for one process.")
    ranks = int(os.environ["WORLD_SIZE"])
    require_multiple("World size", ranks, of=tp * pp, what="--tp × --pp")
    require_multiple("--heads", flags.recipe.heads, of=tp, what="--tp")
    require_multiple("--layers", flags.recipe.layers, of=pp, what="--pp")
    require_multiple("--batch", flags.recipe.batch, of=ranks // tp, what="replicas × --pp")
    if VOCABULARY % tp:
        raise click.UsageError(f"--tp must divide the {VOCABULARY} tokens. Use a power of two.")


if __name__ == "__main__":
    main()
