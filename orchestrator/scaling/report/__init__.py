"""One HTML page about a sweep or a table, which needs no network, and its figures as files."""

from __future__ import annotations

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from orchestrator.model.errors import InputError
from orchestrator.model.units import count
from orchestrator.scaling import summary
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.fitting import Fit, fit
from orchestrator.scaling.report.plots import MAKER, Plot, law_plots, loss_curves, styled, timeline
from orchestrator.scaling.runs import Excluded, select_runs
from orchestrator.scaling.sources import join, options_for
from orchestrator.scaling.summary import figures, scientific
from orchestrator.scaling.table import Row, Source, SweepLike, Table, load
from orchestrator.sheet import Value

_HERE = Path(__file__).parent

STATUSES = ("done", "running", "queued", "waiting", "new", "stale", "cancelled", "failed")

_HIDDEN_COLUMNS = {"idx", "sweep_idx", "stale", "val_is_old", "ended_early"}


@dataclass(frozen=True)
class Cell:
    """A cell of the page's table."""

    text: str
    number: float | None = None  # What it sorts by.
    hint: str = ""


@dataclass(frozen=True)
class Listing:
    header: list[str]
    numeric: list[bool]
    lines: list[tuple[int, list[Cell]]]  # With the row's index.


@dataclass(frozen=True)
class Report:
    table: Table
    made: pd.Timestamp
    gpu_hours: dict[str, float]  # Under "spent", "lost" and "left", where they are known.
    columns: Columns | None
    fit: Fit | None
    why_no_fit: str | None
    budgets: Sequence[float]
    plots: list[Plot]
    filters: str

    def save(
        self,
        page: Path | str,
        *,
        figures: Path | str | None = None,
        format: str = "png",
        force: bool = False,
    ) -> list[Path]:
        """Writes the page, and the figures if given a folder. Returns the figures' paths."""
        plots = {Path(figures, f"{p.name}.{format}"): p for p in self.plots} if figures else {}
        images = {path: plot.image(format) for path, plot in plots.items()}
        write_files({Path(page): self.html().encode()} | images, force=force)
        return list(plots)

    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["prose"] = _prose
        script = (_HERE / "page.js").read_text(encoding="utf-8")
        return environment.get_template("page.html.j2").render(
            vars(self),
            tally=tally(self.table),
            maker=MAKER,
            statuses=STATUSES,
            listing=listing(self.table, self.columns, self.fit.excluded if self.fit else None),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            summary=summary,
            plural=count,
        )


def report(source: Source, **given: Any) -> Report:
    """Takes the options of `fit`. Where no fit can be made yet, the report says why."""
    table = load(source)
    options = options_for(table, **given)
    columns = runs = result = why_no_fit = None
    try:
        _, columns = join([table], options)
        runs, _ = select_runs(table, columns, where=options.where, drop_worst=options.drop_worst)
        result = fit(table, **given)
        runs = result.runs
    except CannotFit as error:
        why_no_fit = str(error).removeprefix(f"{table.name}: ")

    now = pd.Timestamp.now("UTC")
    with styled():
        plots = list(law_plots(runs, result, options.predict)) if runs else []
        if isinstance(source, SweepLike):
            curves = loss_curves(source.curves(), _sizes(table, columns))
            plots += filter(None, [curves, timeline(source.attempts(), now)])
    hours = _gpu_hours(source, table)
    chosen = summary.filters(options, result.group if result else None)
    return Report(table, now, hours, columns, result, why_no_fit, options.predict, plots, chosen)


def _prose(text: str) -> Markup:
    """A terminal sentence as HTML: `names` become code, and powers superscripts."""
    named = re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(text)))
    return Markup(re.sub(r"C\^(-?\d+\.\d+)", r"<var>C</var><sup>\1</sup>", named))


def write_files(files: dict[Path, bytes], *, force: bool) -> None:
    """Unless by `force`, only an earlier report's files are replaced."""
    try:
        for path in filter(Path.is_file, () if force else files):
            if MAKER.encode() not in path.read_bytes():
                raise InputError(
                    f"{path} exists, and is not from an earlier report."
                    " Choose another name, or replace it with --force."
                )
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}.") from None


def _sizes(table: Table, columns: Columns | None) -> dict[int, float]:
    """Each row's size, to colour its curve. `columns` is None until some row has a final loss."""
    sizes = {r.idx: columns.params_of(r) if columns else r.number("params") for r in table.rows}
    return {idx: size for idx, size in sizes.items() if size and size > 0}


def _gpu_hours(source: Source, table: Table) -> dict[str, float]:
    if isinstance(source, SweepLike):
        spend = source.status().spend
        hours = {"spent": spend.spent, "lost": spend.lost, "left": spend.left}
    else:
        cells = (row.result("gpu_hours") for row in table.rows)
        hours = {"spent": sum(cell for cell in cells if isinstance(cell, int | float))}
    return {name: amount for name, amount in hours.items() if amount}


def tally(table: Table) -> dict[str, int]:
    """Rows by status, in the order that a progress bar shows them."""
    counts = Counter(filter(None, map(_status, table.rows)))
    return {s: counts[s] for s in (*STATUSES, *sorted(set(counts) - set(STATUSES))) if counts[s]}


def listing(table: Table, columns: Columns | None, excluded: list[Excluded] | None) -> Listing:
    """The page's table, with status and loss first. `excluded` is None where there is no fit."""
    first: list[str | None] = ["status", "sweep_status", "reason", "sweep_reason"]
    if columns:
        first += [columns.loss, columns.other_loss, columns.params, columns.tokens, columns.flops]
    filled = {name for row in table.rows for name in row.values} - _HIDDEN_COLUMNS
    names = [name for name in dict.fromkeys([*first, *table.columns]) if name and name in filled]
    left_out = {e.row: Cell(e.reason, hint=e.detail) for e in excluded or []}

    def entries(row: Row) -> list[Cell]:
        in_fit = [] if excluded is None else [left_out.get(row, Cell("used"))]
        return [Cell(str(row.idx), row.idx), *in_fit, *(_cell(row, name) for name in names)]

    lead = {"idx": True} if excluded is None else {"idx": True, "in the fit": False}
    return Listing(
        header=[*lead, *names],
        numeric=[*lead.values(), *(table.filled(name) > 0 for name in names)],
        lines=[(row.idx, entries(row)) for row in table.rows],
    )


def _status(row: Row) -> str | None:
    status = "stale" if row.flag("stale") else row.result("status")
    return None if status is None else str(status)


def _cell(row: Row, name: str) -> Cell:
    value = _status(row) if name == "status" and row.flag("stale") else row.values.get(name)
    return Cell("" if value is None else _spell(value), row.number(name))


def _spell(value: Value) -> str:
    if type(value) not in (int, float) or isinstance(value, str):
        return str(value)  # Text, or a number such as 1.3B whose spelling is kept.
    if abs(value) >= 1e15:
        return scientific(value, 3)
    if abs(value) >= 1e4:
        return f"{value:,.0f}"
    is_as_typed = float(f"{value:.6g}") == value
    return f"{value:,g}" if is_as_typed or value < 0 else figures(value, 5)
