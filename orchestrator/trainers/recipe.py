"""What a run trains: the model's shape, the token budget and the learning-rate schedule."""

import math
from dataclasses import dataclass

VOCABULARY = 256  # A token is a byte.
WARMUP_FRACTION = 0.05


@dataclass(frozen=True)
class Recipe:
    """Everything that the loss depends on. A run folder holds one recipe for life."""

    width: int = 32
    layers: int = 2
    heads: int = 2
    seq: int = 32
    batch: int = 16
    tokens: int = 196_608
    lr: float = 0.006
    seed: int = 0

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
        """The rate for a step, counted from 1: a linear warm-up, then a linear decay."""
        warmup = math.ceil(WARMUP_FRACTION * self.total_steps)
        rising = step / warmup
        falling = (self.total_steps + 1 - step) / (self.total_steps + 1 - warmup)
        return self.lr * min(rising, falling)


def initial_std(width: int) -> float:
    """GPT-2's 0.02 at width 1,000. Held at 0.02, tiny models do not improve steadily with size."""
    return math.sqrt(0.4 / width)
