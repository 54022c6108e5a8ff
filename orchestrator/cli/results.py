"""`sweep results`."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.exports import (
    MARKUP,
    check_target,
    export,
    export_curves,
    exported_from,
    write_json_list,
)
from orchestrator.cli.options import (
    json_option,
    open_sweep,
    rows_option,
    sheet_option,
    where_option,
)
from orchestrator.cli.output import (
    GAP,
    Column,
    clip,
    conclude,
    differing_columns,
    hours,
    key_columns,
    loss,
    number,
    on_terminal,
    print_json,
    print_lines,
    say,
    table,
    width_of,
    wrap,
)
from orchestrator.commands.sweep import Sweep
from orchestrator.model.errors import InputError

if TYPE_CHECKING:
    from orchestrator.commands.status import Overview
    from orchestrator.results.curves import Curves
    from orchestrator.results.records import Record
    from orchestrator.results.table import Table
    from orchestrator.results.view import Entry

_NO_MATCH = "No row matches --where."
_LINES_AT_ONCE = 5000
_KEY_COLUMNS_WIDTH = 20  # Lesser results are dropped until the key columns have this much room.


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Export to a .csv, .tsv, .xlsx, .json, .md or .tex file.",
)
@rows_option
@where_option
@click.option("--columns", metavar="COLS", default="", help="Only these, in this order.")
@click.option("--sort", metavar="COLS", default="", help="Order rows by these. -NAME falls.")
@click.option("--by", metavar="COLS", help="Mean, spread and count over rows that share these.")
@click.option("--pool", metavar="COLS", default="", help="With --by: these may differ, like seeds.")
@click.option("--curves", is_flag=True, help="Losses and metrics at every step, not the last.")
@click.option("--reparse", is_flag=True, help="Read the logs of ended runs again.")
@sheet_option
@json_option
def command(
    output: Path | None,
    rows: str | None,
    where: str | None,
    columns: str,
    sort: str,
    by: str | None,
    pool: str,
    curves: bool,
    reparse: bool,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Bring the sheet up to date, and print or export the results.

    \b
    Examples:
      sweep results
      sweep results --sort val_loss --columns width,lr,val_loss -o table.tex
      sweep results --by width,tokens --columns width,tokens,val_loss -o means.tex
      sweep results --curves -o curves.csv
    """
    from orchestrator.commands.status import unread_logs

    sweep = open_sweep(sheet)
    if by and curves:
        raise click.UsageError("Give --by or --curves, not both.")
    if pool and not by:
        raise click.UsageError("--pool goes with --by.")
    is_markup = output is not None and output.suffix.lower() in MARKUP
    if curves and (sort or is_markup):
        raise click.UsageError("--curves goes with none of --sort, .md and .tex.")
    if output:
        check_target(output.resolve(), sweep)
    warnings = _update(sweep, reparse)
    found = sweep.status(rows, where=where)
    if where and not found.entries:
        warnings.append(_NO_MATCH)
    if curves:
        if not _output_curves(sweep, found, columns, output, as_json=as_json):
            warnings += unread_logs(found.entries)
        return conclude(warnings)
    if sort and not by:
        found.entries = _in_order(found, sort)
    if not (by or output or as_json or columns):
        _print_table(found)
        return conclude(warnings + unread_logs(found.entries))
    made = found.table(with_origins=bool(by or columns) or not is_markup)
    if by:
        from orchestrator.results.arranging import arranged
        from orchestrator.results.records import aggregated

        records = aggregated(made, by, pool) if made.rows else []
        warnings += _unlike_means(records)
        records = arranged(records, columns, sort)
        if not (columns or as_json) and (is_markup or not output):
            records = _without_empty_columns(records)
    else:
        records = _records(made, output, columns, as_typed=bool(output) or not as_json)
    theirs = {*made.columns} - made.result_names.keys()
    warnings += _mask_secrets(records, theirs, found.entries)
    if not as_json and not any(each.get("train_loss") or each.get("val_loss") for each in records):
        warnings += unread_logs(found.entries)
    if output:
        with exported_from(sweep.sheet, output):
            export(output, records, measured=records[0].keys() - theirs if records else ())
        say(f"{sweep.name}: wrote {len(records):,} lines to {output}.")
    elif as_json:
        print_json({"sweep": sweep.name, "rows": records})
    else:
        _print_records(records, may_hide=not columns)
    return conclude(warnings)


