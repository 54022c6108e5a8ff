"""How a run is spread over GPUs, within their memory and Megatron's divisibility rules."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.gpt import gpt_flops, gpt_params
from orchestrator.records.errors import InputError
from orchestrator.scaling.shapes import Shape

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
