"""A line for each GPU."""

import click

from orchestrator.api.gpus import Gpu, GpuUse
from orchestrator.cli.screens.text import Column, bar, table
from orchestrator.records.ranges import count, name_rows


def gpus_screen(found: GpuUse) -> list[str]:
    gpus, idle = found.gpus, [gpu for gpu in found.gpus if gpu.idle]
    if not gpus:
        return [] if found.errors else [f"{found.sweep}: no running row has a GPU."]
    heading = click.style(f"{found.sweep}: {count(len(gpus), 'GPU')}", bold=True)
    if idle:
        rows = name_rows({gpu.idx for gpu in idle})
        heading += ", " + click.style(f"{len(idle)} idle ({rows})", fg="yellow")
    columns = [
        Column("row", [str(gpu.idx) for gpu in gpus], right=True),
        Column("node", [gpu.node for gpu in gpus]),
        Column("GPU", [f"{gpu.gpu} {gpu.name.removeprefix('NVIDIA ')}" for gpu in gpus]),
        Column("use", [_use(gpu) for gpu in gpus], right=True),
        Column("memory GiB", [_memory(gpu) for gpu in gpus], right=True),
        Column("", [click.style("idle", fg="yellow") * gpu.idle for gpu in gpus]),
    ]
    return [heading, *table(columns)]


def _use(gpu: Gpu) -> str:
    return "?" if gpu.use is None else f"{bar(gpu.use / 100, 10)} {gpu.use:3}%"


def _memory(gpu: Gpu) -> str:
    sizes = (gpu.memory_mb, gpu.total_memory_mb)
    return " / ".join("?" if size is None else f"{size / 1024:.1f}" for size in sizes)
