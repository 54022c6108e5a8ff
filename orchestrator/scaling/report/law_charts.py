"""The charts of finished runs: against the law, by group, by score and by learning rate."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.results.table import Result, Table
from orchestrator.scaling.answers import Fit
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.isoflop import Curve, find_curves
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, Floats, Law
from orchestrator.scaling.report.chart import COMPUTE, LOSS, PARAMETERS, Axis, Chart, Scale, Series
from orchestrator.scaling.report.groups import RowGroup
from orchestrator.scaling.report.names import brief, differing_columns, score_names
from orchestrator.scaling.runs import Runs
from orchestrator.scaling.tuning import Best, Group

SCORES = "Scores"

_MOST_LINES = 20
_MOST_IN_A_LEGEND = 8
_MOST_SCORED_DOTS = 20_000  # Over all scores, to keep the page small.


def as_runs(rows: Sequence[Result], columns: Columns) -> Runs:
    """Each row that has a size and tokens, whatever became of it. A missing loss is NaN."""
    sized = [row for row in rows if columns.params_of(row) and columns.tokens_of(row)]
    params, tokens, loss = (
        np.array(list(map(read, sized)), float)
        for read in (columns.params_of, columns.tokens_of, columns.loss_of)
    )
    budgets = [columns.budget_of(row) or np.nan for row in sized]
    budget = np.where(np.isnan(budgets), FLOPS_PER_PARAM_TOKEN * params * tokens, budgets)
    return Runs(params, tokens, np.where(loss > 0, loss, np.nan), budget, [[row] for row in sized])


def residuals(runs: Runs, law: Law) -> Floats:
    """How far each run lies above the law, in percent of the law's loss."""
    return 100 * (runs.loss / law.loss(runs.params, runs.tokens) - 1)


def charts_of(
    group: RowGroup, columns: Columns | None, budgets: Sequence[float]
) -> Iterator[Chart]:
    if group.runs and columns:
        others = as_runs([each.row for each in group.excluded], columns)
        yield from LawCharts(group.runs, others).of(group.fit, budgets)
    if group.rates:
        yield rates_chart(group.rates, columns)


