"""`sweep debug`."""

import sys
from pathlib import Path
from typing import Literal

import click

from orchestrator.cli.options import index_argument, open_sweep, sheet_option, stage_option
from orchestrator.cli.output import on_terminal, say, short_path


@click.command()
@index_argument
@click.option("--resume", is_flag=True, help="Start from a copy of its last checkpoint.")
@stage_option
@click.option(
    "--backend", type=click.Choice(["auto", "slurm", "local", "kubernetes"]), help="Where to run."
)
@sheet_option
def command(
    idx: int,
    resume: bool,
    stage: str | None,
    backend: Literal["auto", "slurm", "local", "kubernetes"] | None,
    sheet: Path | None,
) -> None:
    """Run a row in the foreground, where pdb works.

    It runs today's code in an interactive job with the row's resources. It writes to a scratch
    folder, with W&B off, so the row's run and results stay as they are.

    \b
    Examples:
      sweep debug 39
      sweep debug 39 --resume
      sweep debug 39 --stage eval --backend local
    """
    done = open_sweep(sheet).debug(
        idx,
        stage=stage,
        resume=resume,
        backend=backend,
        terminal=sys.stdin.isatty() and on_terminal(),
        tell=lambda line: say(click.style(line, dim=True)),
    )
    kept = f" What it wrote is in {short_path(done.folder)}" if done.folder else ""
    say(f"It ended with exit code {done.exit_code}, and row {idx} is unchanged.{kept}")
    sys.exit(done.exit_code)
