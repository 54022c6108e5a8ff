"""megatron-core assumes CUDA. These patches point the calls on our path at the CPU."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker


def install() -> None:
    patches: list[tuple[object, str, object]] = [
        # Scratch, gradient and pipeline buffers.
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        # The schedules' token counter.
        (torch, "zeros", _on_cpu(torch.zeros)),
        # Pipeline transfers and checkpoint staging.
        (torch.cuda, "synchronize", lambda: None),
        # The last stage's copy of the tied embedding.
        (torch.Tensor, "cuda", lambda tensor: tensor),
        # Attention enters it for dropout, even when dropout is off.
        (CudaRNGStatesTracker, "fork", lambda *_: nullcontext()),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def _on_cpu(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(create)
    def create_on_cpu(*args: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return create(*args, **options)

    return create_on_cpu