class LawCharts:
    """`others` are the runs that were left out. On a live page, a fit may be of earlier runs."""

    def __init__(self, runs: Runs, others: Runs) -> None:
        self._runs, self._all_others = runs, others
        self._others = others.take(np.flatnonzero(~np.isnan(others.loss)))
        self._sizes = Scale.of(PARAMETERS, [*runs.params, *self._others.params])
        # A run that blew up stands at the top edge, or it would flatten all the rest.
        self._other_losses = np.minimum(self._others.loss, 1.25 * runs.loss.max())

    def of(self, fit: Fit | None, budgets: Sequence[float]) -> Iterator[Chart]:
        curves = find_curves(self._runs)
        if not any(curve.minimum for curve in curves):
            yield self._by_size(fit.form.law if fit else None)
        if curves:
            yield self._isoflop(curves)
        if fit:
            reach = [*fit.runs.flops, *(optimum.flops for optimum in fit.optima(budgets))]
            flops = np.geomspace(min(reach), max(reach), 80)
            yield from (self._frontier(fit, flops), self._optimal_size(fit, flops))
            yield self._residuals(fit.form.law)

    def _dots(self, x: Callable[[Runs], Floats], y: Floats, hollow_y: Floats) -> list[Series]:
        used, others = self._runs, self._others
        return [
            Series("hollow", x(others), hollow_y, shade=others.params, rows=others.rows),
            Series("dots", x(used), y, shade=used.params, rows=used.rows),
        ]

    def _by_size(self, law: Law | None) -> Chart:
        runs, caption = self._runs, "Each dot is a finished run."
        series = self._dots(lambda each: each.tokens, runs.loss, self._other_losses)
        if law and len(sizes := np.unique(runs.params)) <= _MOST_LINES:
            caption += " Each line is the law at one size."
            for size in sizes:
                trained = runs.tokens[runs.params == size]
                tokens = np.geomspace(trained.min() / 1.2, trained.max() * 1.2, 30)
                series.append(Series("line", tokens, law.loss(size, tokens), shade=size))
        x = Axis("Tokens", "amount")
        return Chart("sizes", "Loss by size and tokens", caption, x, LOSS, series, self._sizes)

    def _isoflop(self, curves: list[Curve]) -> Chart:
        others = self._others
        series = [Series("hollow", others.params, self._other_losses, "", "grey", rows=others.rows)]
        for curve in curves:
            runs, (log_n, loss) = curve.runs, curve.parabola.linspace(30)
            series.append(Series("line", np.exp(log_n), loss, shade=curve.budget))
            series.append(
                Series("dots", runs.params, runs.loss, shade=curve.budget, rows=runs.rows)
            )
        caption = "No budget has runs on both sides of its minimum."
        if minima := [curve.minimum for curve in curves if curve.minimum]:
            caption = "A parabola through the best runs of each budget, and its minimum."
            x, y = [m.params for m in minima], [m.loss for m in minima]
            series.append(Series("diamonds", x, y, "minimum", "accent"))
        budgets = Scale.of(Axis("FLOPs", "power"), (curve.budget for curve in curves))
        return Chart("isoflop", "IsoFLOP curves", caption, PARAMETERS, LOSS, series, budgets)

    def _frontier(self, fit: Fit, flops: Floats) -> Chart:
        series = _with_band(fit, flops, fit.form.optima(flops).loss, "95% for one run")
        series += self._dots(lambda each: each.flops, self._runs.loss, self._other_losses)
        caption = "The lowest loss that each budget can reach. It is dashed beyond the largest run."
        return Chart("frontier", "Compute frontier", caption, COMPUTE, LOSS, series, self._sizes)

    def _optimal_size(self, fit: Fit, flops: Floats) -> Chart:
        runs, others = self._runs, self._all_others
        series = [
            *_with_band(fit, flops, fit.form.optima(flops).params, "95% interval"),
            Series("hollow", others.flops, others.params, "", "grey", rows=others.rows),
            Series("dots", runs.flops, runs.params, "runs", "grey", rows=runs.rows),
        ]
        if frontier := fit.frontier:
            x, y = [m.flops for m in fit.minima], [m.params for m in fit.minima]
            series.append(
                Series("line", flops, list(map(frontier.optimal_params, flops)), "", "accent")
            )
            series.append(Series("diamonds", x, y, "IsoFLOP minima", "accent"))
        caption = "The size at which each budget reaches its lowest loss."
        return Chart("optimal-size", "Compute-optimal size", caption, COMPUTE, PARAMETERS, series)

    def _residuals(self, law: Law) -> Chart:
        misses, flops = residuals(self._runs, law), self._runs.flops
        edge = max(10, 1.5 * np.abs(misses).max())
        hollow = np.clip(residuals(self._others, law), -edge, edge)
        series = [Series("line", [flops.min(), flops.max()], [0, 0])]
        series += self._dots(lambda each: each.flops, misses, hollow)
        caption = "A lone high run may be badly tuned. A trend is a flaw in the law."
        y = Axis("Loss above the law (%)", log=False)
        return Chart("residuals", "Residuals", caption, COMPUTE, y, series, self._sizes)


def _with_band(fit: Fit, flops: Floats, lines: Floats, band: str) -> list[Series]:
    values, low, high = lines
    measured = max(1, int((flops <= fit.runs.flops.max()).sum()))
    return [
        Series("band", flops, low, band, high=high),
        Series("line", flops[:measured], values[:measured], "the law"),
        Series("dashes", flops[measured - 1 :], values[measured - 1 :]),
    ]


def groups_chart(groups: Sequence[RowGroup], by: Sequence[str]) -> Chart:
    series = []
    for number, group in enumerate(groups):
        if not (runs := group.runs):
            continue
        if group.fit:
            flops = np.geomspace(runs.flops.min(), runs.flops.max(), 40)
            series.append(Series("line", flops, group.fit.form.law.optimal_loss(flops), "", number))
        series.append(Series("dots", runs.flops, runs.loss, group.name, number, rows=runs.rows))
    title, caption = f"Runs by {' and '.join(by)}", "Each group's finished runs."
    if any(group.fit for group in groups):
        title = f"Frontiers by {by[0]}"
        caption = "Each group's runs, and the lowest loss that its law gives a budget."
    return Chart("groups", title, caption, COMPUTE, LOSS, series)


