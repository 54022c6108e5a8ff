"""The reference trainer on torch and accelerate, with data parallelism."""

from typing import Any

from orchestrator.trainers import process
from orchestrator.trainers.recipe import Flags, trainer_command


@trainer_command
def main(**shared: Any) -> None:
    """Train a small GPT, alone or under torchrun or accelerate launch."""
    flags = Flags.parse(**shared)
    process.set_up()
    # Importing torch takes seconds, so it comes after SIGTERM is blocked.
    from orchestrator.trainers.accelerate_engine import AccelerateEngine
    from orchestrator.trainers.loop import Loop

    Loop(flags, AccelerateEngine(flags.recipe)).run()


if __name__ == "__main__":
    main()
