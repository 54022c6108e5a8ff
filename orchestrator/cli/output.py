"""Data goes to stdout and messages to stderr. Colour appears only on a terminal."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click
import msgspec

from orchestrator.records.errors import SweepError

if TYPE_CHECKING:
    from orchestrator.api.changes import Changed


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
    from orchestrator.cli.screens.submission import change_screen

    if as_json:
        print_json(report)
    else:
        print_lines(change_screen(report, done))
    conclude(report.warnings, report.errors)


def on_terminal() -> bool:
    return sys.stdout.isatty()
