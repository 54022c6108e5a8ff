"""What differs between the trainers: how a model is spread over ranks, run and stored."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn


class Engine(Protocol):
    """Every rank is given the whole batch, and returns its share of the loss.

    The shares of all ranks add up to the batch's mean loss.
    """

    device: torch.device
    optimizer: torch.optim.Optimizer

    def backward(self, batch: Tensor) -> float:
        """Leave the gradient of the whole batch on this rank's parameters."""

    def evaluate(self, batch: Tensor) -> float: ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """The training loop sets the learning rate before each step."""
    return torch.optim.AdamW(parameters, lr=0.0, betas=(0.9, 0.95), fused=True)


def make_repeatable(seed: int) -> None:
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        # Some of CUDA's fastest kernels add in an order that changes from call to call.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
