"""What the trainers add to the language of templates, and what follows from a row's template."""

from collections.abc import Callable, Container
from importlib import import_module
from typing import Any

from orchestrator.frameworks import reference


def _from_flags(trainer: str, name: str) -> Callable[..., Any]:
    """A function of the trainer's flags.py. Most commands call none, so it is imported on use."""

    def call(*args: Any, **kwargs: Any) -> Any:
        module = import_module(f"orchestrator.frameworks.{trainer}.flags")
        return getattr(module, name)(*args, **kwargs)

    return call


GLOBALS = {"Pretraining": _from_flags("megatron", "Pretraining")}
FILTERS: dict[str, Callable[..., Any]] = {
    "uses_fsdp": _from_flags("megatron", "uses_fsdp"),
    "huggingface_schedule": _from_flags("huggingface", "schedule_flags"),
    "reference_schedule": _from_flags("reference", "schedule_flags"),
    "is_reference_trainer": lambda module: module in reference.MODULES,
}


def takes_global_batch(templates: Container[str], module: str | None = None) -> bool:
    """Whether the trainer takes the batch of all GPUs together, and divides it among them."""
    return "megatron" in templates or module in reference.MODULES
