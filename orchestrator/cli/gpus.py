"""`sweep gpus`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import json_option, open_sweep, sheet_option
from orchestrator.cli.output import Column, bar, conclude, print_json, print_lines, table
from orchestrator.model.units import count, name_rows

if TYPE_CHECKING:
    from orchestrator.commands.gpus import Gpu, GpuUse


@click.command()
@click.argument("idx", type=click.IntRange(min=0), required=False)
@sheet_option
@json_option
def command(idx: int | None, sheet: Path | None, as_json: bool) -> None:
    """Show use and memory for each GPU of the running rows.

    A GPU is called idle if it stays below 5% use in three looks, a second apart.

    \b
    Examples:
      sweep gpus
      sweep gpus 39 --json
    """
    found = open_sweep(sheet).gpus(idx)
    if as_json:
        print_json(found)
    else:
        print_lines(_screen(found))
    conclude([], found.errors)


def _screen(found: GpuUse) -> list[str]:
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
        Column("", [click.style("idle", fg="yellow") if gpu.idle else "" for gpu in gpus]),
    ]
    return [heading, *table(columns)]


def _use(gpu: Gpu) -> str:
    return "?" if gpu.use is None else f"{bar(gpu.use / 100, 10)} {gpu.use:3}%"


def _memory(gpu: Gpu) -> str:
    sizes = (gpu.memory_mb, gpu.total_memory_mb)
    return " / ".join("?" if size is None else f"{size / 1024:.1f}" for size in sizes)
