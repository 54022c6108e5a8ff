from typing import Any

from orchestrator.trainers import sigterm
from orchestrator.trainers.recipe import Flags, trainer_command


@trainer_command
def main(**shared: Any) -> None:
    """Train a small GPT, alone or under torchrun or accelerate launch."""
    flags = Flags.parse(**shared)
    sigterm.hold()
    # These import torch, which takes seconds: long enough to be preempted in.
    from orchestrator.trainers.gpt.engine import AccelerateEngine
    from orchestrator.trainers.loop import Loop

    Loop(flags, AccelerateEngine(flags.recipe)).run()


if __name__ == "__main__":
    main()
