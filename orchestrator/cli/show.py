"""`sweep show`."""

import shlex
import shutil
from pathlib import Path

import click

from orchestrator.cli.options import index_argument, json_option, open_sweep, sheet_option
from orchestrator.cli.output import conclude, print_json, print_lines, say


@click.command()
@index_argument
@click.option("--script", is_flag=True, help="Print its script, also before it is submitted.")
@sheet_option
@json_option
def command(idx: int, script: bool, sheet: Path | None, as_json: bool) -> None:
    """Show a row's values, attempts and first real error.

    \b
    Examples:
      sweep show 39
      sweep show 39 --script
    """
    from orchestrator.cli.screens.detail import detail_screen

    sweep = open_sweep(sheet)
    if not script:
        detail = sweep.show(idx)
        if as_json:
            return print_json(detail.as_json())
        return print_lines(detail_screen(sweep.name, detail, shutil.get_terminal_size().columns))
    found = sweep.script(idx)
    if as_json:
        return print_json(found)
    asks = f", asks for {shlex.join(found.options)}" if found.options else ""
    when = "as submitted" if found.frozen else "as it would be submitted"
    say(click.style(f"{sweep.name}, row {idx}, {when}{asks}", dim=True))
    click.echo(found.text, nl=False)
    return conclude([f"It cannot be submitted yet: {fault}" for fault in found.faults])
