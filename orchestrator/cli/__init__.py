"""The `sweep` command. To add a subcommand, write a module with a `command`, and list it below.

`sweep --help` imports every such module. So each imports what is slow to load (Jinja, pandas,
psutil, and whatever needs them) only for type checking, or inside the function that uses it.
"""

import atexit
import errno
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from orchestrator.model.errors import SweepError, shortened

SECTIONS = {
    "Run a sheet": ("submit", "status", "watch", "tail", "show", "results"),
    "See what happened": ("history", "diff", "plot"),
    "Change a running sweep": ("pause", "resume", "cancel", "retry", "rotate", "clean"),
    "Set up and look inside": ("init", "doctor", "shell", "debug", "gpus"),
    "Scaling laws": ("design", "best", "fit", "report"),
}
WORDS = "sweep.words"  # In a context's `meta`: the command as it was typed, for [remote].


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*self.list_commands(ctx), "serve"):
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        command.name = cmd_name
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with reporting_errors():
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        ctx.meta[WORDS] = list(args)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{n:7}", c.get_short_help_str(68)) for n, c in commands.items() if c]
                )

    def invoke(self, ctx: click.Context) -> Any:
        # Reading a sheet makes many small objects and no garbage, so collecting only costs time.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not take UTF-8.
            sys.stdout.reconfigure(errors="replace")
        with reporting_errors():
            return super().invoke(ctx)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if (message := shortened(_explained(error))) == error.format_message():
            raise
        raise click.UsageError(message, error.ctx) from None
    except SweepError as error:
        click.echo(error, err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno == errno.EPIPE:  # The reader left, as `head` does: click exits quietly.
            raise
        place = f"{error.filename}: " if error.filename else ""
        click.echo(shortened(f"{place}{error.strerror or error}."), err=True)
        sys.exit(SweepError.exit_code)


def _explained(error: click.UsageError) -> str:
    """An unknown option may be that of another command."""
    if not (isinstance(error, click.NoSuchOption) and (ctx := error.ctx)):
        return error.format_message()
    commands = ((name, main.get_command(ctx, name)) for name in main.list_commands(ctx))
    owners = [
        f"`sweep {name}`"
        for name, command in commands
        if command and any(error.option_name in each.opts for each in command.params)
    ]
    named = ", ".join(owners[:3]) + (f" and {len(owners) - 3} more" if owners[3:] else "")
    return (
        f"{error.message.rstrip('.')}. It belongs to {named}." if owners else error.format_message()
    )


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sweep-orchestrator", prog_name="sweep")
def main() -> None:
    """Run each row of a spreadsheet as a training job, and write the results beside it.

    \b
    Examples:
      sweep submit scaling.csv
      sweep status
      sweep tail 39
    """
