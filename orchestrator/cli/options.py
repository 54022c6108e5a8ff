"""The flags and arguments that several commands share."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem

from orchestrator.commands.sweep import Sweep
from orchestrator.model.errors import SweepError
from orchestrator.store.state_file import load_state

SHEET = click.Path(dir_okay=False, path_type=Path)


def _complete_index(ctx: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    try:
        state = load_state(open_sweep(ctx.params.get("sheet")).paths)
    except SweepError:
        return []
    latest = {str(run.idx): run.status for run in state.trainings} if state else {}
    return [CompletionItem(i, help=status) for i, status in latest.items() if i.startswith(typed)]


sheet_option = click.option(
    "--sheet", type=SHEET, metavar="PATH", help="Another sweep than the last submitted from here."
)
rows_option = click.option("--rows", metavar="R", help="Only these: 39, 0-5, 1,4,10-12 or all.")
where_option = click.option("--where", metavar="EXPR", help="Only rows for which this is true.")
status_option = click.option("--status", metavar="S", help="Only rows in these statuses.")
stage_option = click.option("--stage", metavar="NAME", help="This stage, and not the training.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
index_argument = click.argument("idx", type=click.IntRange(min=0), shell_complete=_complete_index)
rows_argument = click.argument(
    "rows", metavar="[R]", required=False, shell_complete=_complete_index
)


def open_sweep(sheet: Path | None, *, guess: bool = True) -> Sweep:
    return Sweep(sheet) if sheet else Sweep.find(guess=guess)
