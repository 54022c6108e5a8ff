"""`design` and `grid`: new sheets, with each row's model shape, batch and layout on GPUs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.gpt import DEFAULT_SEQ, GPT2_VOCAB, gpt_flops, gpt_params, peak_tflops
from orchestrator.model.errors import InputError
from orchestrator.results.table import Result, Table
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, USUAL_TOKENS_PER_PARAM
from orchestrator.scaling.sources import Source, load
from orchestrator.scaling.summary import scientific
from orchestrator.sheet import Value, column_name

if TYPE_CHECKING:
    from pandas import DataFrame

Axes = Mapping[str, Sequence[Value]]
Cells = dict[str, Value | None]

_MOST_ROWS = 100_000
_FEWEST_SIZES = 3  # A parabola needs three points.
_FEWEST_STEPS = 100
_ENOUGH_STEPS = 2000  # With fewer, a run's loss says more about its batch than about its size.
_SMALLEST_BATCH = 8
_COOLDOWN_SLACK = 0.05  # How much longer or shorter a cooldown may be, to begin at a save step.

_SHAPE_COLUMNS = {
    "layers": ("num_layers", "num_layer", "n_layers", "n_layer", "layers", "depth"),
    "hidden": ("hidden_size", "hidden", "d_model", "model_dim", "n_embd", "width"),
    "heads": ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads"),
}

# Wider models take coarser steps, so that their heads divide among the GPUs they are split over.
_WIDTHS = (
    *range(64, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 3072, 256),
    *range(3072, 6144, 512),
    *range(6144, 16385, 1024),
)

GPUS_PER_NODE = 8

_USABLE_MEMORY = 0.8  # The rest goes to fragmentation, buffers and the CUDA context.
_BYTES_PER_PARAM = 18  # A bf16 weight, and in fp32 its copy, its gradient and Adam's two moments.
_BYTES_PER_ACTIVATION = 34  # Per token, layer and hidden unit, with flash attention.
_BYTES_PER_LOGIT = 10  # The bf16 logit, and its fp32 copy and gradient.


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int

    def __post_init__(self) -> None:
        if min(self.layers, self.hidden, self.heads) < 1:
            raise InputError(f"Shape {self}: layers, hidden size and heads must each be above 0.")
        if self.hidden % self.heads:
            raise InputError(
                f"Shape {self}: hidden size {self.hidden} is not a multiple of {self.heads} heads."
            )

    def __str__(self) -> str:
        return f"{self.layers}x{self.hidden}x{self.heads}"

    @classmethod
    def parse(cls, text: str) -> Shape:
        match = re.fullmatch(r"(\d+)x(\d+)x(\d+)", text)
        if not match:
            raise InputError(f"Shape {text}: write it as LAYERSxHIDDENxHEADS, such as 12x768x12.")
        return cls(*map(int, match.groups()))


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


def design(
    budgets: float | Iterable[float],
    *,
    sizes: int = 7,
    spread: float = 4.0,
    tokens_per_param: float = USUAL_TOKENS_PER_PARAM,
    shapes: Iterable[Shape] = (),
    axes: Axes | None = None,
    cooldowns: float | None = None,
    seq: int = DEFAULT_SEQ,
    vocab: int = GPT2_VOCAB,
    gpu: str = "H100",
    gpu_memory: float = 80.0,
    mfu: float = 0.4,
    max_gpus: int = 64,
    max_hours: float = 24.0,
) -> DataFrame:
    """An IsoFLOP sheet, crossed with `axes`. The other keywords are `sweep design`'s options."""
    if mfu > 1:
        raise InputError(f"--mfu {mfu:g}: give a share of the peak, such as 0.4.")
    if cooldowns is not None and not 0 < cooldowns < 1:
        raise InputError(f"--cooldowns {cooldowns:g}: give a share of each run, such as 0.2.")
    if not (peak := peak_tflops(gpu)):
        raise InputError(
            f"--gpu {gpu}: its speed is not known. Use the nearest, such as A100 or H100."
        )
    cluster = Cluster(peak, mfu, gpu_memory, max_gpus, max_hours)
    models = [Model(shape, vocab, seq) for shape in dict.fromkeys(shapes) or _default_shapes()]
    optima = _optima(budgets if isinstance(budgets, Iterable) else [budgets], tokens_per_param)
    if cooldowns:
        optima = _on_one_ladder(optima, spread ** (2 / max(sizes - 1, 1)))
    chosen = {b: _around(optimum, models, b, sizes, spread) for b, optimum in optima.items()}
    if cooldowns:
        rows = [
            row
            for model in sorted(models, key=lambda model: model.params)
            if (its_budgets := [budget for budget in chosen if model in chosen[budget]])
            for row in _tree(model, its_budgets, cooldowns, cluster)
        ]
        sheet = _frame(rows).astype({"branch_step": "Int64"})
    else:
        sheet = _frame([_run(model, b, cluster) for b in chosen for model in chosen[b]])
    return _crossed(sheet, axes) if axes else sheet


