"""The whole model on every rank, each taking a slice of the batch."""

from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor
from torch.nn import functional

from orchestrator.trainers.engine import adamw, make_repeatable
from orchestrator.trainers.flags import require_multiple
from orchestrator.trainers.gpt.model import GPT
from orchestrator.trainers.recipe import Recipe


class AccelerateEngine:
    def __init__(self, recipe: Recipe) -> None:
        make_repeatable(recipe.seed)
        # DDP regroups its gradient buckets after a process's first step, unless it is looking
        # for unused parameters. A resumed run would then add gradients in another order.
        fixed_buckets = DistributedDataParallelKwargs(find_unused_parameters=True)
        # Without cpu=True, ranks that have no GPU each train alone, and nothing says so.
        self._accelerator = Accelerator(
            cpu=not torch.cuda.is_available(), kwargs_handlers=[fixed_buckets]
        )
        self._replicas: int = self._accelerator.num_processes
        require_multiple("--batch", recipe.batch, of=self._replicas, what="the number of ranks")
        self.device: torch.device = self._accelerator.device
        model = GPT(width=recipe.width, layers=recipe.layers, heads=recipe.heads, seq=recipe.seq)
        model.to(self.device)
        self._model, self.optimizer = self._accelerator.prepare(model, adamw(model.parameters()))

    def backward(self, batch: Tensor) -> float:
        loss = self._loss(batch)
        self._accelerator.backward(loss)
        return loss.item() / self._replicas

    def evaluate(self, batch: Tensor) -> float:
        return self._loss(batch).item() / self._replicas

    def save(self, folder: Path) -> None:
        self._accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self._accelerator.load_state(str(folder))

    def _loss(self, batch: Tensor) -> Tensor:
        ours = batch.chunk(self._replicas)[self._accelerator.process_index].to(self.device)
        logits = self._model(ours[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), ours[:, 1:].flatten())
