"""`sweep fit`: from results to a scaling law."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.options import SHEET, json_option, open_sweep, sheet_option, where_option
from orchestrator.cli.output import print_json
from orchestrator.commands.sweep import Sweep


def parse_budgets(_context: click.Context, _option: click.Parameter, texts: list[str]) -> Any:
    try:
        return [float(budget) for text in texts for budget in text.split(",")]
    except ValueError:
        raise click.BadParameter("give FLOPs as numbers, such as 3e18,1e19.") from None


_FIT_OPTIONS = [
    click.argument("table", required=False, type=SHEET),
    sheet_option,
    click.option("--params", metavar="COL", help="The column of model sizes, N."),
    click.option("--tokens", metavar="COL", help="The column of training tokens, D."),
    click.option("--flops", metavar="COL", help="A column of FLOPs, to take D as FLOPs / 6N."),
    click.option("--loss", metavar="COL", help="The column of losses, L. For an accuracy, 1-COL."),
    click.option(
        "--params-unit",
        type=click.Choice(["1", "M", "B"]),
        help="The unit of N, if it was guessed wrong.",
    ),
    where_option,
    click.option(
        "--drop-worst",
        metavar="K",
        type=click.IntRange(min=0),
        default=0,
        help="Leave out the K highest losses.",
    ),
    click.option(
        "--predict",
        metavar="FLOPS",
        multiple=True,
        callback=parse_budgets,
        help="Give the best size and tokens for this budget.",
    ),
]


def fit_options(function: Callable[..., None]) -> Callable[..., None]:
    """What `fit` and `report` both take. All but table, sheet and predict go to `scaling.fit`."""
    for option in reversed(_FIT_OPTIONS):
        function = option(function)
    return function


def table_or_sweep(table: Path | None, sheet: Path | None) -> Path | Sweep:
    if table and sheet:
        raise click.UsageError("Give a TABLE or --sheet, not both.")
    return table or open_sweep(sheet)


@click.command()
@fit_options
@json_option
def command(
    table: Path | None, sheet: Path | None, predict: list[float], as_json: bool, **options: Any
) -> None:
    """Fit a scaling law to this sweep's results, or to any table.

    The law is L = E + A/N^alpha + B/D^beta. Columns are found under their usual names. Unfinished,
    diverged and stale rows are left out, and listed. So are trunks that were not cooled down.

    \b
    Examples:
      sweep fit
      sweep fit --predict 1e22
      sweep fit runs.csv --loss eval_loss --where "dataset == 'c4'" --json
    """
    from orchestrator.scaling import fit
    from orchestrator.scaling.summary import as_text

    result = fit(table_or_sweep(table, sheet), **options)
    if as_json:
        print_json(result.to_dict(predict))
    else:
        click.echo(as_text(result, predict))
