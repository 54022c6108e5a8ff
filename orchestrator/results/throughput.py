"""Achieved TFLOP/s a GPU, and its share of the GPU's peak."""

from collections.abc import Mapping
from typing import Any

from orchestrator.gpt import peak_tflops
from orchestrator.records.attempt import Attempt


def with_throughput(
    metrics: dict[str, float], attempt: Attempt, values: Mapping[str, Any]
) -> dict[str, float]:
    """The trainer's own figure stands. Otherwise a token costs `flops_per_token`, or 6N."""
    tflops = metrics.get("tflops_per_gpu")
    if tflops is None and attempt.gpus:
        tokens = metrics.get("tokens_per_second_per_gpu")
        tokens = tokens or metrics.get("tokens_per_second", 0) / attempt.gpus
        flops = _number(values.get("flops_per_token")) or 6 * metrics.get("params", 0)
        tflops = float(f"{tokens * flops / 1e12:.4g}")
    if not tflops:
        return metrics
    peak = _number(values.get("peak_tflops")) or peak_tflops(attempt.gpu_name or "")
    return {"tflops_per_gpu": tflops} | ({"mfu": round(tflops / peak, 4)} if peak else {}) | metrics


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