def _print_table(found: Overview) -> None:
    room = shutil.get_terminal_size().columns
    say(click.style(found.sweep, bold=True))
    if found.entries:
        lines, hidden = _screen(found, room if on_terminal() else sys.maxsize)
        print_lines(lines)
        _name_hidden(hidden, room)


def _print_records(records: list[Record], *, may_hide: bool) -> None:
    room = shutil.get_terminal_size().columns
    names = list(records[0]) if records else []
    shown, taken = list[Column](), 0
    for name in names:
        column = _column(name, [each[name] for each in records])
        taken += width_of([column])
        if may_hide and shown and on_terminal() and taken > room + len(GAP):
            break
        shown.append(column)
    print_lines(table(shown))
    _name_hidden(names[len(shown) :], room)


def _name_hidden(hidden: Sequence[str], room: int) -> None:
    if hidden:
        note = f"Columns not shown (-o FILE exports them all): {', '.join(hidden)}"
        say(*(click.style(line, dim=True) for line in wrap(note, room)))


def _output_curves(
    sweep: Sweep, found: Overview, columns: str, output: Path | None, *, as_json: bool
) -> int:
    """Print or export the curves as they are read, and return the number of lines."""
    from orchestrator.results.curves import Curves

    curves = Curves(sweep.paths, found.entries, found.plan, columns)
    if output:
        with exported_from(sweep.sheet, output):
            written = export_curves(output, curves)
        say(f"{sweep.name}: wrote {written:,} lines to {output}.")
        return written
    if not as_json:
        return _print_curves(curves)
    stream = sys.stdout.buffer
    stream.write(f'{{"sweep": {json.dumps(sweep.name)}, "rows": '.encode())
    written = write_json_list(stream, curves)
    stream.write(b"}\n")
    return written


def _print_curves(curves: Curves) -> int:
    """A column is as wide as its widest cell so far."""
    lines, widths, printed = iter(curves), [0] * len(curves.columns), 0
    while part := list(islice(lines, _LINES_AT_ONCE)):
        named = zip(curves.columns, widths, zip(*part, strict=True), strict=True)
        columns = [_column(name.rjust(width), cells) for name, width, cells in named]
        print_lines(table(columns)[1 if printed else 0 :])
        widths, printed = [column.width for column in columns], printed + len(part)
    return printed


def _update(sweep: Sweep, reparse: bool) -> list[str]:
    """Update the sheet if possible. Results can be had from a folder that cannot be written."""
    try:
        return sweep.update_sheet(reparse=reparse)
    except (InputError, OSError) as error:
        if reparse:
            raise
        why = f"{error.strerror}." if isinstance(error, OSError) else error
        return [f"The sheet was not updated: {why}"]


def _in_order(found: Overview, sort: str) -> list[Entry]:
    """Sort the rows by their values and not their text, so that 900M comes before 1.3B."""
    from orchestrator.results.arranging import sorted_places
    from orchestrator.results.records import records

    entries = [entry for entry in found.entries if entry.row]
    places = sorted_places(records(found.table(with_origins=True), spellings=True), sort)
    return [entries[place] for place in places]


def _records(made: Table, output: Path | None, columns: str, *, as_typed: bool) -> list[Record]:
    from orchestrator.results.arranging import arranged, differing_first
    from orchestrator.results.records import records

    suffix = output.suffix.lower() if output else ".json"
    is_for_reading = suffix in MARKUP and not columns
    lines = records(made, as_typed=as_typed, spellings=suffix == ".json" or bool(columns))
    return arranged(lines, differing_first(lines) if is_for_reading and lines else columns, ())


def _mask_secrets(records: list[Record], theirs: set[str], entries: Sequence[Entry]) -> list[str]:
    """Number the secrets in the user's columns, so that rows stay apart. Returns a warning."""
    from orchestrator.commands.masking import Masker, secrets_of_rows
    from orchestrator.model.secrets import numbered

    mask = cache(Masker(secrets_of_rows(entry.row for entry in entries), numbered()))
    columns: dict[str, None] = {}
    for record in records:
        for name, value in record.items():
            if name in theirs and isinstance(value, str) and mask(value, name) != value:
                record[name], columns[name] = mask(value, name), None
    return [f"Secrets are masked in {', '.join(columns)}."] if columns else []


