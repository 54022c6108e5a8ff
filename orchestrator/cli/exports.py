"""The files that `-o` writes."""

from __future__ import annotations

import json
from collections.abc import Container
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import msgspec

from orchestrator.model.errors import InputError
from orchestrator.store.paths import home_of, sources_of
from orchestrator.store.readers import readers_of, written_for

if TYPE_CHECKING:
    from orchestrator.commands.sweep import Sweep
    from orchestrator.results.curves import Curves
    from orchestrator.results.records import Record

MARKUP = (".md", ".tex")


def check_target(output: Path, sweep: Sweep) -> None:
    if output == sweep.sheet:
        raise InputError(f"{output.name} is the sheet itself, which `sweep results` alone updates.")
    if output.exists() and (home_of(output).exists() or output.with_suffix(".toml").exists()):
        raise InputError(f"{output.name} is the sheet of a sweep. Export to another name.")
    if output.suffix.lower() not in (".csv", ".tsv", ".xlsx", ".json", *MARKUP):
        raise InputError(f"{output.name}: export to a .csv, .tsv, .xlsx, .json, .md or .tex file.")
    if not output.parent.is_dir():
        raise InputError(f"{output}: cannot be written: there is no folder {output.parent}.")


def exported_from(sheet: Path, output: Path) -> AbstractContextManager[None]:
    """An export that is written in this block is no more readable than the sheet and its config."""
    return written_for(output, readers_of(*sources_of(sheet)))


def export_curves(path: Path, curves: Curves) -> int:
    """Writes the lines as they come, and returns their number."""
    from orchestrator.sheet import write_table

    if path.suffix.lower() != ".json":
        return write_table(path, curves.columns, curves)
    with path.open("wb") as file:
        written = write_json_list(file, curves)
        file.write(b"\n")
    return written


def write_json_list(file: IO[bytes], curves: Curves) -> int:
    """An object for each step, each on a line of its own. Returns their number."""
    written = 0
    file.write(b"[")
    for written, line in enumerate(curves, 1):
        record = msgspec.json.encode(dict(zip(curves.columns, line, strict=True)))
        file.write((b",\n  " if written > 1 else b"\n  ") + record)
    file.write(b"\n]")
    return written


def export(path: Path, records: list[Record], measured: Container[str]) -> None:
    """`measured` are the columns of results, which are rounded in a table for reading."""
    from orchestrator.sheet import write_table

    suffix = path.suffix.lower()
    if suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif suffix in MARKUP:
        from orchestrator.results.markup import latex, markdown
        from orchestrator.results.rounding import rounded_columns

        columns = rounded_columns(records, measured)
        rows = list(zip(*columns.values(), strict=True))
        text = (markdown if suffix == ".md" else latex)(list(columns), rows)
        path.write_text(text, encoding="utf-8", errors="replace")
    else:
        write_table(path, list(records[0]) if records else [], [list(r.values()) for r in records])
