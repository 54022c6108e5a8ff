"""`sweep gpus`."""

from pathlib import Path

import click

from orchestrator.cli.options import json_option, open_sweep, sheet_option
from orchestrator.cli.output import conclude, print_json, print_lines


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
    from orchestrator.cli.screens.gpus import gpus_screen

    found = open_sweep(sheet).gpus(idx)
    if as_json:
        print_json(found)
    else:
        print_lines(gpus_screen(found))
    conclude([], found.errors)
