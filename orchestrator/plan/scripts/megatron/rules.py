"""What Megatron would refuse once it has its GPUs, often with an empty AssertionError."""

import math
from collections.abc import Callable, Iterator

from orchestrator.plan.scripts.megatron.flags import Flags, our_name

TENSOR, PIPELINE, CONTEXT = SPLITS = (
    "tensor-model-parallel-size",
    "pipeline-model-parallel-size",
    "context-parallel-size",
)
HEADS, GROUPS = "num-attention-heads", "num-query-groups"

_UNEVEN_PIPELINE = (
    "decoder-first-pipeline-num-layers",
    "decoder-last-pipeline-num-layers",
    "pipeline-model-parallel-layout",
    "account-for-embedding-in-pipeline-split",
    "account-for-loss-in-pipeline-split",
    "standalone-embedding-stage",
)
_EXCLUSIVE = (
    ("bf16", "fp16"),
    ("lr-warmup-iters", "lr-warmup-fraction"),
    ("train-samples", "lr-warmup-iters"),
)
_PRETRAINED = "To start from other weights, use pretrained-checkpoint."
_SPOILERS = {
    "checkpoint-activations": "makes Megatron exit 0 without training. Use recompute-activations.",
    "finetune": f"would start every attempt at step 0. {_PRETRAINED}",
}


def faults_of(flags: Flags, ranks: int) -> list[str]:
    """Each with a value that would work."""
    return [*_shape(flags), *_splits(flags, ranks), *_schedule(flags), *_clashes(flags)]


def replicas_of(flags: Flags, ranks: int) -> int:
    """The data-parallel size."""
    return max(1, ranks // _model_ranks(flags))


def largest(ceiling: int, works: Callable[[int], bool]) -> int:
    return next(filter(works, range(ceiling, 1, -1)), 1)


def largest_micro_batch(flags: Flags, ranks: int, ceiling: int) -> int:
    share = flags.whole("global-batch-size") // replicas_of(flags, ranks)
    return largest(min(ceiling, share), lambda size: share % size == 0)


def _model_ranks(flags: Flags) -> int:
    return math.prod(map(flags.whole, SPLITS))


def _shape(flags: Flags) -> Iterator[str]:
    hidden, heads = flags.whole("hidden-size"), flags.whole(HEADS)
    if hidden % heads and "kv-channels" not in flags:
        cure = largest(heads, lambda count: hidden % count == 0)
        yield f"{_not_multiple(flags, 'hidden-size', HEADS)}\nUse num_heads {cure}."
    if heads % flags.whole(GROUPS):
        cure = largest(flags.whole(GROUPS), lambda count: heads % count == 0)
        yield f"{_not_multiple(flags, HEADS, GROUPS)}\nUse kv_heads {cure}."
    if (length := flags.whole("seq-length")) > flags.whole("max-position-embeddings", length):
        yield (
            f"{flags.said('seq-length')} is above {flags.said('max-position-embeddings')}.\n"
            f"Use max_position_embeddings {length}."
        )


def _splits(flags: Flags, ranks: int) -> Iterator[str]:
    faults = [fault for split in SPLITS if (fault := _split_fault(flags, split, ranks))]
    model = _model_ranks(flags)
    if ranks % model:
        splits = " × ".join(flags.said(split) for split in SPLITS if flags.whole(split) > 1)
        faults.append(f"gpus {ranks} is not a multiple of {splits}.\nUse gpus {_up(ranks, model)}.")
    # Another split would change the share of the batch, so a cure for that can wait.
    yield from faults or _batch(flags, ranks)


def _split_fault(flags: Flags, split: str, ranks: int) -> str | None:
    if not (obstacle := _obstacle(flags, split, flags.whole(split))):
        return None
    cure = largest(
        flags.whole(split), lambda size: ranks % size == 0 and not _obstacle(flags, split, size)
    )
    return (
        f"{flags.said(obstacle)} cannot be split over {flags.said(split)}.\n"
        f"Use {our_name(split)} {cure}."
    )


def _obstacle(flags: Flags, split: str, size: int) -> str | None:
    """The flag whose value a split of this size would not divide."""
    if size == 1:
        return None
    if split == PIPELINE:
        parts = {} if flags.has_any(*_UNEVEN_PIPELINE) else {"num-layers": size}
    elif split == CONTEXT:
        parts = {"seq-length": 2 * size}  # Each rank takes an early and a late piece.
    else:
        parts = {HEADS: size, "ffn-hidden-size": size}
        if "sequence-parallel" in flags:
            parts["seq-length"] = size
        if size % flags.whole(GROUPS):  # Fewer groups than shards are shared among them.
            parts[GROUPS] = size
    return next((flag for flag, count in parts.items() if flags.whole(flag, count) % count), None)


def _batch(flags: Flags, ranks: int) -> Iterator[str]:
    batch, micro = flags.whole("global-batch-size"), flags.whole("micro-batch-size")
    replicas = replicas_of(flags, ranks)
    if batch % (micro * replicas) == 0:
        return
    sharers = f"{replicas} {'GPUs' if replicas == ranks else 'data-parallel replicas'}"
    if batch % replicas:
        fewer = largest(replicas, lambda count: batch % count == 0) * _model_ranks(flags)
        yield (
            f"global_batch_size {batch} cannot be shared by {sharers}.\n"
            f"Use global_batch_size {_up(batch, micro * replicas)}, or gpus {fewer}."
        )
    else:
        yield (
            f"global_batch_size {batch} is not a multiple of micro_batch_size {micro}"
            f"{f' × {sharers}' if replicas > 1 else ''}.\n"
            f"Use micro_batch_size {largest_micro_batch(flags, ranks, micro)}."
        )


def _schedule(flags: Flags) -> Iterator[str]:
    if flags.number("min-lr") > (rate := flags.number("lr")):
        yield f"{flags.said('min-lr')} is above {flags.said('lr')}.\nUse min_lr {rate / 10:g}."
    span = "lr-decay-iters" if "lr-decay-iters" in flags else "train-iters"
    if span in flags and flags.whole("lr-warmup-iters", 0, least=0) >= flags.whole(span):
        yield (
            f"{flags.said('lr-warmup-iters')} is not below {flags.said(span)}.\n"
            f"Use lr_warmup_iters {flags.whole(span) // 10}."
        )


def _clashes(flags: Flags) -> Iterator[str]:
    for one, other in _EXCLUSIVE:
        if one in flags and other in flags:
            yield f"Megatron takes {one} or {other}, not both. Set one to false in [args]."
    yield from (f"{flag} {why}" for flag, why in _SPOILERS.items() if flag in flags)
    if flags.get("load") != flags.get("save"):
        yield f"load differs from save, so the run could not resume. {_PRETRAINED}"


def _not_multiple(flags: Flags, flag: str, of: str) -> str:
    return f"{flags.said(flag)} is not a multiple of {flags.said(of)}."


def _up(number: int, step: int) -> int:
    return number + -number % step
