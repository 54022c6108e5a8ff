"""`sweep fit`: from results to a scaling law."""

from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.options import SHEET, json_option, open_sweep, where_option
from orchestrator.cli.output import print_json
from orchestrator.commands.sweep import Sweep
from orchestrator.sheet import parse_value


def parse_budgets(_context: click.Context, _option: click.Parameter, texts: list[str]) -> Any:
    try:
        return [float(budget) for text in texts for budget in text.split(",")]
    except ValueError:
        raise click.BadParameter("give FLOPs as numbers, such as 3e18,1e19.") from None


def parse_runs(_context: click.Context, _option: click.Parameter, texts: list[str]) -> Any:
    try:
        pairs = [[float(parse_value(part.strip())) for part in text.split(",")] for text in texts]
        return tuple((params, tokens) for params, tokens in pairs)
    except (ValueError, OverflowError):
        raise click.BadParameter("give parameters and tokens, such as 7e9,2e12 or 7B,2T.") from None


_UNIT = click.Choice(["1", "M", "B"])
params_unit_option = click.option("--params-unit", type=_UNIT, help="The unit of the sizes.")
tokens_unit_option = click.option("--tokens-unit", type=_UNIT, help="The unit of the token counts.")
pool_option = click.option(
    "--pool", metavar="COL", multiple=True, help="A difference in this column does not matter."
)
_FIT_OPTIONS = [
    click.option("--params", metavar="COL", help="The column of model sizes, N."),
    click.option("--tokens", metavar="COL", help="The column of training tokens, D."),
    click.option("--flops", metavar="COL", help="A column of FLOPs, to take D as FLOPs / 6N."),
    click.option("--loss", metavar="COL", help="The column of losses, L. For an accuracy, 1-COL."),
    params_unit_option,
    tokens_unit_option,
    where_option,
    pool_option,
    click.option(
        "--drop-worst",
        metavar="K",
        type=click.IntRange(min=0),
        help="Leave out the K highest losses.",
    ),
    click.option("--by", metavar="COL", help="Compare the values of this column, and fit each."),
    click.option("--baseline", metavar="NAME", help="The group to compare with.  [default: first]"),
    click.option(
        "--predict",
        metavar="FLOPS",
        multiple=True,
        callback=parse_budgets,
        help="Give the best size and tokens for this budget.",
    ),
]


def fit_options(function: Callable[..., None]) -> Callable[..., None]:
    """What `fit` and `report` both take. Each is a keyword of `scaling.fit` and a key of [fit]."""
    for option in reversed(_FIT_OPTIONS):
        function = option(function)
    return function


def table_or_sweep(table: Path | None, sheet: Path | None, *, guess: bool = True) -> Path | Sweep:
    if table and sheet:
        raise click.UsageError("Give a TABLE or --sheet, not both.")
    return table or open_sweep(sheet, guess=guess)


@click.command()
@click.argument("tables", metavar="[TABLE]...", nargs=-1, type=SHEET)
@click.option(
    "--sheet",
    "sheets",
    type=SHEET,
    metavar="PATH",
    multiple=True,
    help="Another sweep than the last submitted from here. Repeat it for several.",
)
@fit_options
@click.option(
    "--at",
    metavar="PARAMS,TOKENS",
    multiple=True,
    callback=parse_runs,
    help="Predict the loss of this run.",
)
@click.option("-v", "--verbose", is_flag=True, help="Add the plain law, each pair, rows left out.")
@json_option
def command(
    tables: list[Path], sheets: list[Path], verbose: bool, as_json: bool, **options: Any
) -> None:
    """Fit a scaling law to this sweep's results, or to any tables.

    The law gives the loss L of N parameters trained on D tokens. Columns are found under their
    usual names. Unfinished, diverged and stale rows are left out, and so are trunks that were not
    cooled down. The config's [fit] table holds these options for every time.

    \b
    Examples:
      sweep fit
      sweep fit --predict 1e22 --at 7B,2T
      sweep fit --by dataset --baseline c4
      sweep fit runs.csv --loss eval_loss --where "dataset == 'c4'" --json
    """
    from orchestrator.commands.masking import mask_for_tables
    from orchestrator.scaling import Comparison, Fit
    from orchestrator.scaling.fitting import NoBaselineLaw, fit
    from orchestrator.scaling.screen import screen
    from orchestrator.scaling.sources import load_all

    sources = [table_or_sweep(*pair) for pair in zip_longest(tables, sheets)]
    loaded = load_all(sources or open_sweep(None))
    result: Fit | Comparison
    try:
        result = fit(loaded, **options)
    except NoBaselineLaw as error:
        result = error.comparison
    mask = mask_for_tables(loaded)
    if as_json:
        print_json(result.to_dict(), mask)
    else:
        click.echo(mask(screen(result, verbose=verbose)))
