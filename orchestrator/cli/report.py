"""`sweep report`: one page with the progress, the law and the plots."""

from pathlib import Path
from typing import Any

import click

from orchestrator.cli.fit import fit_options, table_or_sweep
from orchestrator.cli.options import SHEET, json_option, open_sweep, sheet_option
from orchestrator.cli.output import print_json, print_lines, say


@click.command()
@click.argument("table", required=False, type=SHEET)
@sheet_option
@fit_options
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page.  [default: NAME-report.html]",
)
@click.option(
    "--figures",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also save each figure in this folder.",
)
@click.option(
    "--format",
    "suffix",
    type=click.Choice(["png", "pdf", "svg"]),
    help="Of the figures.  [default: png]",
)
@click.option("--force", is_flag=True, help="Replace files that are not from an earlier report.")
@click.option("--live", is_flag=True, help="Serve the page and keep it current, until Ctrl-C.")
@click.option(
    "--port", type=click.IntRange(1, 65535), metavar="N", help="Of --live.  [default: any free one]"
)
@click.option("--feed", is_flag=True, hidden=True)  # The cluster's end of a laptop's --live.
@json_option
def command(
    table: Path | None,
    sheet: Path | None,
    output: Path | None,
    figures: Path | None,
    suffix: str | None,
    force: bool,
    live: bool,
    port: int | None,
    feed: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Write one HTML page about this sweep, or any table.

    It has the best row, what needs you, the best size for any budget, charts to explore and a
    table to filter. It works offline and on a phone. The paths of the files are printed.

    With --live it writes no file. It prints a private address, where the page follows the
    running sweep and has each row's log.

    \b
    Examples:
      sweep report
      sweep report --live
      sweep report --figures paper/figures --format pdf
      sweep report runs.csv --drop-worst 5 -o runs.html
    """
    if suffix and not figures:
        raise click.UsageError("--format needs --figures DIR.")
    if port and not live:
        raise click.UsageError("--port needs --live.")
    if live:
        if output or figures or force:
            raise click.UsageError("--live writes no file. Leave out -o, --figures and --force.")
        if table and sheet and not feed:
            raise click.UsageError("Give a TABLE or --sheet, not both.")
        sweep = open_sweep(sheet or table)
        from orchestrator.cli.live import answer_laptop, serve_page
        from orchestrator.commands.live import LiveFeed

        answers = LiveFeed(sweep.paths, sweep.sheet, options)
        return answer_laptop(answers) if feed else serve_page(answers, port, as_json)
    from orchestrator.scaling.report import report

    made = report(table_or_sweep(table, sheet), **options)
    page = output or Path(f"{table.stem if table else made.table.name}-report.html")
    saved = made.save(page, figures=figures, format=suffix or "png", force=force)
    if made.why_no_fit:
        say(f"No law yet: {made.why_no_fit}")
    if as_json:
        fit = made.fit.to_dict(made.budgets) if made.fit else None
        return print_json({"page": page, "figures": saved, "fit": fit})
    return print_lines(map(str, [page, *saved]))
