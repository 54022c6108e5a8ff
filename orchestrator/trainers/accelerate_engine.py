"""A plain torch GPT, and the engine that trains it with accelerate.

The architecture is GPT-2's: pre-norm blocks, biases, learned positions and tied embeddings.
"""

from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.trainers.loop import adamw, make_repeatable
from orchestrator.trainers.recipe import VOCABULARY, Recipe, initial_std, require_multiple


class GPT(nn.Module):
    def __init__(
        self, *, width: int, layers: int, heads: int, seq: int, vocabulary: int = VOCABULARY
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(seq, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            _initialize(module, initial_std(width))

    def forward(self, inputs: Tensor) -> Tensor:
        """From tokens (batch, seq) to the next token's logits (batch, seq, vocabulary)."""
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        hidden = self.blocks(self.tokens(inputs) + self.positions(positions))
        return functional.linear(self.norm(hidden), self.tokens.weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            CausalAttention(heads),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        for branch in (self.attention, self.mlp):
            hidden = hidden + branch(hidden)
        return hidden


class CausalAttention(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, packed: Tensor) -> Tensor:
        batch, seq, _ = packed.shape
        query, key, value = packed.view(batch, seq, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


def _initialize(module: nn.Module, std: float) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=std)
    if isinstance(module, nn.Linear):
        nn.init.zeros_(module.bias)


class AccelerateEngine:
    def __init__(self, recipe: Recipe) -> None:
        make_repeatable(recipe.seed)
        # DDP regroups its gradient buckets after a process's first step, unless it is looking
        # for unused parameters. A resumed run would then add gradients in another order.
        fixed_buckets = DistributedDataParallelKwargs(find_unused_parameters=True)
        # Without cpu=True, ranks that have no GPU would each silently train a separate model.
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
