"""One HTML page about a sweep or a table, which needs no network, and its figures as files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from orchestrator.config.file import FitTable, PruneTable
from orchestrator.model.errors import InputError
from orchestrator.model.secrets import masked, without
from orchestrator.results.curves import CURVE_COLUMNS, curve_lines
from orchestrator.results.needs_you import Notice
from orchestrator.results.table import FINISHED, Result, Table
from orchestrator.results.view import RowStatus
from orchestrator.scaling import summary
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.fitting import Fit, fit
from orchestrator.scaling.report import law_charts, run_charts
from orchestrator.scaling.report.chart import MAKER, Chart
from orchestrator.scaling.runs import (
    OF_ANOTHER_GROUP,
    Excluded,
    Runs,
    select_runs,
)
from orchestrator.scaling.sources import Source, StoredSweep, SweepLike, join, load, options_for
from orchestrator.scaling.tuning import Best, best, score_columns
from orchestrator.store.environment import own_secrets
from orchestrator.store.paths import sources_of
from orchestrator.store.readers import EVERYONE, Readers, readers_of, written_for

if TYPE_CHECKING:
    from orchestrator.scaling.report.plots import Plot

_RATE_NAMES = ("lr", "learning_rate", "max_lr", "peak_lr")
_SHORTEST_KEY = 12  # Characters. A shorter value of a variable may be a setting of the table too.


@dataclass
class Report:
    table: Table
    made: pd.Timestamp
    budgets: Sequence[float]
    filters: str = ""
    gpu_hours: dict[str, float] = field(default_factory=dict)  # "spent", "lost" and "left".
    columns: Columns | None = None
    fit: Fit | None = None
    why_no_fit: str | None = None
    excluded: list[Excluded] = field(default_factory=list)
    score: Columns | None = None  # It names the loss, also where the sizes are not known.
    best_row: Result | None = None
    rates: Best | None = None
    notices: list[Notice] = field(default_factory=list)
    statuses: list[RowStatus] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    readers: Readers = EVERYONE  # Of the files that it was made from, and so of its own.

    @cached_property
    def plots(self) -> list[Plot]:
        from orchestrator.scaling.report.plots import draw  # The page needs no Matplotlib.

        return list(map(draw, self.charts))

    def html(self) -> str:
        from orchestrator.scaling.report.page import render

        return render(self)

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
        write_files(
            {Path(page): self.html().encode(errors="replace")} | images, self.readers, force=force
        )
        return list(plots)


def report(source: Source, **given: Any) -> Report:
    """Takes the options of `fit`. Where no fit can be made yet, the report says why."""
    table = _without_secrets(load(source))
    options = options_for(table, **given)
    made = Report(table, pd.Timestamp.now("UTC"), options.predict)
    _add_law(made, options, given)
    _add_best_row(made, options)
    overview = source.status() if isinstance(source, SweepLike) else None
    prune = PruneTable()
    if isinstance(source, str | PathLike):
        made.readers = readers_of(*sources_of(Path(source).expanduser()))
    if isinstance(source, StoredSweep) and overview:
        made.readers = readers_of(*sources_of(overview.sheet))
        made.notices, made.statuses, prune = (
            overview.notices(),
            overview.rows,
            overview.plan.config.prune,
        )
    _add_rates(made, options, prune)
    if made.columns:
        made.charts += law_charts.score_charts(table, law_charts.as_runs(table.rows, made.columns))
    if isinstance(source, SweepLike):
        made.charts += filter(None, _run_charts(made, source, overview))
    made.gpu_hours = _gpu_hours(table, overview)
    return made


def write_files(files: dict[Path, bytes], readers: Readers, *, force: bool) -> None:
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
            with written_for(path, readers):
                path.write_bytes(content)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}.") from None


def _without_secrets(table: Table) -> Table:
    """Secrets are numbered, so that rows which differ in one are still told apart."""
    numbers: dict[str, int] = {}
    known = own_secrets().values()

    def label(secret: str) -> str:
        return f"(secret {numbers.setdefault(secret, len(numbers) + 1)})"

    @cache
    def mask(name: str, text: str) -> str:
        return without(known, masked(text, label, name=name), _SHORTEST_KEY)

    def shown(row: Result) -> Result:
        texts = {name: mask(name, cell) for name, cell in row.values.items() if type(cell) is str}
        return replace(row, values=row.values | texts)

    return replace(table, rows=list(map(shown, table.rows)))


def _add_law(made: Report, options: FitTable, given: dict[str, Any]) -> None:
    table = made.table
    runs: Runs | None = None
    try:
        _, made.columns = join([table], options)
        runs, made.excluded = select_runs(
            table, made.columns, where=options.where, drop_worst=options.drop_worst
        )
        made.fit = fit(table, **given)
        runs, groups = made.fit.runs, made.fit.groups.values() or [made.fit]
        fitted = {row for group in groups for seeds in group.runs.rows for row in seeds}
        made.excluded = [each for each in made.fit.excluded if each.row not in fitted]
    except CannotFit as error:
        made.why_no_fit = str(error).removeprefix(f"{table.name}: ")
    made.filters = summary.filters(options, made.fit.group if made.fit else None)
    if runs and made.columns:
        others = [each.row for each in made.excluded if each.detail != OF_ANOTHER_GROUP]
        charts = law_charts.LawCharts(runs, law_charts.as_runs(others, made.columns))
        made.charts += charts.of(made.fit, options.predict)
    if made.fit and made.fit.groups:
        made.charts.append(law_charts.groups_chart(made.fit))


def _add_best_row(made: Report, options: FitTable) -> None:
    table = made.table
    with suppress(InputError):  # No column of losses is known.
        made.score = score = made.columns or score_columns(table, options.loss)
        losses = {
            row: loss
            for row in table.where(options.where or None).rows
            if not row.is_trunk and score.standing_of(row) == FINISHED
            if (loss := score.loss_of(row)) is not None
        }
        made.best_row = min(losses, key=losses.__getitem__, default=None)


def _add_rates(made: Report, options: FitTable, prune: PruneTable) -> None:
    """For what `[prune]` tunes, or else a column that is named like a learning rate."""
    table, score = made.table, made.score
    over = prune.over or next(filter(table.filled, _RATE_NAMES), None)
    if not (over and score) or score.one_minus:
        return
    with suppress(InputError):
        found = best(
            table,
            over=over,
            by=prune.by or None,
            **{key: getattr(options, key) for key in ("loss", "where", "params", "tokens")},
        )
        found.groups[:] = [g for g in found.groups if g.trials and len(g.values(found.over[0])) > 1]
        values = (t.row.number(found.over[0]) or 0 for group in found.groups for t in group.trials)
        if min(values, default=0) > 0:
            made.rates = found
            made.charts.append(law_charts.rates_chart(found, made.columns))


def _run_charts(made: Report, sweep: SweepLike, overview: Any) -> Iterator[Chart | None]:
    rows, columns = {row.idx: row for row in made.table.rows}, made.columns
    sizes = {n: columns.params_of(r) if columns else r.number("params") for n, r in rows.items()}
    if isinstance(sweep, StoredSweep):  # A frame of every step would take gigabytes.
        lines = curve_lines(sweep.paths, overview.entries, overview.plan)
    else:
        lines = sweep.curves()[CURVE_COLUMNS].itertuples(index=False, name=None)
    yield from run_charts.curve_charts(lines, rows, {n: s for n, s in sizes.items() if s and s > 0})
    yield run_charts.branches_chart(made.statuses, rows)
    yield run_charts.timeline(sweep.attempts(), rows, made.made)


def _gpu_hours(table: Table, overview: Any) -> dict[str, float]:
    if overview:
        hours = {name: getattr(overview.spend, name) for name in ("spent", "lost", "left")}
    else:
        cells = (row.results.get("gpu_hours") for row in table.rows)
        hours = {"spent": sum(cell for cell in cells if isinstance(cell, int | float))}
    return {name: amount for name, amount in hours.items() if amount}