def score_charts(table: Table, groups: Sequence[RowGroup], columns: Columns) -> Iterator[Chart]:
    """One for each of the first scores that the stages reported, other than a standard error."""
    runs = [as_runs(group.table.rows, columns) for group in groups]
    sizes = Scale.of(PARAMETERS, runs[0].params) if len(groups) == 1 else None
    names = [name for name in score_names(table) if "stderr" not in name]
    for name in names[: max(1, _MOST_SCORED_DOTS // max(1, len(table.rows)))]:
        series = [
            dots
            for number, (group, its) in enumerate(zip(groups, runs, strict=True))
            for dots in _score_dots(its, name, group.name, number)
        ]
        caption = "What a stage measured, against compute."
        if any(dots.kind == "hollow" for dots in series):
            caption += " A hollow dot is a trunk, which was not cooled down."
        if series:
            axes = COMPUTE, Axis(name, log=False)
            yield Chart(f"score-{name}", name, caption, *axes, series, sizes, SCORES, column=name)


def _score_dots(runs: Runs, name: str, label: str, colour: int) -> Iterator[Series]:
    has_score = [
        name not in row.unfinished_columns and row.number(name) is not None for [row] in runs.rows
    ]
    is_trunk = np.array([row.is_trunk for [row] in runs.rows], bool)
    for are_trunks in (True, False):
        if these := runs.take(np.flatnonzero(np.logical_and(has_score, is_trunk == are_trunks))):
            scores = [row.number(name) or 0 for [row] in these.rows]
            dots = Series("dots", these.flops, scores, label, colour, these.params, rows=these.rows)
            yield replace(dots, kind="hollow", label="") if are_trunks else dots


def rates_chart(found: Best, columns: Columns | None) -> Chart:
    """`found` tunes one setting, all of whose values are above 0."""
    [name], groups = found.over, found.groups
    worst = max(group.trials[0].score for group in groups)
    top = worst + 0.25 * abs(worst)
    legend, scale, colours = _rate_colours(found, columns)
    series = []
    for number, (colour, alike) in enumerate(colours.items()):
        lines = [sorted(g.trials, key=lambda trial: trial.row.number(name) or 0) for g in alike]
        gapped = [each for line in lines for each in (*line, None)]
        x = [(t.row.number(name) or 0) if t else np.nan for t in gapped]
        y = [min(t.score, top) if t else np.nan for t in gapped]
        rows = [list(t.scores) for line in lines for t in line]
        label, shade = (colour, None) if isinstance(colour, str) else ("", colour)
        series.append(Series("line", x, y, "", number, shade))
        x, y = ([each for each in values if not np.isnan(each)] for values in (x, y))
        series.append(Series("dots", x, y, label, number, shade, rows=rows))
        bests = [group.trials[0] for group in alike]
        x, y = [t.row.number(name) or 0 for t in bests], [t.score for t in bests]
        rows = [list(trial.scores) for trial in bests]
        series.append(Series("diamonds", x, y, "", number, shade, rows=rows))
    has_seeds = any(len(trial.scores) > 1 for group in groups for trial in group.trials)
    caption = f"Each line joins runs that differ only in {name}, and a diamond marks its best."
    if has_seeds:
        caption += " Each dot is a mean over seeds."
    axes = Axis(name), Axis(f"mean {found.loss}" if has_seeds else found.loss, log=False)
    return Chart("rates", f"Loss by {name}", caption, *axes, series, scale, legend=legend)


def _rate_colours(
    found: Best, columns: Columns | None
) -> tuple[str, Scale | None, dict[str | float, list[Group]]]:
    """The title of a legend or else a scale, and the lines by their label or their shade.

    A few lines get a colour each. Many are coloured by the first column in which they differ.
    """
    groups, names = found.groups, differing_columns(found)
    if len(groups) > _MOST_IN_A_LEGEND:
        names = names[:1]
    colours: dict[str | float, list[Group]] = defaultdict(list)
    for group in groups:
        colours[" · ".join(brief(group.by[name]) for name in names)].append(group)
    if len(colours) <= _MOST_IN_A_LEGEND:
        return " · ".join(names), None, colours
    rows = [group.trials[0].row for group in groups]
    if columns and names[0] == columns.params:
        axis, amounts = PARAMETERS, [columns.params_of(row) or 0 for row in rows]
    else:
        axis, amounts = Axis(names[0], "amount"), [row.number(names[0]) or 0 for row in rows]
    if min(amounts) <= 0:
        return names[0], None, colours
    colours = defaultdict(list)
    for amount, group in zip(amounts, groups, strict=True):
        colours[amount].append(group)
    return "", Scale.of(axis, amounts), colours
