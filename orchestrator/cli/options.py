"""The flags and arguments that several commands share."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem

from orchestrator.commands.sweep import Sweep
from orchestrator.model.errors import InputError, SweepError
from orchestrator.store.state_file import load_state

SHEET = click.Path(dir_okay=False, path_type=Path)


def _complete_index(ctx: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    try:
        state = load_state(
            (Sweep(sheet) if (sheet := ctx.params.get("sheet")) else Sweep.find()).paths
        )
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
several_rows_argument = click.argument(
    "rows", metavar="[R]...", nargs=-1, shell_complete=_complete_index
)


def open_sweep(sheet: Path | None, *, guess: bool = True) -> Sweep:
    """With [remote] it does not return: the whole command runs on that machine."""
    old = click.get_current_context().params.get("continues")
    if old and (link := Sweep(old).paths.google).exists():  # Google would overwrite the new sheet.
        raise InputError(
            f"{old.name} is the mirror of a Google Sheet. To go on without Google, delete {link} "
            "and run this again."
        )
    if sheet and click.get_current_context().params.get("take_over"):
        from orchestrator.commands.take_over import check_readable

        check_readable(Sweep(sheet).paths, Sweep(sheet).sheet)
    sweep = with_google(sheet or Sweep.find(guess=guess).sheet)
    if not sweep.paths.state.exists() and is_remote(sweep.sheet):
        from orchestrator.cli.elsewhere import forward

        forward(sweep)
    return sweep


def with_google(sheet: Path) -> Sweep:
    """For a Google Sheet's URL or its mirror, the sweep of the mirror, brought up to date."""
    is_url = sheet.parts[:1] in (("https:",), ("http:",), ("docs.google.com",))
    if not is_url and not (sweep := Sweep(sheet)).paths.google.exists():
        return sweep
    from orchestrator.cli.elsewhere import follow_google

    return follow_google(None, str(sheet)) if is_url else follow_google(sweep.sheet)


def is_remote(sheet: Path) -> bool:
    from orchestrator.config.file import load_config, runs_elsewhere

    try:
        return runs_elsewhere(sheet, load_config(sheet))
    except InputError:  # Jobs can be stopped while the config is broken.
        return Sweep(sheet).paths.remote.exists()