def grid(axes: Axes) -> DataFrame:
    """A row for each combination of values. The last axis changes fastest."""
    _check_row_count(math.prod(map(len, axes.values())))
    return _frame(list(itertools.product(*axes.values())), columns=list(axes), dtype=object)


def read_shapes(source: Source) -> list[Shape]:
    """The shapes in a table with columns for layers, hidden size and heads."""
    table = load(source)
    columns = [_shape_column(table, what) for what in _SHAPE_COLUMNS]
    rows = [row for row in table.rows if any(column in row.values for column in columns)]
    return [Shape(*(_whole_number(table, row, column) for column in columns)) for row in rows]


def _shape_column(table: Table, what: str) -> str:
    if column := table.best_filled(_SHAPE_COLUMNS[what]):
        return column
    names = ", ".join(_SHAPE_COLUMNS[what])
    raise InputError(f"{table.name}: no column gives the {what}. Call it one of: {names}.")


def _whole_number(table: Table, row: Result, column: str) -> int:
    number = row.number(column)
    if number is None or number % 1:
        place = f"line {row.line}" if row.line else f"row {row.idx}"
        raise InputError(f"{table.name}: {place}: `{column}` must be a whole number.")
    return int(number)


def _default_shapes() -> list[Shape]:
    """Shapes in the usual proportions: 12 layers at width 768, 24 at 2048, 40 at 4096."""
    shapes = []
    for hidden in _WIDTHS:
        # Layers must divide among pipeline stages, of which a wider model needs more.
        stages = max(2, 1 << (hidden // 1024).bit_length())
        layers = stages * round(12 * (hidden / 768) ** 0.7 / stages)
        shapes.append(Shape(layers, hidden, hidden // (64 if hidden < 2048 else 128)))
    return shapes


def _optima(budgets: Iterable[float], tokens_per_param: float) -> dict[float, float]:
    """The size that is expected to be best for each budget, from the smallest budget up."""
    optima = {}
    for budget in sorted(budgets):
        if not 0 < budget < math.inf:
            raise InputError(f"{budget:g} is not a budget. Give FLOPs, such as 3e18.")
        optima[budget] = math.sqrt(budget / FLOPS_PER_PARAM_TOKEN / tokens_per_param)
    if not optima:
        raise InputError("There is no budget to design for. Give one in FLOPs, such as 3e18.")
    return optima


def _on_one_ladder(optima: dict[float, float], ratio: float) -> dict[float, float]:
    """Each optimum moved to a whole number of ratios above the first, so budgets share sizes."""
    if ratio == 1:
        return optima
    first = min(optima.values())
    return {b: first * ratio ** round(math.log(size / first, ratio)) for b, size in optima.items()}


def _around(
    optimum: float, models: list[Model], budget: float, sizes: int, spread: float
) -> list[Model]:
    """The models nearest to sizes evenly spaced, in ratio, around the expected optimum."""
    left = [m for m in models if _tokens(m, budget) >= _FEWEST_STEPS * _SMALLEST_BATCH * m.seq]
    if len(left) < min(_FEWEST_SIZES, len(models)):
        raise InputError(
            f"A budget of {scientific(budget)} FLOPs trains too few shapes for {_FEWEST_STEPS}"
            " steps. Raise it, or lower --vocab and --seq, or give smaller shapes."
        )
    chosen = []
    # Targets near the optimum choose first, since a short list of shapes may run out.
    places = np.linspace(-1, 1, sizes).tolist() if sizes > 1 else [0.0]
    for place in sorted(places, key=abs)[: len(left)]:
        target = optimum * spread**place
        chosen.append(min(left, key=lambda model: abs(math.log(model.params / target))))
        left.remove(chosen[-1])
    return sorted(chosen, key=lambda model: model.params)


def _tokens(model: Model, budget: float) -> float:
    return budget / FLOPS_PER_PARAM_TOKEN / model.params


def _steps(model: Model, budget: float, batch: int) -> int:
    return round(_tokens(model, budget) / (batch * model.seq))


def _run(model: Model, budget: float, cluster: Cluster) -> Cells:
    batch = _batch(model, budget)
    steps = _steps(model, budget, batch)
    return _row(model, budget, batch, range(steps), steps, cluster)


def _tree(model: Model, budgets: list[float], share: float, cluster: Cluster) -> list[Cells]:
    """A trunk that ends where its last branch begins, and a branch for each budget."""
    batch = _batch(model, budgets[0])
    ends = [_steps(model, budget, batch) for budget in budgets]
    every, cooldowns = _cooldowns(ends, share)
    trunk, name = range(cooldowns[-1].start), f"trunk-{model.shape}"
    longest = max(map(len, [trunk, *cooldowns]))

    def row(own_name: str, budget: float, steps: range) -> Cells:
        return {
            "name": own_name,
            "parent": name if steps.start else None,
            "branch_step": steps.start or None,
            "cooldown_steps": len(steps) if steps.start else 0,
            **_row(model, budget, batch, steps, longest, cluster),
            "save_interval": every,
        }

    flops = FLOPS_PER_PARAM_TOKEN * model.params * len(trunk) * batch * model.seq
    return [row(name, float(f"{flops:.3g}"), trunk)] + [
        row(f"{model.shape}-{budget:.12g}".replace("+", ""), budget, steps)
        for budget, steps in zip(budgets, cooldowns, strict=True)
    ]


def _cooldowns(ends: list[int], share: float) -> tuple[int, list[range]]:
    """A save interval, and each run's cooldown, which begins at a multiple of it.

    The interval is the longest number of two figures that suits, up to a tenth of the trunk.
    """
    wanted = [min(max(1, round(end * share)), end - 1) for end in ends]
    every = max(1, (ends[-1] - wanted[-1]) // 10)
    while True:  # An interval of 1 always suits.
        every -= every % 10 ** max(0, len(str(every)) - 2)
        found = [
            range(max(1, round((end - length) / every)) * every, end)
            for end, length in zip(ends, wanted, strict=True)
        ]
        if all(abs(len(s) / n - 1) <= _COOLDOWN_SLACK for s, n in zip(found, wanted, strict=True)):
            return every, found
        every -= 1


def _row(
    model: Model, budget: float, batch: int, steps: range, longest: int, cluster: Cluster
) -> Cells:
    """The row trains `steps` itself, on GPUs enough for a run of `longest` steps."""
    tensor, pipeline = _split(model, cluster)
    per_token = gpt_flops(model.shape.layers, model.shape.hidden, vocab=model.vocab, seq=model.seq)
    a_step = per_token * model.seq * batch / (cluster.peak_tflops * 1e12 * cluster.mfu) / 3600
    gpus, micro_batch = _lay_out(model, tensor, pipeline, batch, a_step * longest, cluster)
    return {
        "compute": budget,
        "params": model.params,
        "tokens": steps.stop * batch * model.seq,
        "num_layers": model.shape.layers,
        "hidden_size": model.shape.hidden,
        "num_heads": model.shape.heads,
        "seq_length": model.seq,
        "global_batch_size": batch,
        "micro_batch_size": micro_batch,
        "train_iters": steps.stop,
        "learning_rate": _learning_rate(model),
        "gpus": gpus,
        "tensor_parallel": tensor,
        "pipeline_parallel": pipeline,
        "est_hours": float(f"{a_step * len(steps) / gpus:.3g}"),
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


def _crossed(sheet: DataFrame, axes: Axes) -> DataFrame:
    """Repeat each row for every grid point. Of its columns, only the learning rate may be set."""
    points = grid(axes).rename(columns=lambda h: "learning_rate" if h.lower() == "lr" else h)
    names = set(map(column_name, points.columns))
    if derived := (names & set(sheet.columns)) - {"learning_rate"}:
        raise InputError(f"--grid {min(derived)}: the budgets decide this column. Leave it out.")
    _check_row_count(len(sheet) * len(points))
    crossed = sheet.drop(columns=list(names), errors="ignore").merge(points, how="cross")
    if "branch_step" in sheet:  # Each grid point has trunks of its own.
        point = [f"-{place % len(points)}" for place in range(len(crossed))]
        return crossed.assign(name=crossed["name"] + point, parent=crossed["parent"] + point)
    return crossed


def _frame(rows: Sequence[Any], **options: Any) -> DataFrame:
    from pandas import DataFrame  # Imported late, since `fit` and `best` load this module too.

    return DataFrame(rows, **options)


def _check_row_count(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise InputError(f"That makes {rows:,} rows. Keep a sheet under {_MOST_ROWS:,}.")


def _lay_out(
    model: Model, tensor: int, pipeline: int, batch: int, gpu_hours: float, cluster: Cluster
) -> tuple[int, int]:
    """The fewest GPUs that finish within `max_hours`, or all that are of use, and the micro-batch.

    Every count here is a power of two, like `batch`, so each divides the next and fills its nodes.
    """
    share = tensor * pipeline
    # A pipeline idles unless it has several micro-batches for each stage.
    sequences = max(1, batch // (4 * pipeline)) if pipeline > 1 else batch
    choices = _powers_of_two(min(sequences, cluster.max_gpus // share))
    in_time = (n for n in choices if gpu_hours / (n * share) <= cluster.max_hours)
    replicas = next(in_time, choices[-1])
    sizes = _powers_of_two(sequences // replicas)
    return replicas * share, max(n for n in sizes if _fits(model, tensor, pipeline, n, cluster))


def _split(model: Model, cluster: Cluster) -> tuple[int, int]:
    """The fewest tensor shards × pipeline stages that hold the model. Shards stay in one node."""
    for share in _powers_of_two(cluster.max_gpus):
        for tensor in reversed(_powers_of_two(min(share, GPUS_PER_NODE))):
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


def _powers_of_two(limit: int) -> list[int]:
    return [1 << power for power in range(limit.bit_length())]
