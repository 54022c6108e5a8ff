"""`sweep tail`."""

from contextlib import suppress
from pathlib import Path

import click

from orchestrator.cli.options import index_argument, open_sweep, sheet_option, stage_option
from orchestrator.cli.output import print_text, say
from orchestrator.model.errors import SweepError


@click.command()
@index_argument
@click.option(
    "-n", "--lines", type=click.IntRange(min=0), default=20, metavar="N", help="How many."
)
@click.option("-f", "--follow", is_flag=True, help="Go on, across attempts, until the row ends.")
@click.option("--attempt", type=click.IntRange(min=1), metavar="K", help="An earlier attempt.")
@click.option("--path", "path_only", is_flag=True, help="Print only the log's path.")
@stage_option
@sheet_option
def command(
    idx: int,
    lines: int,
    follow: bool,
    attempt: int | None,
    path_only: bool,
    stage: str | None,
    sheet: Path | None,
) -> None:
    """Print the end of a row's latest log.

    \b
    Examples:
      sweep tail 39
      sweep tail 39 -f
      less "$(sweep tail 39 --attempt 1 --path)"
    """
    sweep = open_sweep(sheet)
    logs = sweep.logs(idx, stage=stage)
    path = logs.path(attempt)
    news = path.name if path else f"{logs.why_none()}."
    heading = f"{sweep.name}, row {idx}: {news}"
    if path_only and path is None:
        raise SweepError(heading)
    if path_only:
        return click.echo(path)
    say(click.style(heading, dim=True))
    with suppress(KeyboardInterrupt):
        for text in logs.follow(lines, attempt) if follow else [logs.last(lines, attempt)]:
            print_text(text)
    return None
