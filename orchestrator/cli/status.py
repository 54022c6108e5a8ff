"""`sweep status`."""

import shutil
from pathlib import Path

import click

from orchestrator.cli.options import (
    json_option,
    open_sweep,
    rows_option,
    sheet_option,
    status_option,
    where_option,
)
from orchestrator.cli.output import on_terminal, print_json, print_lines


@click.command()
@rows_option
@where_option
@status_option
@click.option("--all", "every_row", is_flag=True, help="List every row, not only one screen.")
@sheet_option
@json_option
def command(
    rows: str | None,
    where: str | None,
    status: str | None,
    every_row: bool,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Show where the rows stand, on one screen.

    It only reads, so a colleague without write access can run it.

    \b
    Examples:
      sweep status
      sweep status --where "hidden_size == 256"
      sweep status --status failed --json
    """
    from orchestrator.cli.screens.status import status_screen

    overview = open_sweep(sheet).status(rows, where=where, status=status)
    if as_json:
        return print_json(overview.as_json())
    width, height = shutil.get_terminal_size()
    whole = every_row or rows or where or status
    return print_lines(status_screen(overview, width, None if whole else height - 1, on_terminal()))
