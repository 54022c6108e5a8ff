"""The charts of finished runs: against the law, by group, by score and by learning rate."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.fitting import Fit
from orchestrator.scaling.isoflop import Curve, find_curves
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, Floats, Law, interval
from orchestrator.scaling.report.chart import COMPUTE, LOSS, PARAMETERS, Axis, Chart, Scale, Series
from orchestrator.scaling.runs import Runs
from orchestrator.scaling.tuning import Best, Trial

_MOST_LINES = 20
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
    """In percent of the law's loss."""
    return 100 * (runs.loss / law.loss(runs.params, runs.tokens) - 1)


class LawCharts:
    """`others` are the runs that were left out."""

    def __init__(self, runs: Runs, others: Runs) -> None:
        self._runs, self._all_others = runs, others
        self._others = others.take(np.flatnonzero(~np.isnan(others.loss)))
        self._sizes = Scale.of(PARAMETERS, [*runs.params, *self._others.params])
        # A run that blew up stands at the top edge, or it would flatten all the rest.
        self._other_losses = np.minimum(self._others.loss, 1.25 * runs.loss.max())

    def of(self, fit: Fit | None, budgets: Sequence[float]) -> Iterator[Chart]:
        curves = find_curves(self._runs)
        if not any(curve.minimum for curve in curves):
            yield self._by_size(fit.law if fit else None)
        if curves:
            yield self._isoflop(curves)
        if fit:
            reach = [*fit.runs.flops, *(optimum.flops for optimum in fit.optima(budgets))]
            flops = np.geomspace(min(reach), max(reach), 80)
            yield from (self._frontier(fit, flops), self._optimal_size(fit, flops))
            yield self._residuals(fit.law)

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
        series = _with_band(fit, flops, Law.optimal_loss)
        series += self._dots(lambda each: each.flops, fit.runs.loss, self._other_losses)
        caption = "The lowest loss that each budget can reach. It is dashed beyond the largest run."
        return Chart("frontier", "Compute frontier", caption, COMPUTE, LOSS, series, self._sizes)

    def _optimal_size(self, fit: Fit, flops: Floats) -> Chart:
        runs, others = fit.runs, self._all_others
        series = [
            *_with_band(fit, flops, Law.optimal_params),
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


def _with_band(fit: Fit, flops: Floats, best: Callable[[Law, Floats], Floats]) -> list[Series]:
    values, (low, high) = best(fit.law, flops), interval(best(fit.resampled, flops))
    measured = max(1, int((flops <= fit.runs.flops.max()).sum()))
    return [
        Series("band", flops, low, "95% interval", high=high),
        Series("line", flops[:measured], values[:measured], "the law"),
        Series("dashes", flops[measured - 1 :], values[measured - 1 :]),
    ]


def groups_chart(fit: Fit) -> Chart:
    series = []
    for number, (name, group) in enumerate(fit.groups.items()):
        runs = group.runs
        flops = np.geomspace(runs.flops.min(), runs.flops.max(), 40)
        series.append(Series("line", flops, group.law.optimal_loss(flops), "", number))
        series.append(Series("dots", runs.flops, runs.loss, name, number, rows=runs.rows))
    caption = "Each group's runs, and the lowest loss that its law gives a budget."
    return Chart("groups", f"Frontiers by {fit.options.by}", caption, COMPUTE, LOSS, series)


def score_charts(table: Table, runs: Runs) -> Iterator[Chart]:
    """One for each number that a stage reported, other than its standard error."""
    scored: dict[str, list[int]] = defaultdict(list)
    for place, [row] in enumerate(runs.rows):
        stages = row.entry.stages.values() if row.entry else ()
        for name in (table.ours.get(each, each) for stage in stages for each in stage.metrics):
            if name not in row.doubts and row.number(name) is not None and "stderr" not in name:
                scored[name].append(place)
    for name, places in list(scored.items())[: max(1, _MOST_SCORED_DOTS // len(table.rows or [0]))]:
        these = runs.take(np.array(places))
        scores = [row.number(name) or 0 for [row] in these.rows]
        dots = Series("dots", these.flops, scores, shade=these.params, rows=these.rows)
        caption, sizes = (
            "What a stage measured, against compute.",
            Scale.of(PARAMETERS, these.params),
        )
        y = Axis(name, log=False)
        yield Chart(f"score-{name}", name, caption, COMPUTE, y, [dots], sizes, family="Scores")


def rates_chart(found: Best, columns: Columns | None) -> Chart:
    """`found` tunes one setting, all of whose values are above 0."""
    [name] = found.over
    groups = [group for group in found.groups if group.trials]
    top = 1.25 * max(group.trials[0].score for group in groups)
    by_size: dict[float | None, list[list[Trial]]] = defaultdict(list)
    for group in groups:
        trials = sorted(group.trials, key=lambda trial: trial.row.number(name) or 0)
        by_size[columns.params_of(trials[0].row) if columns else None].append(trials)
    series = []
    for size, lines in by_size.items():
        gapped = [each for line in lines for each in (*line, None)]
        x = [(t.row.number(name) or 0) if t else np.nan for t in gapped]
        y = [min(t.score, top) if t else np.nan for t in gapped]
        rows = [list(t.scores) for line in lines for t in line]
        series.append(Series("line", x, y, "", 0, size))
        x, y = ([each for each in values if not np.isnan(each)] for values in (x, y))
        series.append(Series("dots", x, y, "", 0, size, rows=rows))
    bests = [group.trials[0] for group in groups]
    x, y = [t.row.number(name) or 0 for t in bests], [t.score for t in bests]
    series.append(Series("diamonds", x, y, "best", "accent", rows=[list(t.scores) for t in bests]))
    caption = f"Each line is one {' and '.join(found.by) or 'group'}, with its seeds averaged."
    axes = Axis(name), Axis(found.loss, log=False)
    scale = Scale.of(PARAMETERS, filter(None, by_size))
    return Chart("rates", f"Loss by {name}", caption, *axes, series, scale)
