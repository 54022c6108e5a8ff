"""`sweep init`."""

from pathlib import Path

import click

from orchestrator.cli.options import SHEET, with_google
from orchestrator.cli.output import say
from orchestrator.model.errors import spell_command


@click.command()
@click.argument("sheet", type=SHEET)
@click.option("--template", metavar="T", help="megatron, accelerate, torchrun, deepspeed or tasks.")
def command(sheet: Path, template: str | None) -> None:
    """Write a commented config that matches a sheet's columns.

    Without --template, each row runs a plain command.

    \b
    Examples:
      sweep init scaling.csv --template megatron
      sweep init rates.csv
    """
    sweep = with_google(sheet)
    config = sweep.init(template)
    sheet = sheet if sheet.exists() else Path(sweep.sheet.name)  # A URL stands for its mirror.
    lines = config.read_text(encoding="utf-8").splitlines()
    blanks = [line.lstrip("# ").partition(" ")[0] for line in lines if "# FILL IN" in line]
    guesses = (line.partition("  # ASSUMED: ") for line in lines if "# ASSUMED" in line)
    say(
        f"Wrote {config.name}." + (f" Fill in {', '.join(blanks)}." if blanks else ""),
        *(f"Check {line.partition(' ')[0]}, which assumes: {what}." for line, _, what in guesses),
        f"Then check every row with `{spell_command('submit', sheet, '--dry-run')}`.",
    )
