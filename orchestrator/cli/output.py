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

if TYPE_CHECKING:
    from orchestrator.commands.cancel_retry import Changed


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    if text := "\n".join(lines):
        print_text(f"{text}\n", err=err)


def print_text(text: str, *, err: bool = False) -> None:
    click.echo(text, nl=False, err=err, color=False if os.environ.get("NO_COLOR") else None)


def print_json(data: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(data, enc_hook=str), indent=2))


def say(*lines: str) -> None:
    print_lines(lines, err=True)


def conclude(warnings: Sequence[str], errors: Sequence[str] = ()) -> None:
    say(*(click.style(warning, fg="yellow") for warning in warnings))
    if errors:
        raise SweepError("\n".join(errors))


def report_change(report: "Changed", done: str, as_json: bool) -> None:
    from orchestrator.cli.submit import change_screen

    if as_json:
        print_json(report)
    else:
        print_lines(change_screen(report, done))
    conclude(report.warnings, report.errors)


def on_terminal() -> bool:
    return sys.stdout.isatty()


GAP = "  "
COLOURS = {
    Status.DONE: "green",
    Status.RUNNING: "cyan",
    Status.QUEUED: "blue",
    Status.FAILED: "red",
    Status.UNKNOWN: "magenta",
    Status.WAITING: "yellow",
}


class Column(Struct, frozen=True):
    header: str
    cells: Sequence[str]  # May hold colour.
    right: bool = False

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
    """One line, with nothing in it that a terminal would obey."""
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


def near(path: str | Path) -> str:
    """A path from the working folder, if it lies below it."""
    return str(path).removeprefix(f"{Path.cwd()}/")
