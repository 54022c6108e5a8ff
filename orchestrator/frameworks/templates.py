"""What the trainers add to the language of templates, and what follows from a row's template."""

from collections.abc import Callable, Container
from typing import Any

from orchestrator.frameworks.huggingface import flags as huggingface
from orchestrator.frameworks.megatron import flags as megatron
from orchestrator.frameworks.reference import flags as reference

GLOBALS = {"Pretraining": megatron.Pretraining}
FILTERS: dict[str, Callable[..., Any]] = {
    "uses_fsdp": megatron.uses_fsdp,
    "huggingface_schedule": huggingface.schedule_flags,
    "reference_schedule": reference.schedule_flags,
    "is_reference_trainer": lambda module: module in reference.MODULES,
}


def takes_global_batch(templates: Container[str], module: str | None = None) -> bool:
    """Whether the trainer takes the batch of all GPUs together, and divides it among them."""
    return "megatron" in templates or module in reference.MODULES
