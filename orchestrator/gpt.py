"""Arithmetic for GPT models: parameter counts, FLOPs per token, and GPUs' peak speeds.

The defaults are Megatron's: a GELU MLP four times as wide as the model, LayerNorm, biases, learned
positions and tied embeddings. Templates call these functions, so a bad shape is a ValueError that
names the argument.
"""

import re
from numbers import Real

GPT2_VOCAB = 50304  # 50,257, padded to a multiple of 128 as Megatron pads it.
DEFAULT_SEQ = 2048

# The makers' dense bf16 figures, without sparsity. The first entry whose words all appear wins.
_PEAK_TFLOPS = {
    "GB200": 2500.0,
    "B200": 2250.0,
    "GH200": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "H100 NVL": 835.0,
    "H100 PCIE": 756.0,
    "H100": 989.0,
    "H800 PCIE": 756.0,
    "H800": 989.0,
    "H20": 148.0,
    "A100": 312.0,
    "A800": 312.0,
    "A40": 149.7,
    "A30": 165.0,
    "A10": 125.0,
    "L40S": 362.0,
    "L40": 181.0,
    "L4": 121.0,
    "A6000": 154.8,
    "4090": 165.2,
    "3090": 71.0,
    "MI300X": 1307.0,
}
_SLOWER_VARIANTS = {"MIG", "LAPTOP"}  # These share a card's name but not its peak.


def gpt_params(
    layers: int,
    hidden: int,
    heads: int | None = None,
    *,
    vocab: int = GPT2_VOCAB,
    seq: int = DEFAULT_SEQ,
    kv_heads: int | None = None,
    ffn: int | None = None,
    swiglu: bool = False,
    tied: bool = True,
    learned_positions: bool = True,
    bias: bool = True,
    rms_norm: bool = False,
    embeddings: bool = True,
) -> int:
    """The exact number of trainable parameters.

    `kv_heads` is 1 for multi-query attention and the number of groups for grouped-query attention.
    `bias` is for the linear layers; a LayerNorm always has one, and `rms_norm` never does.
    `embeddings=False` leaves out the token and position tables and the output layer.
    """
    _require_counts(layers=layers, hidden=hidden, vocab=vocab, seq=seq)
    linears = _linears(hidden, heads, kv_heads, ffn, swiglu)
    norm = hidden if rms_norm else 2 * hidden
    block = 2 * norm + sum((inputs + bias) * outputs for inputs, outputs in linears)
    table_rows = (vocab if tied else 2 * vocab) + (seq if learned_positions else 0)
    return int(layers * block + norm + (table_rows * hidden if embeddings else 0))


def gpt_flops(
    layers: int,
    hidden: int,
    heads: int | None = None,
    *,
    vocab: int = GPT2_VOCAB,
    seq: int = DEFAULT_SEQ,
    kv_heads: int | None = None,
    ffn: int | None = None,
    swiglu: bool = False,
    causal: bool = False,
) -> int:
    """The FLOPs of training on one token: matrix products only, forward and backward.

    A multiply-add is two FLOPs, the backward pass is twice the forward, and nothing is recomputed.
    Attention is charged for the whole `seq` × `seq` matrix, as torch's FlopCounterMode charges it.
    `causal=True` charges for the unmasked half, as Megatron's throughput log does.
    """
    _require_counts(layers=layers, hidden=hidden, vocab=vocab, seq=seq)
    linears = _linears(hidden, heads, kv_heads, ffn, swiglu)
    weights = sum(inputs * outputs for inputs, outputs in linears)
    attention = seq * hidden * (1 if causal else 2)
    return int(6 * (layers * (weights + attention) + hidden * vocab))


def peak_tflops(gpu_name: str) -> float | None:
    """The dense bf16 peak of a GPU named as nvidia-smi names it, or None if it is not known."""
    words = set(re.findall(r"[A-Z0-9]+", gpu_name.upper()))
    if words & _SLOWER_VARIANTS:
        return None
    return next((peak for name, peak in _PEAK_TFLOPS.items() if words >= set(name.split())), None)


def _linears(
    hidden: int, heads: int | None, kv_heads: int | None, ffn: int | None, swiglu: bool
) -> list[tuple[int, int]]:
    """The inputs and outputs of each linear layer in one block."""
    if ffn is None:
        # Megatron narrows a gated MLP so that its three matrices cost what the plain two do.
        ffn = max(64, 8 * hidden // 3 // 64 * 64) if swiglu else 4 * hidden
    _require_counts(ffn=ffn)
    return [
        (hidden, hidden + 2 * _kv_width(hidden, heads, kv_heads)),
        (hidden, hidden),
        (hidden, 2 * ffn if swiglu else ffn),
        (ffn, hidden),
    ]


def _kv_width(hidden: int, heads: int | None, kv_heads: int | None) -> int:
    if kv_heads is None:
        return hidden
    if heads is None:
        raise ValueError("kv_heads needs heads too")
    _require_counts(heads=heads, kv_heads=kv_heads)
    if hidden % heads:
        raise ValueError(f"hidden {hidden} is not a multiple of heads {heads}")
    if heads % kv_heads:
        raise ValueError(f"heads {heads} is not a multiple of kv_heads {kv_heads}")
    return hidden // heads * kv_heads


def _require_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Real) or count < 1 or count % 1:
            raise ValueError(f"{name} must be a positive whole number, not {count!r}")
