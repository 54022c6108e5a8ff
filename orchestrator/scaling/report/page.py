"""Gathers what is known about a sweep or a table, and lays it out."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from orchestrator.records.errors import InputError
from orchestrator.scaling import quantities, summary
from orchestrator.scaling.columns import CannotFit, Columns, find_columns
from orchestrator.scaling.fitting import Fit, fit
from orchestrator.scaling.report.law_plots import law_plots
from orchestrator.scaling.report.listing import STATUSES, listing, tally
from orchestrator.scaling.report.run_plots import loss_curves, timeline
from orchestrator.scaling.report.style import MAKER, Plot, styled
from orchestrator.scaling.runs import select_runs
from orchestrator.scaling.table import Source, SweepLike, Table, load

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Report:
    table: Table
    made: pd.Timestamp
    gpu_hours: dict[str, float]  # Those known, of spent, lost and left.
    columns: Columns | None
    fit: Fit | None
    why_no_fit: str | None
    budgets: Sequence[float]
    plots: list[Plot]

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
        try:
            if not force:
                _require_ours([Path(page), *plots])
            _write(Path(page), self.html().encode())
            for path, plot in plots.items():
                _write(path, plot.image(format))
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be written: {error.strerror}.") from None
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
            quantities=quantities,
        )


def report(
    source: Source,
    *,
    predict: Sequence[float] = (),
    where: str | None = None,
    drop_worst: int = 0,
    **column_options: Any,
) -> Report:
    """Takes what `fit` takes. Where no fit can be made yet, the report says why."""
    table = load(source)
    columns = runs = result = why_no_fit = None
    try:
        columns = find_columns(table, **column_options)
        runs, _ = select_runs(table, columns, where=where, drop_worst=drop_worst)
        result = fit(table, where=where, drop_worst=drop_worst, **column_options)
    except CannotFit as error:
        why_no_fit = str(error).removeprefix(f"{table.name}: ")

    now = pd.Timestamp.now("UTC")
    with styled():
        plots = list(law_plots(runs, result, predict)) if runs else []
        if isinstance(source, SweepLike):
            curves = loss_curves(source.curves(), _sizes(table, columns))
            plots += filter(None, [curves, timeline(source.attempts(), now)])
    hours = _spend(source) if isinstance(source, SweepLike) else _hours_in(table)
    return Report(table, now, hours, columns, result, why_no_fit, predict, plots)


def _prose(text: str) -> Markup:
    """A sentence written for the terminal, with its `names` and powers set in type."""
    named = re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(text)))
    return Markup(re.sub(r"C\^(-?\d+\.\d+)", r"<var>C</var><sup>\1</sup>", named))


def _require_ours(paths: list[Path]) -> None:
    for path in filter(Path.is_file, paths):
        if MAKER.encode() not in path.read_bytes():
            raise InputError(
                f"{path} exists, and is not from an earlier report."
                " Choose another name, or replace it with --force."
            )


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _sizes(table: Table, columns: Columns | None) -> dict[int, float]:
    """A sweep has loss curves to colour before it has the losses that `columns` needs."""
    sizes = {r.idx: columns.params_of(r) if columns else r.number("params") for r in table.rows}
    return {idx: size for idx, size in sizes.items() if size and size > 0}


def _spend(sweep: SweepLike) -> dict[str, float]:
    spend = sweep.status().spend
    hours = {"spent": spend.spent, "lost": spend.lost, "left": spend.left}
    return {name: amount for name, amount in hours.items() if amount}


def _hours_in(table: Table) -> dict[str, float]:
    hours = [row.ours("gpu_hours") for row in table.rows]
    spent = sum(amount for amount in hours if isinstance(amount, int | float))
    return {"spent": spent} if spent else {}
