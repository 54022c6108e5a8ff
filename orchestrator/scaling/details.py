"""What `sweep fit --verbose` adds: the plain law, each pair, and the rows left out."""

from statistics import fmean

from orchestrator.model.units import count
from orchestrator.scaling import summary
from orchestrator.scaling.answers import Comparison, Fit
from orchestrator.scaling.pairs import Pairs
from orchestrator.scaling.runs import Excluded, Exclusion
from orchestrator.scaling.summary import abbreviated, aligned, figures, wrap


def of_law(fit: Fit) -> list[list[str]]:
    return [*_plain_law(fit, "The plain law"), _left_out(fit.excluded)]


def of_groups(comparison: Comparison) -> list[list[str]]:
    paragraphs = []
    for name, pairs in comparison.pairs.items():
        if pairs.n:
            paragraphs.append(_each_pair(pairs, name, comparison.baseline))
        if (fit := comparison.groups.get(name)) and fit.multiplier:
            paragraphs.append([wrap(f"{name}: {summary.verdict(fit.multiplier)}")])
    for name, fit in comparison.groups.items():
        paragraphs += _plain_law(fit, f"The plain law of {name}")
        paragraphs += [_left_out([e for e in fit.excluded if e.reason is not Exclusion.FILTERED])]
    return paragraphs


def _each_pair(pairs: Pairs, name: str, baseline: str) -> list[str]:
    cells = [["parameters", "tokens", name, baseline, "difference", "seeds"]]
    for pair in pairs.matched:
        sides = pair.losses, pair.baseline_losses
        seeds = " and ".join(dict.fromkeys(str(len(side)) for side in sides))
        place = abbreviated(pair.params), abbreviated(pair.tokens)
        cells.append(
            [*place, *(figures(fmean(s)) for s in sides), f"{pair.difference:+.4f}", seeds]
        )
    over = f" The interval is over the {pairs.interval_over}." if pairs.interval_over else ""
    return [wrap(f"The pairs of {name} and {baseline}.{over}"), *aligned(cells)]


def _plain_law(fit: Fit, title: str) -> list[list[str]]:
    form = fit.form
    choice = f"The {form.name} form is the one that predicts: {form.why}."
    plain, coupled = (held and held.size_error_pct for held in (fit.holdout, fit.form_holdout))
    if form.name != "plain" and plain is not None and coupled is not None:
        choice += (
            f" Its best sizes miss the held-out IsoFLOP minima by {coupled:.0f}%, and the plain"
            f" law's by {plain:.0f}%."
        )
    return [
        [wrap(f"{title}:"), f"  {summary.formula(fit.law)}", wrap(summary.holdout(fit))],
        aligned(summary.parameter_cells(fit)),
        [wrap(doubt, "  - ") for doubt in fit.doubts],
        [*aligned(summary.optimum_cells(fit.optima())), wrap(summary.growth(fit))],
        [wrap(choice)],
        aligned(summary.prediction_cells(fit)) if fit.options.at else [],
    ]


def _left_out(excluded: list[Excluded]) -> list[str]:
    groups = [wrap(group, "  ") for group in summary.exclusions(excluded)]
    return [f"Left out {count(len(excluded), 'row')}:", *groups] if excluded else []
