"""`sweep rotate`."""

from pathlib import Path

import click

from orchestrator.cli import options
from orchestrator.cli.output import report_change


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@options.sheet_option
@options.json_option
def command(names: tuple[str, ...], sheet: Path | None, as_json: bool) -> None:
    """Give unfinished rows this shell's value of a secret.

    A row otherwise runs only with the values that its own submit had. A running row gets the new
    value at its next attempt.

    \b
    Examples:
      sweep rotate HF_TOKEN
      sweep rotate AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
    """
    report = options.open_sweep(sheet, guess=False).rotate(*names)
    report_change(report, f"renewed {', '.join(names)} for", as_json)
