"""Sheets to run: IsoFLOP curves for a list of budgets, or a plain grid."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.gpt import DEFAULT_SEQ, GPT2_VOCAB, gpt_flops, gpt_params, peak_tflops
from orchestrator.model.errors import InputError
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, USUAL_TOKENS_PER_PARAM
from orchestrator.scaling.quantities import scientific
from orchestrator.scaling.shapes import Shape, ladder
from orchestrator.sheet import Value, column_name

GPUS_PER_NODE = 8

_USABLE_MEMORY = 0.8  # The rest goes to fragmentation, buffers and the CUDA context.
_BYTES_PER_PARAM = 18  # A bf16 weight, and in fp32 its copy, its gradient and Adam's two moments.
_BYTES_PER_ACTIVATION = 34  # A token, layer and hidden unit, with flash attention.
_BYTES_PER_LOGIT = 10  # The bf16 logit, and its fp32 copy and gradient.


@dataclass(frozen=True)
class Cluster:
    peak_tflops: float
    mfu: float
    memory_gb: float
    max_gpus: int
    max_hours: float


@dataclass(frozen=True)
class Model:
    shape: Shape
    vocab: int
    seq: int

    @property
    def params(self) -> int:
        return gpt_params(self.shape.layers, self.shape.hidden, vocab=self.vocab, seq=self.seq)

    @property
    def flops_per_token(self) -> int:
        return gpt_flops(self.shape.layers, self.shape.hidden, vocab=self.vocab, seq=self.seq)


@dataclass(frozen=True)
class Layout:
    gpus: int
    tensor_parallel: int
    pipeline_parallel: int
    micro_batch: int
    hours: float


def lay_out(model: Model, batch: int, steps: int, cluster: Cluster) -> Layout:
    """On the fewest GPUs that end in time, or else on as many as the run can use.

    Every count here is a power of two, like `batch`, so each divides the next and fills its nodes.
    """
    tensor, pipeline = _split(model, cluster)
    flops = model.flops_per_token * model.seq * batch * steps
    gpu_hours = flops / (cluster.peak_tflops * 1e12 * cluster.mfu) / 3600
    share = tensor * pipeline
    # A pipeline idles unless it has several micro-batches for each stage.
    sequences = max(1, batch // (4 * pipeline)) if pipeline > 1 else batch
    choices = list(_powers_of_two(min(sequences, cluster.max_gpus // share)))
    in_time = (n for n in choices if gpu_hours / (n * share) <= cluster.max_hours)
    replicas = next(in_time, choices[-1])
    micro_batch = max(
        size
        for size in _powers_of_two(sequences // replicas)
        if _fits(model, tensor, pipeline, size, cluster)
    )
    gpus = replicas * share
    return Layout(gpus, tensor, pipeline, micro_batch, gpu_hours / gpus)


def _split(model: Model, cluster: Cluster) -> tuple[int, int]:
    """The fewest tensor shards × pipeline stages that hold the model. Shards stay in one node."""
    for share in _powers_of_two(cluster.max_gpus):
        for tensor in reversed(list(_powers_of_two(min(share, GPUS_PER_NODE)))):
            pipeline = share // tensor
            divides = not (model.shape.heads % tensor or model.shape.layers % pipeline)
            if divides and not model.seq % tensor and _fits(model, tensor, pipeline, 1, cluster):
                return tensor, pipeline
    raise InputError(
        f"Shape {model.shape} cannot be split over {cluster.max_gpus} GPUs or fewer of"
        f" {cluster.memory_gb:g} GB. Raise --max-gpus or --gpu-memory, or use smaller shapes."
    )


def _fits(model: Model, tensor: int, pipeline: int, micro_batch: int, cluster: Cluster) -> bool:
    weights = _BYTES_PER_PARAM * model.params / pipeline
    # A pipeline does not divide these: its first stage holds a micro-batch for every stage.
    per_token = _BYTES_PER_ACTIVATION * model.shape.hidden * model.shape.layers
    activations = micro_batch * model.seq * (per_token + _BYTES_PER_LOGIT * model.vocab)
    return (weights + activations) / tensor <= _USABLE_MEMORY * cluster.memory_gb * 1e9


def _powers_of_two(limit: int) -> Iterator[int]:
    return (1 << power for power in range(limit.bit_length()))


Axes = Mapping[str, Sequence[Value]]

_MOST_ROWS = 100_000
_FEWEST_SIZES = 3  # A parabola needs three points.
_FEWEST_STEPS = 100
_ENOUGH_STEPS = 2000  # With fewer, a run's loss says more about its batch than about its size.
_SMALLEST_BATCH = 8


def design(
    budgets: float | Iterable[float],
    *,
    sizes: int = 7,
    spread: float = 4.0,
    tokens_per_param: float = USUAL_TOKENS_PER_PARAM,
    shapes: Iterable[Shape] = (),
    axes: Axes | None = None,
    seq: int = DEFAULT_SEQ,
    vocab: int = GPT2_VOCAB,
    gpu: str = "H100",
    gpu_memory: float = 80.0,
    mfu: float = 0.4,
    max_gpus: int = 64,
    max_hours: float = 24.0,
) -> pd.DataFrame:
    """An IsoFLOP sheet, crossed with `axes`. The other keywords are `sweep design`'s options."""
    if mfu > 1:
        raise InputError(f"--mfu {mfu:g}: give a share of the peak, such as 0.4.")
    cluster = Cluster(_peak(gpu), mfu, gpu_memory, max_gpus, max_hours)
    models = [Model(shape, vocab, seq) for shape in dict.fromkeys(shapes) or ladder()]
    rows = [
        _row(model, budget, cluster)
        for budget in sorted(set(budgets) if isinstance(budgets, Iterable) else [budgets])
        for model in _around_the_optimum(models, budget, sizes, spread, tokens_per_param)
    ]
    if not rows:
        raise InputError("There is no budget to design for. Give one in FLOPs, such as 3e18.")
    return _crossed(pd.DataFrame(rows), axes) if axes else pd.DataFrame(rows)


