"""Printing, and the numbers and tables that screens are made of."""

from __future__ import annotations

import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec import Struct

from orchestrator.model.errors import SweepError
from orchestrator.model.secrets import masked
from orchestrator.model.state import Status
from orchestrator.model.units import name_rows

if TYPE_CHECKING:
    from orchestrator.commands.cancel import Changed
    from orchestrator.plan.rows import Plan
    from orchestrator.results.view import Entry
    from orchestrator.sheet import Cell

GAP = "  "
SHORT = 16  # A key column with a longer cell is tried only after all the others.
WIDEST = 28
COLOURS = {
    Status.DONE: "green",
    Status.RUNNING: "cyan",
    Status.QUEUED: "blue",
    Status.FAILED: "red",
    Status.UNKNOWN: "magenta",
    Status.WAITING: "yellow",
}


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    if text := "\n".join(lines):
        print_text(f"{text}\n", err=err)


def print_text(text: str, *, err: bool = False) -> None:
    click.echo(text, nl=False, err=err, color=False if os.environ.get("NO_COLOR") else None)


def print_json(data: object, mask: Callable[[str], str] = str) -> None:
    click.echo(
        mask(msgspec.json.format(msgspec.json.encode(data, enc_hook=str).decode(), indent=2))
    )


def say(*lines: str) -> None:
    """Print a message for the user. It goes to stderr, since stdout is for data."""
    print_lines(lines, err=True)


def conclude(warnings: Sequence[str], errors: Sequence[str] = ()) -> None:
    """Print the warnings, and end the command with exit code 1 if there are errors."""
    say(*(click.style(warning, fg="yellow") for warning in warnings))
    if errors:
        raise SweepError("\n".join(errors))


def report_change(report: Changed, verb: str, as_json: bool) -> None:
    """Print what a command did to rows. `verb` is such as "cancelled" or "retrying"."""
    if as_json:
        print_json(report)
    else:
        stage = f"{report.stage} for " if report.stage else ""
        what = stage + name_rows(report.rows) if report.rows else "nothing"
        lines = [f"{report.sweep}: {verb} {what}."]
        if report.afresh:
            lines.append(f"  From the beginning, in a new run folder: {name_rows(report.afresh)}.")
        lines += [f"  Left {name_rows(rows)}: {why}." for why, rows in report.skipped.items()]
        if report.unpaused:
            lines.append(f"  The pause {'would be' if report.dry_run else 'is'} lifted.")
        print_lines(lines)
    conclude(report.warnings, report.errors)


def on_terminal() -> bool:
    return sys.stdout.isatty()


class Column(Struct, frozen=True):
    header: str
    cells: Sequence[str]  # They may hold colour codes.
    right: bool = False  # Whether the cells are aligned to the right.

    @property
    def width(self) -> int:
        return max(map(visible_length, [self.header, *self.cells]))


def visible_length(text: str) -> int:
    return len(click.unstyle(text)) if "\x1b" in text else len(text)


def table(columns: Sequence[Column]) -> list[str]:
    padded = []
    for column in columns:
        width, cells = column.width, [click.style(column.header, dim=True), *column.cells]
        gaps = (" " * (width - visible_length(cell)) for cell in cells)
        padded.append([g + c if column.right else c + g for c, g in zip(cells, gaps, strict=True)])
    return [GAP.join(line).rstrip() for line in zip(*padded, strict=True)]


def section(title: str, lines: list[str]) -> list[str]:
    return ["", click.style(title, bold=True), *(f"  {line}" for line in lines)] if lines else []


def width_of(columns: Sequence[Column]) -> int:
    return sum(column.width + len(GAP) for column in columns)


def clip(text: str, width: int) -> str:
    """The text as one line that fits the width, without control characters."""
    text = text if text.isprintable() else re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)
    return text if len(text) <= width else text[: max(0, width - 1)] + "…"


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(
        clip(text, 4 * width), width, initial_indent=indent, subsequent_indent=indent
    )


