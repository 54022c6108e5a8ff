"""Printing, and the numbers and tables that screens are made of."""

import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec import Struct

from orchestrator.model.errors import SweepError
from orchestrator.model.state import Status
from orchestrator.model.units import name_rows

if TYPE_CHECKING:
    from orchestrator.commands.cancel_retry import Changed

GAP = "  "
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


def print_json(data: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(data, enc_hook=str), indent=2))


def say(*lines: str) -> None:
    """Print a message for the user. It goes to stderr, since stdout is for data."""
    print_lines(lines, err=True)


def conclude(warnings: Sequence[str], errors: Sequence[str] = ()) -> None:
    """Print the warnings, and end the command with exit code 1 if there are errors."""
    say(*(click.style(warning, fg="yellow") for warning in warnings))
    if errors:
        raise SweepError("\n".join(errors))


def report_change(report: "Changed", verb: str, as_json: bool) -> None:
    """Print what `cancel` or `retry` did. `verb` is "cancelled" or "retrying"."""
    if as_json:
        print_json(report)
    else:
        lines = [f"{report.sweep}: {verb} {name_rows(report.rows) if report.rows else 'nothing'}."]
        lines += [f"  Left {name_rows(rows)}: {why}." for why, rows in report.skipped.items()]
        print_lines(lines + ["  The pause is lifted."] * report.unpaused)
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
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{3 if abs(value) >= 1e7 else 5}g}")


def loss(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if 1e-3 <= abs(value) < 100 else number(value)


def hours(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.{1 if value >= 1 else 3}f}"


def bar(fraction: float, width: int) -> str:
    filled = int(min(1, max(0, fraction)) * width)
    return "━" * filled + click.style("╌" * (width - filled), dim=True)


def coloured(status: Status, text: str | None = None) -> str:
    return click.style(text or status, fg=COLOURS.get(status))


def short_path(path: str | Path) -> str:
    """The path relative to the working folder if it lies below it, and otherwise in full."""
    return str(path).removeprefix(f"{Path.cwd()}/")