def grid(axes: Axes) -> pd.DataFrame:
    """A row for each combination of values. The last axis changes fastest."""
    _require_few(math.prod(map(len, axes.values())))
    return pd.DataFrame(list(itertools.product(*axes.values())), columns=list(axes), dtype=object)


def _peak(gpu: str) -> float:
    if peak := peak_tflops(gpu):
        return peak
    raise InputError(f"--gpu {gpu}: its speed is not known. Use the nearest, such as A100 or H100.")


def _around_the_optimum(
    models: list[Model], budget: float, sizes: int, spread: float, tokens_per_param: float
) -> list[Model]:
    """The models nearest to sizes evenly spaced, in ratio, around the expected optimum."""
    if not 0 < budget < math.inf:
        raise InputError(f"{budget:g} is not a budget. Give FLOPs, such as 3e18.")
    left = [m for m in models if _tokens(m, budget) >= _FEWEST_STEPS * _SMALLEST_BATCH * m.seq]
    if len(left) < min(_FEWEST_SIZES, len(models)):
        raise InputError(
            f"A budget of {scientific(budget)} FLOPs trains too few shapes for {_FEWEST_STEPS}"
            " steps. Raise it, or lower --vocab and --seq, or give smaller shapes."
        )
    optimum = math.sqrt(budget / FLOPS_PER_PARAM_TOKEN / tokens_per_param)
    chosen = []
    # The middle chooses first, so that a short list of shapes is spent near the optimum.
    places = np.linspace(-1, 1, sizes).tolist() if sizes > 1 else [0.0]
    for place in sorted(places, key=abs)[: len(left)]:
        target = optimum * spread**place
        chosen.append(min(left, key=lambda model: abs(math.log(model.params / target))))
        left.remove(chosen[-1])
    return sorted(chosen, key=lambda model: model.params)


def _tokens(model: Model, budget: float) -> float:
    return budget / FLOPS_PER_PARAM_TOKEN / model.params


def _row(model: Model, budget: float, cluster: Cluster) -> dict[str, Value]:
    batch = _batch(model, budget)
    steps = round(_tokens(model, budget) / (batch * model.seq))
    layout = lay_out(model, batch, steps, cluster)
    return {
        "compute": budget,
        "params": model.params,
        "tokens": steps * batch * model.seq,
        "num_layers": model.shape.layers,
        "hidden_size": model.shape.hidden,
        "num_heads": model.shape.heads,
        "seq_length": model.seq,
        "global_batch_size": batch,
        "micro_batch_size": layout.micro_batch,
        "train_iters": steps,
        "learning_rate": _learning_rate(model),
        "gpus": layout.gpus,
        "tensor_parallel": layout.tensor_parallel,
        "pipeline_parallel": layout.pipeline_parallel,
        "est_hours": float(f"{layout.hours:.3g}"),
    }


def _batch(model: Model, budget: float) -> int:
    """Sequences a step: a quarter of a million tokens at 3e18 FLOPs, and two million at 1.5e21."""
    usual = 2**18 * (budget / 3e18) ** (1 / 3) / model.seq
    most = _tokens(model, budget) / _ENOUGH_STEPS / model.seq
    power = min(round(math.log2(usual)), math.floor(math.log2(most)))
    return max(_SMALLEST_BATCH, 1 << max(power, 0))


def _learning_rate(model: Model) -> float:
    """Follows the Pythia suite's rates: 6e-4 at 160M parameters and 3e-4 at 1B."""
    return float(f"{min(6e-4 * (model.params / 160e6) ** (-1 / 3), 3e-3):.2g}")


def _crossed(sheet: pd.DataFrame, axes: Axes) -> pd.DataFrame:
    """Only the learning rate can be replaced: each of the other columns follows from another."""
    points = grid(axes).rename(columns=lambda h: "learning_rate" if h.lower() == "lr" else h)
    names = set(map(column_name, points.columns))
    if derived := (names & set(sheet.columns)) - {"learning_rate"}:
        raise InputError(f"--grid {min(derived)}: the budgets decide this column. Leave it out.")
    _require_few(len(sheet) * len(points))
    return sheet.drop(columns=list(names), errors="ignore").merge(points, how="cross")


def _require_few(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise InputError(f"That makes {rows:,} rows. Keep a sheet under {_MOST_ROWS:,}.")
