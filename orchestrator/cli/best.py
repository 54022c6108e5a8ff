"""`sweep best`: each group's best settings, and the rows that would bracket them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.fit import (
    params_unit_option,
    parse_runs,
    pool_option,
    table_or_sweep,
    tokens_unit_option,
)
from orchestrator.cli.options import SHEET, json_option, sheet_option, where_option
from orchestrator.cli.output import Column, number, print_json, print_lines, say
from orchestrator.model.errors import spell_command
from orchestrator.model.units import count, name_rows

if TYPE_CHECKING:
    from orchestrator.results.table import Result
    from orchestrator.scaling.bracketing import Extension
    from orchestrator.scaling.tuning import Best, Group


@click.command()
@click.argument("table", required=False, type=SHEET)
@sheet_option
@click.option("--over", metavar="COLS", multiple=True, required=True, help="The settings to tune.")
@click.option(
    "--by", metavar="COLS", multiple=True, help="What rivals share. By default, all other settings."
)
@click.option("--loss", metavar="COL", help="The column of losses or scores.")
@click.option("--maximize", is_flag=True, help="A higher score is better.")
@where_option
@pool_option
@click.option(
    "--at",
    metavar="PARAMS,TOKENS",
    multiple=True,
    callback=parse_runs,
    help="Give the best settings for such a run.",
)
@click.option("--params", metavar="COL", help="The column of model sizes, for --at.")
@click.option("--tokens", metavar="COL", help="The column of training tokens, for --at.")
@params_unit_option
@tokens_unit_option
@click.option("--extend", "extends", is_flag=True, help="Add rows that would bracket each best.")
@click.option("--clear", metavar="COLS", multiple=True, help="More columns to leave empty in them.")
@json_option
def command(
    table: Path | None,
    sheet: Path | None,
    at: list[tuple[float, float]],
    extends: bool,
    clear: Sequence[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Find the best learning rate, or any setting, for each size.

    Seeds are averaged. A best value at the edge of those tried is marked, and --extend appends
    the rows to try next to the sheet. It submits nothing.

    \b
    Examples:
      sweep best --over lr
      sweep best --by params,tokens --over lr,batch_size --extend
      sweep best runs.csv --over lr --at 7B,140B
    """
    from orchestrator.commands.masking import mask_for_tables
    from orchestrator.scaling import best, extend

    if clear and not extends:
        raise click.UsageError("--clear needs --extend.")
    source = table_or_sweep(table, sheet, guess=not extends)
    options["by"] = options["by"] or None
    found = best(source, **options)
    found.to_dict(at)  # A fault in --at is raised before the sheet is changed.
    extension = extend(source, clear=clear, **options) if extends else None
    found = extension.best if extension else found
    mask = mask_for_tables([found.table])
    if as_json:
        print_json(found.to_dict(at) | ({"added": extension.added} if extension else {}), mask)
    else:
        print_lines(map(mask, _screen(found, at, options["where"], mask)))
    if extension:
        say(*map(mask, _added(extension, source if isinstance(source, Path) else source.sheet)))
    elif not as_json and any(group.at_edge for group in found.groups):
        say("A better value may lie past an edge. --extend adds the rows that would tell.")


def _screen(
    found: Best, at: list[tuple[float, float]], where: str | None, mask: Callable[[str], str]
) -> Iterator[str]:
    among = f"for each {' and '.join(found.by)}" if found.by else "of all rows"
    title = (
        f"{found.table.name}: the {'highest' if found.maximize else 'lowest'} {found.loss} {among}"
    )
    yield title + (f", where {where}." if where else ".")
    groups = found.groups
    rows = [group.trials[0].row if group.trials else None for group in groups]
    by_line = _by_line(found)
    places = [number(row and (row.line if by_line else row.idx)) for row in rows]
    yield from output.table(
        [
            *(Column(n, [mask(number(g.by[n])) for g in groups], True) for n in found.by),
            *(Column(n, [number((g.best or {}).get(n)) for g in groups], True) for n in found.over),
            Column(found.loss, [output.loss(group.loss) for group in groups], True),
            Column("line" if by_line else "idx", places, True),
            Column("", ["; ".join(_remarks(group, by_line)) for group in groups]),
        ]
    )
    if found.trunks:
        yield f"Left out {_named(found.trunks, by_line)}: trunks, whose branches compete."
    for params, tokens in at:
        yield f"\nFor {number(params)} parameters and {number(tokens)} tokens, with 95% intervals:"
        for name, each in found.at(params, tokens).items():
            low, value, high = (
                number(float(f"{x:.3g}")) for x in (each.low, each.value, each.high)
            )
            yield f"  {name} {value} ({low} to {high})"
    if at and any(group.at_edge for group in groups):
        yield "That rests on a best value at an edge, and may be further off than it says."


def _remarks(group: Group, by_line: bool) -> Iterator[str]:
    if not group.trials:
        yield "no result"
    elif group.trials[0].diverged:
        yield "a seed diverged"
    elif group.trials[0].pruned:
        yield "a seed was pruned"
    elif (seeds := len(group.trials[0].scores)) > 1:
        yield f"mean of {seeds} seeds"
    if group.at_edge:
        yield click.style(f"at the edge in {' and '.join(group.at_edge)}", fg="yellow")
    if group.within_noise:
        yield f"{_as_text(group.trials[1].settings)} is within the noise of the seeds"
    if group.waiting:
        yield f"waiting for {_named(group.waiting, by_line)}"
    if group.failed:
        yield f"{_named(group.failed, by_line)} ended without a result"


def _added(extension: Extension, sheet: Path) -> Iterator[str]:
    found, added = extension.best, extension.added
    if added:
        yield f"Added {count(len(added), 'row')} to {sheet.name}:"
        yield from (f"  {_as_text(label)}" for label in extension.labels())
        copied = dict.fromkeys(k for row in added for k in row if k not in ("name", *found.over))
        if copied:
            yield f"Copied from the best rows: {', '.join(copied)}."
        for name in filter(lambda name: _is_unique_text(found, name), copied):
            yield f"Every other row has a `{name}` of its own. Edit the copies before you submit."
        yield f"Next: {spell_command('submit', output.short_path(sheet))}"
    if waiting := {row for group in found.groups for row in group.waiting}:
        rows = _named(list(waiting), _by_line(found))
        yield f"No row is added to a group until it has results for {rows}."
    elif not added and all(group.trials and not group.at_edge for group in found.groups):
        yield "Added nothing: every best is bracketed."
    elif not added:
        yield "Added nothing: what is not bracketed lies at a limit, or lacks a result."


def _is_unique_text(found: Best, name: str) -> bool:
    """Whether every row has a different text in this column, as with output folders."""
    cells = [row.values.get(name) for group in found.groups for row in group.tried]
    return name != "parent" and len({c for c in cells if isinstance(c, str)}) == len(cells) > 1


def _by_line(found: Best) -> bool:
    """Whether rows are named by line number, since the table has no idx column."""
    return "idx" not in found.table.columns


def _named(rows: Sequence[Result], by_line: bool) -> str:
    if by_line:
        return name_rows([row.line or 0 for row in rows]).replace("row", "line")
    return name_rows([row.idx for row in rows])


def _as_text(cells: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in cells.items())
