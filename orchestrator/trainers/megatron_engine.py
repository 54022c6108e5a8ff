"""The engine that trains megatron-core's GPTModel, in tensor shards and pipeline stages.

The optimizer is torch's AdamW, since Megatron's own needs CUDA.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.optimizer import (
    get_param_id_to_sharded_param_map,
    optim_state_to_sharding_state,
)
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from orchestrator.trainers.loop import adamw, make_repeatable
from orchestrator.trainers.recipe import VOCABULARY, Recipe, initial_std


class MegatronEngine:
    def __init__(self, recipe: Recipe, *, tp: int, pp: int) -> None:
        self.device = _join_ranks(recipe.seed, tp, pp)
        self._recipe = recipe
        self._tp = tp
        self._pp = pp
        self._model = _build_stage(recipe, tp, pp).to(self.device)
        self._replica = DistributedDataParallel(
            self._model.config, DistributedDataParallelConfig(), self._model
        )
        self.optimizer = adamw(self._model.parameters())

    def backward(self, batch: Tensor) -> float:
        self._replica.zero_grad_buffer()
        share = self._run_schedule(batch, forward_only=False)
        for parameter in self._model.parameters():
            parameter.grad = parameter.main_grad
        return share

    def evaluate(self, batch: Tensor) -> float:
        return self._run_schedule(batch, forward_only=True)

    def save(self, folder: Path) -> None:
        dist_checkpointing.save(self._sharded_state(), str(folder))

    def load(self, folder: Path) -> None:
        self._allocate_moments()
        state = dist_checkpointing.load(self._sharded_state(), str(folder))
        self._model.load_state_dict(state["model"])
        for moments in state["optimizer"]["state"].values():
            moments["step"] = torch.tensor(state["optimizer_step"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _run_schedule(self, batch: Tensor, *, forward_only: bool) -> float:
        replicas: int = parallel_state.get_data_parallel_world_size()
        ours = batch.chunk(replicas)[parallel_state.get_data_parallel_rank()].to(self.device)
        micro_batches = ours.chunk(self._pp)  # The fewest that keep every stage busy.
        losses: list[float] = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=iter(micro_batches),
            model=[self._replica],
            num_microbatches=len(micro_batches),
            seq_length=self._recipe.seq,
            micro_batch_size=len(micro_batches[0]),
            forward_only=forward_only,
        )
        # Only the last stage has losses, and each of its tensor shards has the same ones.
        return sum(losses) / (len(micro_batches) * replicas * self._tp)

    def _sharded_state(self) -> dict[str, Any]:
        """AdamW's moments are sharded like their parameters, so any layout can load them."""
        model = self._model.sharded_state_dict()
        optimizer = self.optimizer.state_dict()
        step = optimizer["state"][0]["step"].item()
        shards = get_param_id_to_sharded_param_map(model, self._model.parameters())
        optim_state_to_sharding_state(optimizer, shards, exclude_keys=("step",))
        return {"model": model, "optimizer": optimizer, "optimizer_step": step}

    def _allocate_moments(self) -> None:
        """A checkpoint loads into existing tensors, and AdamW creates them in its first step."""
        for parameter in self._model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _join_ranks(seed: int, tp: int, pp: int) -> torch.device:
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        _patch_for_cpu()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    parallel_state.initialize_model_parallel(tp, pp)
    # Each pipeline stage gets its own seed, or all stages would start with the same weights.
    make_repeatable(seed * pp + parallel_state.get_pipeline_model_parallel_rank())
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
    return device


def _patch_for_cpu() -> None:
    """megatron-core assumes CUDA. Point the CUDA calls that this trainer reaches at the CPU."""
    torch_zeros = torch.zeros

    def zeros(*args: Any, **options: Any) -> Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return torch_zeros(*args, **options)

    patches: list[tuple[object, str, object]] = [
        # Megatron allocates its scratch, gradient and pipeline buffers on this device.
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        # The schedules create their token counter with device="cuda".
        (torch, "zeros", zeros),
        # Pipeline transfers and checkpoint staging wait for the GPU.
        (torch.cuda, "synchronize", lambda: None),
        # The last stage moves its copy of the tied embedding to the GPU.
        (Tensor, "cuda", lambda tensor: tensor),
        # Attention forks CUDA's random state for dropout, even when dropout is off.
        (CudaRNGStatesTracker, "fork", lambda *_: nullcontext()),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def _build_stage(recipe: Recipe, tp: int, pp: int) -> Any:
    config = TransformerConfig(
        num_layers=recipe.layers,
        hidden_size=recipe.width,
        num_attention_heads=recipe.heads,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
        init_method_std=initial_std(recipe.width),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,  # Draws whole matrices, so the weights do not depend on tp.
        finalize_model_grads_func=finalize_model_grads,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=VOCABULARY,
        max_sequence_length=recipe.seq,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )


def _forward(
    micro_batches: Iterator[Tensor], stage: nn.Module
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, float]]]:
    tokens = next(micro_batches)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    positions = torch.arange(inputs.shape[1], device=tokens.device)
    is_future = positions > positions[:, None]
    output = stage(inputs, positions.expand_as(inputs), is_future[None, None], labels=targets)
    return output, _mean_loss


def _mean_loss(token_losses: Tensor) -> tuple[Tensor, float]:
    """The loss as a tensor to differentiate, and as a number for the schedule to return."""
    loss = token_losses.mean()
    return loss, loss.item()
