"""`sweep shell`."""

import os
import signal
import sys
from pathlib import Path

import click

from orchestrator.cli.options import index_argument, open_sweep, sheet_option
from orchestrator.cli.output import on_terminal, say


@click.command()
@index_argument
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@click.option(
    "--node", type=click.IntRange(min=0), default=0, metavar="RANK", help="Another than the first."
)
@sheet_option
def command(idx: int, words: tuple[str, ...], node: int, sheet: Path | None) -> None:
    """Open a shell, or run a command, inside a row's live job.

    It has the job's GPUs, container, variables and working folder.

    \b
    Examples:
      sweep shell 39
      sweep shell 39 --node 2 -- nvidia-smi
      sweep shell 39 -- bash -c 'ls "$SWEEP_RUN_DIR"'
    """
    sweep, terminal = open_sweep(sheet), sys.stdin.isatty() and on_terminal()
    found = sweep.shell_command(idx, words, node=node, terminal=terminal)
    say(click.style(f"{sweep.name}, row {idx}: job {found.job_id} on {found.node}", dim=True))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execvp(found.words[0], found.words)