def number(value: object) -> str:
    """A value for a narrow column: `3e19`, `0.0003`, `2.3457`."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if abs(value) < 1e7 and (value % 1 == 0 or abs(value) >= 1e4):
        return str(round(value))
    text = f"{value:.3g}" if abs(value) >= 1e7 else f"{value:.5g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text) if "e" in text else text


def loss(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if 1e-3 <= abs(value) < 100 else number(value)


def hours(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.{1 if value >= 1 else 3}f}"


def date_and_time(moment: float) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(moment))


def bar(fraction: float, width: int) -> str:
    filled = int(min(1, max(0, fraction)) * width)
    return "━" * filled + click.style("╌" * (width - filled), dim=True)


def coloured(status: Status, text: str | None = None) -> str:
    return click.style(text or status, fg=COLOURS.get(status))


def short_path(path: str | Path) -> str:
    """The path relative to the working folder if it lies below it, and otherwise in full."""
    return str(path).removeprefix(f"{Path.cwd()}/")


def key_columns(plan: Plan | None, shown: Sequence[Entry], room: int) -> dict[str, Column]:
    """The few columns of a sheet that tell its rows apart, to show beside their results.

    Takes each column that separates more rows, from the left, where people put what varies.
    """
    if plan is None:
        return {}
    columns: dict[str, Column] = {}
    groups, distinct = [0] * len(plan.rows), 1
    for name, texts in _short_ones_first(plan):
        finer: dict[tuple[int, str], int] = {}
        split = [finer.setdefault(pair, len(finer)) for pair in zip(groups, texts, strict=True)]
        if len(finer) == distinct:
            continue
        column = _key_column(name, texts, shown, min(WIDEST, room - len(GAP)))
        if column:
            columns[name] = column
            groups, distinct, room = split, len(finer), room - column.width - len(GAP)
        if distinct == len(plan.rows):
            break
    return columns


def differing_columns(
    plan: Plan, shown: Sequence[Entry], room: int, taken: Container[str]
) -> dict[str, Column]:
    """As many as fit of the other columns that differ between the rows that are shown."""
    columns = {}
    for name, texts in _short_ones_first(plan):
        cells = (entry.row.cells.get(name) for entry in shown if entry.row)
        if name in taken or len({cell and cell.text for cell in cells}) < 2:
            continue
        if column := _key_column(name, texts, shown, min(WIDEST, room - len(GAP))):
            columns[name], room = column, room - column.width - len(GAP)
    return columns


def _short_ones_first(plan: Plan) -> Iterator[tuple[str, list[str]]]:
    long = []
    for name in plan.columns:
        texts = [cell.text if (cell := row.cells.get(name)) else "" for row in plan.rows]
        if max(map(len, texts), default=0) > SHORT:
            long.append((name, texts))
        else:
            yield name, texts
    yield from long


def _key_column(name: str, texts: list[str], shown: Sequence[Entry], room: int) -> Column | None:
    cells = [entry.row.cells.get(name) if entry.row else None for entry in shown]
    numeric = all(cell is None or not isinstance(cell.value, str) for cell in cells)
    if numeric:
        shorts = [_shortest(c) if c else "" for c in cells]
    else:
        safe = [masked(cell.text, lambda _: "***", name=name) if cell else "" for cell in cells]
        # Long commands and paths often start alike in every row, so that start is cut off.
        shared = os.path.commonprefix([*texts, *filter(None, safe)])  # noqa: RUF071 (not paths)
        cut = max(shared.rfind(" "), shared.rfind("/")) + 1 if max(map(len, texts)) > room else 0
        shorts = [clip(f"…{text[cut:]}" if cut and text else text, max(room, 8)) for text in safe]
    width = max(map(len, shorts), default=0)
    if max(width, min(len(name), 6)) > room:
        return None
    return Column(clip(name, min(room, max(width, SHORT))), shorts, right=numeric)


def _shortest(cell: Cell) -> str:
    """The number as it was typed, such as `1.3B`, unless the plain number is shorter."""
    spelt = number(cell.value)
    is_short = len(cell.text) <= len(spelt) and "," not in cell.text
    return cell.text if is_short or cell.spelling else spelt
