"""Megatron's checks of its flags, made before submission so that no job queues only to fail."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.model.errors import RowError

# The template's names for flags. Messages use them, since those are what the user sets.
_OUR_NAMES = {
    "num-attention-heads": "num_heads",
    "num-query-groups": "kv_heads",
    "tensor-model-parallel-size": "tensor_parallel",
    "pipeline-model-parallel-size": "pipeline_parallel",
    "context-parallel-size": "context_parallel",
    "lr": "learning_rate",
}


def our_name(flag: str) -> str:
    return _OUR_NAMES.get(flag, flag.replace("-", "_"))


class Flags(dict[str, Any]):
    """Values by flag, without its dashes. A flag that is off is absent."""

    def number(self, flag: str) -> float:
        try:
            return float(self[flag])
        except (TypeError, ValueError):
            raise RowError(f"{our_name(flag)} is {self[flag]!r}. Use a number.") from None

    def whole(self, flag: str, default: int = 1, least: int = 1) -> int:
        if flag not in self:
            return default
        number = self.number(flag)
        if not number.is_integer() or number < least:
            raise RowError(
                f"{our_name(flag)} is {self[flag]}. Use a whole number, {least} or more."
            )
        return int(number)

    def words(self, flag: str) -> list[str]:
        value = self.get(flag, [])
        return [str(item) for item in (value if isinstance(value, list) else [value])]

    def has_any(self, *flags: str) -> bool:
        return not self.keys().isdisjoint(flags)

    def shown(self, flag: str) -> str:
        """The setting as a message shows it: `num_heads 12`."""
        return f"{our_name(flag)} {self.get(flag, 1)}"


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
    ("lr-warmup-samples", "lr-warmup-fraction"),
    ("train-samples", "lr-warmup-iters"),
    ("train-samples", "lr-decay-iters"),
    ("train-iters", "lr-warmup-samples"),
    ("train-iters", "lr-decay-samples"),
    ("train-iters", "rampup-batch-size"),
    ("override-opt-param-scheduler", "use-checkpoint-opt-param-scheduler"),
)
_STYLES = {
    "lr-decay-style": ("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    "lr-wsd-decay-style": ("exponential", "linear", "cosine", "minus_sqrt"),
    "weight-decay-incr-style": ("constant", "linear", "cosine"),
}
_SEARCH_LIMIT = 2**16  # Bounds the search for a value that works, however large a cell is.
_PRETRAINED = "To start from other weights, use pretrained-checkpoint."
_HARMFUL_FLAGS = {
    "checkpoint-activations": "makes Megatron exit 0 without training. Use recompute-activations.",
    "finetune": f"would start every attempt at step 0. {_PRETRAINED}",
}
_HARMFUL_TO_A_BRANCH = {
    "ckpt-step": "would take each attempt back to that step",
    "no-load-optim": "would drop the optimizer's state and the schedule's position",
    "use-checkpoint-opt-param-scheduler": "would keep the parent's schedule",
    "use-checkpoint-opt_param-scheduler": "would keep the parent's schedule",
}


def faults_of(flags: Flags, ranks: int) -> list[str]:
    """All that Megatron would refuse in these flags, each with a value that would work."""
    schedule = [*_styles(flags), *_rates(flags), *_lengths(flags), *_weight_decay(flags)]
    return [*_shape(flags), *_splits(flags, ranks), *schedule, *_clashes(flags)]


def branch_faults(flags: Flags) -> Iterator[str]:
    for flag, why in _HARMFUL_TO_A_BRANCH.items():
        if flag in flags:
            yield f"{flag} {why}. Remove it: a branch resumes from its parent's step by itself."


def replicas_of(flags: Flags, ranks: int) -> int:
    """The data-parallel size."""
    return max(1, ranks // _model_ranks(flags))


def largest(ceiling: int, works: Callable[[int], bool]) -> int:
    return next(filter(works, range(min(ceiling, _SEARCH_LIMIT), 1, -1)), 1)


def largest_micro_batch(flags: Flags, ranks: int, ceiling: int) -> int:
    share = flags.whole("global-batch-size") // replicas_of(flags, ranks)
    return largest(min(ceiling, share), lambda size: share % size == 0)


def _model_ranks(flags: Flags) -> int:
    return math.prod(map(flags.whole, SPLITS))


def _shape(flags: Flags) -> Iterator[str]:
    hidden, heads = flags.whole("hidden-size"), flags.whole(HEADS)
    if hidden % heads and "kv-channels" not in flags:
        fix = largest(heads, lambda count: hidden % count == 0)
        yield f"{_not_multiple(flags, 'hidden-size', HEADS)}\nUse num_heads {fix}."
    if heads % flags.whole(GROUPS):
        fix = largest(flags.whole(GROUPS), lambda count: heads % count == 0)
        yield f"{_not_multiple(flags, HEADS, GROUPS)}\nUse kv_heads {fix}."
    if (length := flags.whole("seq-length")) > flags.whole("max-position-embeddings", length):
        yield (
            f"{flags.shown('seq-length')} is above {flags.shown('max-position-embeddings')}.\n"
            f"Use max_position_embeddings {length}."
        )


def _splits(flags: Flags, ranks: int) -> Iterator[str]:
    faults = [fault for split in SPLITS if (fault := _split_fault(flags, split, ranks))]
    model = _model_ranks(flags)
    if ranks % model:
        splits = " × ".join(flags.shown(split) for split in SPLITS if flags.whole(split) > 1)
        faults.append(
            f"gpus {ranks} is not a multiple of {splits}.\nUse gpus {_round_up(ranks, model)}."
        )
    # Correcting a split changes the number of replicas, so the batch is checked only after that.
    yield from faults or _batch(flags, ranks)


def _split_fault(flags: Flags, split: str, ranks: int) -> str | None:
    if not (obstacle := _obstacle(flags, split, flags.whole(split))):
        return None
    fix = largest(
        flags.whole(split), lambda size: ranks % size == 0 and not _obstacle(flags, split, size)
    )
    return (
        f"{flags.shown(obstacle)} cannot be split over {flags.shown(split)}.\n"
        f"Use {our_name(split)} {fix}."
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
            f"Use global_batch_size {_round_up(batch, micro * replicas)}, or gpus {fewer}."
        )
    else:
        yield (
            f"global_batch_size {batch} is not a multiple of micro_batch_size {micro}"
            f"{f' × {sharers}' if replicas > 1 else ''}.\n"
            f"Use micro_batch_size {largest_micro_batch(flags, ranks, micro)}."
        )


def _styles(flags: Flags) -> Iterator[str]:
    for flag, styles in _STYLES.items():
        if flag in flags and flags[flag] not in styles:
            yield f"Megatron has no {flags.shown(flag)}.\nUse one of {', '.join(styles)}."


def _rates(flags: Flags) -> Iterator[str]:
    rate = flags.number("lr")
    for flag in ("min-lr", "lr-warmup-init"):
        if flag in flags and flags.number(flag) > rate:
            fix = f"Use {our_name(flag)} {rate / 10:g}."
            yield f"{flags.shown(flag)} is above {flags.shown('lr')}.\n{fix}"
    for flag in ("min-lr", "weight-decay", "start-weight-decay"):
        if flag in flags and flags.number(flag) < 0:
            yield f"{flags.shown(flag)} is negative.\nUse {our_name(flag)} 0."


def _lengths(flags: Flags) -> Iterator[str]:
    """A run's length is in samples or in iterations. Megatron ignores flags in the other unit."""
    unit = "samples" if "train-samples" in flags else "iters"
    span = f"lr-decay-{unit}" if f"lr-decay-{unit}" in flags else f"train-{unit}"
    warmup, decay, tenth = f"lr-warmup-{unit}", f"lr-wsd-decay-{unit}", flags.whole(span) // 10
    if flags.whole(warmup, 0, least=0) >= flags.whole(span):
        fix = f"Use {our_name(warmup)} {tenth}."
        yield f"{flags.shown(warmup)} is not below {flags.shown(span)}.\n{fix}"
    if "lr-warmup-fraction" in flags and flags.number("lr-warmup-fraction") >= 1:
        yield f"{flags.shown('lr-warmup-fraction')} is not below 1.\nUse lr_warmup_fraction 0.01."
    if flags.get("lr-decay-style") != "WSD":
        return
    fix = f"Set {decay} = {max(tenth, 1)} in [args]."
    if decay not in flags:
        yield f"lr_decay_style WSD needs the length of its decay.\n{fix}"
    elif flags.whole(decay, least=0) > flags.whole(span):
        yield f"{flags.shown(decay)} is above {flags.shown(span)}.\n{fix}"


def _weight_decay(flags: Flags) -> Iterator[str]:
    ends = start, end = "start-weight-decay", "end-weight-decay"
    if flags.get("weight-decay-incr-style", "constant") == "constant":
        if flags.has_any(*ends):
            yield f'{start} and {end} need weight-decay-incr-style = "linear" in [args].'
    elif start not in flags or end not in flags:
        yield f"{flags.shown('weight-decay-incr-style')} needs {start} and {end} in [args]."
    elif flags.number(start) > flags.number(end):
        yield f"{flags.shown(start)} is above {flags.shown(end)}. Swap them."


def _clashes(flags: Flags) -> Iterator[str]:
    for one, other in _EXCLUSIVE:
        if one in flags and other in flags:
            yield f"Megatron takes {one} or {other}, not both. Set one to false in [args]."
    yield from (f"{flag} {why}" for flag, why in _HARMFUL_FLAGS.items() if flag in flags)
    if flags.get("load") != flags.get("save"):
        yield f"load differs from save, so the run could not resume. {_PRETRAINED}"


def _not_multiple(flags: Flags, flag: str, of: str) -> str:
    return f"{flags.shown(flag)} is not a multiple of {flags.shown(of)}."


def _round_up(number: int, step: int) -> int:
    return number + -number % step