def _unlike_means(records: list[Record]) -> list[str]:
    from orchestrator.results.columns import UNLIKE

    listed = (each[UNLIKE].split(", ") for each in records if each.get(UNLIKE))
    if not (names := dict.fromkeys(name for each in listed for name in each)):
        return []
    return [
        f"These means are over rows that also differ in {', '.join(names)}. Add that to --by, or "
        "to --pool if it does not matter."
    ]


def _without_empty_columns(records: list[Record]) -> list[Record]:
    """A mean keeps its deviation, also where every group has one row."""
    from orchestrator.results.columns import MEAN, STD

    filled = {name for each in records for name, value in each.items() if value is not None}
    filled |= {name.removesuffix(MEAN) + STD for name in filled if name.endswith(MEAN)}
    return [{name: value for name, value in each.items() if name in filled} for each in records]


def _screen(overview: Overview, width: int) -> tuple[list[str], list[str]]:
    """The table's lines, and the names of the columns that it leaves out.

    It has the results, the columns that tell rows apart, and the trainer's metrics if they fit.
    """
    from orchestrator.results.columns import RESULTS
    from orchestrator.results.table import user_columns

    entries = [entry for entry in overview.entries if not entry.report.removed]
    theirs = user_columns(overview.plan) if overview.plan else []
    filled = _result_columns(entries, theirs)
    ours = {name: filled[name] for name in (*RESULTS, "val_step") if name in filled}
    first = Column("idx", [str(entry.idx) for entry in entries], right=True)
    width += len(GAP)  # `width_of` counts a gap after the last column too.
    lesser = ["attempts", "step", "gpu_hours"]
    if "val_loss" in ours:
        lesser.append("train_loss")
    for spare in lesser:
        if width_of([first, *ours.values()]) + _KEY_COLUMNS_WIDTH > width:
            ours.pop(spare, None)
    keys = key_columns(overview.plan, entries, width - width_of([first, *ours.values()]))
    shown = [first, *keys.values(), *ours.values()]
    hidden = []
    taken = width_of(shown)
    for column in (column for name, column in filled.items() if name not in ours):
        if taken + width_of([column]) <= width:
            shown.append(column)
            taken += width_of([column])
        else:
            hidden.append(column.header)
    room = width - width_of(shown)
    others = differing_columns(overview.plan, entries, room, keys) if overview.plan else {}
    shown[1 + len(keys) : 1 + len(keys)] = others.values()
    hidden += [name for name in theirs if name not in keys and name not in others]
    return table(shown), hidden


def _result_columns(entries: Sequence[Entry], theirs: Sequence[str]) -> dict[str, Column]:
    """The sheet's result columns, less those that say nothing, such as `attempts` all at 1."""
    from orchestrator.results.columns import result_headers

    results = [entry.sheet_line() for entry in entries]
    names = dict.fromkeys(name for cells in results for name in cells)
    headers = result_headers(theirs, names)
    columns = {name: _column(headers[name], [each.get(name) for each in results]) for name in names}
    uninformative = {"attempts": {"", "0", "1"}, "gpu_hours": {"", "0"}}
    return {n: c for n, c in columns.items() if not set(c.cells) <= uninformative.get(n, {""})}


def _column(name: str, values: Sequence[object]) -> Column:
    from orchestrator.results.columns import ORIGIN_COLUMNS, OUR_PREFIX

    def spell(value: object) -> str:
        if isinstance(value, float) and "loss" in name:
            return loss(value)
        return hours(value) if isinstance(value, float) and name == "gpu_hours" else number(value)

    # Paths and ids are never cut, since people copy them.
    most = sys.maxsize if name.removeprefix(OUR_PREFIX) in ORIGIN_COLUMNS else 40
    numeric = not any(isinstance(value, str) for value in values)
    return Column(name, [clip(spell(value), most) for value in values], right=numeric)
