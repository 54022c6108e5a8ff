"""One HTML page about a sweep or a table, which needs no network, and its figures as files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from orchestrator.config.file import FitTable, PruneTable
from orchestrator.model.errors import InputError
from orchestrator.model.secrets import masked, numbered, without
from orchestrator.results.columns import free_name
from orchestrator.results.curves import curve_lines
from orchestrator.results.needs_you import Notice
from orchestrator.results.table import Result, Table
from orchestrator.results.view import RowStatus
from orchestrator.scaling import summary
from orchestrator.scaling.answers import Comparison, Fit
from orchestrator.scaling.columns import CannotFit, Columns
from orchestrator.scaling.fitting import NoBaselineLaw, fit
from orchestrator.scaling.report import law_charts, run_charts
from orchestrator.scaling.report.chart import MAKER, Chart
from orchestrator.scaling.report.groups import (
    RowGroup,
    group_columns,
    is_awaited,
    rates_of,
    row_groups,
    winner_of,
)
from orchestrator.scaling.sources import Source, SweepLike, join, load, options_for
from orchestrator.scaling.tuning import score_columns
from orchestrator.sheet import column_name
from orchestrator.store.environment import own_secrets
from orchestrator.store.paths import sources_of
from orchestrator.store.readers import EVERYONE, Readers, readers_of, written_for

if TYPE_CHECKING:
    from orchestrator.scaling.report.plots import Plot

# A secret with fewer characters is not masked, since an ordinary cell may hold the same text.
_SHORTEST_KEY = 12
_MOST_CHARTED_GROUPS = 20
_MOST_SCORE_FIGURES = 24  # A stage may have a thousand scores, which the page's menu can hold.


@dataclass
class Report:
    table: Table
    made: pd.Timestamp
    budgets: Sequence[float]
    filters: str = ""
    gpu_hours: dict[str, float] = field(default_factory=dict)  # "spent", "lost" and "left".
    columns: Columns | None = None
    fit: Fit | None = None  # Of the baseline, if there are groups.
    comparison: Comparison | None = None
    why_no_fit: str | None = None
    score: Columns | None = None  # It names the loss, also where the sizes are not known.
    by: list[str] = field(default_factory=list)  # The columns that tell the groups apart.
    groups: list[RowGroup] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    statuses: list[RowStatus] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    readers: Readers = EVERYONE  # Who may read its source files, and so the files that it writes.

    @cached_property
    def plots(self) -> list[Plot]:
        from orchestrator.scaling.report.plots import draw  # The page needs no Matplotlib.

        scores = [chart.name for chart in self.charts if chart.family == law_charts.SCORES]
        skipped = set(scores[_MOST_SCORE_FIGURES:])
        return [draw(chart) for chart in self.charts if chart.name not in skipped]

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


class Laws(NamedTuple):
    fit: Fit | None = None
    comparison: Comparison | None = None
    why_no_fit: str | None = None


def report(source: Source, **given: Any) -> Report:
    """Takes the options of `fit`. Where no fit can be made yet, the report says why."""
    table = without_secrets(load(source))
    overview = source.status() if isinstance(source, SweepLike) else None
    made = report_of_results(table, options_for(table, **given), laws_of(table, given), overview)
    if isinstance(source, str | PathLike):
        made.readers = readers_of(*sources_of(Path(source).expanduser()))
    elif isinstance(source, SweepLike) and overview:
        made.readers = readers_of(*sources_of(overview.sheet))
        # The curves are streamed, since a DataFrame of every step would take gigabytes.
        lines = curve_lines(source.paths, overview.entries, overview.plan)
        made.charts += charts_of_runs(made, run_charts.by_row(lines), source.attempts())
    return made


def laws_of(table: Table, given: dict[str, Any]) -> Laws:
    try:
        found = fit(table, **given)
    except NoBaselineLaw as error:
        baseline = error.comparison.baseline
        return Laws(None, error.comparison, f"{baseline}: {error.comparison.without_law[baseline]}")
    except CannotFit as error:
        return Laws(why_no_fit=str(error).removeprefix(f"{table.name}: "))
    return Laws(found, found.comparison)


def report_of_results(table: Table, options: FitTable, laws: Laws, overview: Any) -> Report:
    """All of the report that needs no log. `overview` is the status of a sweep, or None."""
    made = Report(table, pd.Timestamp.now("UTC"), options.predict, summary.filters(options))
    made.fit, made.comparison, made.why_no_fit = laws
    made.gpu_hours = _gpu_hours(table, overview)
    with suppress(CannotFit):
        _, made.columns = join([table], options)
    with suppress(InputError):  # No column of losses is known.
        made.score = made.columns or score_columns(table, options.loss)
    if overview:
        made.notices, made.statuses = overview.notices(), overview.rows
    _add_groups(made, options, overview.plan.config.prune if overview else PruneTable())
    made.charts += _result_charts(made)
    return made


def write_files(files: dict[Path, bytes], readers: Readers, *, force: bool) -> None:
    """Without `force`, a file is replaced only if an earlier report wrote it."""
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


def without_secrets(table: Table) -> Table:
    known, label = own_secrets().values(), numbered()

    @cache
    def mask(name: str, text: str) -> str:
        return without(known, masked(text, label, name=name), _SHORTEST_KEY)

    def shown(row: Result) -> Result:
        texts = {name: mask(name, cell) for name, cell in row.values.items() if type(cell) is str}
        return replace(row, values=row.values | texts)

    return replace(table, rows=list(map(shown, table.rows)))


def _add_groups(made: Report, options: FitTable, prune: PruneTable) -> None:
    made.by = group_columns(made.table, options, made.columns, made.score)
    made.groups = row_groups(made.table, made.by, options, made.columns, made.fit, made.comparison)
    if score := made.score:
        for group in (each for each in made.groups if not all(map(is_awaited, each.table.rows))):
            group.winner = winner_of(group.table, score)
            group.rates = rates_of(group.table, score, options, prune)


def _result_charts(made: Report) -> Iterator[Chart]:
    groups, columns = made.groups[:_MOST_CHARTED_GROUPS], made.columns
    if made.by and any(group.runs for group in groups):
        yield law_charts.groups_chart(groups, made.by)
    suffixes: set[str] = set()
    for group in groups:
        # The first group's figures get no suffix, like those of a table with no groups.
        suffix = free_name(column_name(group.name)[:40], suffixes, "_") if suffixes else ""
        suffixes.add(suffix)
        for chart in law_charts.charts_of(group, columns, made.budgets):
            name = f"{chart.name}-{suffix}" if suffix else chart.name
            yield replace(chart, name=name, group=group.name) if made.by else chart
    if columns:
        yield from law_charts.score_charts(made.table, groups, columns)


def charts_of_runs(
    made: Report, curves: Iterable[run_charts.RowCurve], attempts: pd.DataFrame
) -> list[Chart]:
    rows, columns = {row.idx: row for row in made.table.rows}, made.columns
    sizes = {n: columns.params_of(r) if columns else r.number("params") for n, r in rows.items()}
    charts = (
        *run_charts.curve_charts(curves, rows, {n: s for n, s in sizes.items() if s and s > 0}),
        run_charts.branches_chart(made.statuses, rows),
        run_charts.timeline(attempts, rows, made.made),
    )
    return list(filter(None, charts))


def _gpu_hours(table: Table, overview: Any) -> dict[str, float]:
    if overview:
        hours = {name: getattr(overview.spend, name) for name in ("spent", "lost", "left")}
    else:
        cells = (row.results.get("gpu_hours") for row in table.rows)
        hours = {"spent": sum(cell for cell in cells if isinstance(cell, int | float))}
    return {name: amount for name, amount in hours.items() if amount}
