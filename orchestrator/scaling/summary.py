"""Fits and their numbers as text, for the terminal and for the report."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from orchestrator.config.file import FitTable
from orchestrator.model.units import count, spans
from orchestrator.scaling.fitting import Estimate, Fit, Optimum
from orchestrator.scaling.law import PARAMETERS, Law
from orchestrator.scaling.multipliers import Multiplier
from orchestrator.scaling.runs import Excluded, Exclusion

NOT_PINNED = "These runs do not pin the law down."

_WIDTH = 80
_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}
_DISAGREE = 1.1  # Two optimal sizes are both shown if one is this many times the other.
_TESTED_DECADES = 1.5  # How far ahead the interval of a run was checked on real tables.

Cells = list[list[str]]  # A header, then the body.


def as_text(fit: Fit, budgets: Iterable[float] = ()) -> str:
    paragraphs = _comparison(fit, list(budgets)) if fit.groups else _one_fit(fit, budgets)
    return "\n\n".join("\n".join(lines) for lines in paragraphs if any(lines))


def _one_fit(fit: Fit, budgets: Iterable[float]) -> list[list[str]]:
    optima = fit.optima(budgets)
    return [
        [_wrap(line) for line in (f"{fit.name}: {sources(fit)}", filters(fit.options)) if line],
        [f"  {formula(fit.law)}"],
        _doubts(fit),
        aligned(parameter_cells(fit)),
        [_wrap(growth(fit))],
        aligned(optimum_cells(optima)),
        [_wrap(holdout(fit)), *map(_wrap, fit.cautions)],
        form_lines(fit),
        _other_sizes(fit, optima),
        *_predictions(fit),
        _left_out(fit.excluded),
    ]


def _comparison(fit: Fit, budgets: list[float]) -> list[list[str]]:
    first = " (the first group; --baseline names another)" * (fit.options.baseline is None)
    title = f"{fit.name}, by `{fit.options.by}`. {fit.columns}."
    lead = f"The compute that {fit.group}{first} needs to match each group, with a 95% interval:"
    verdicts = [
        _wrap(f"{name}: {verdict(each.multiplier)}", "  ")
        for name, each in fit.groups.items()
        if each.multiplier and name != fit.group
    ]
    paragraphs = [
        [_wrap(line) for line in (title, filters(fit.options)) if line],
        [_wrap(lead), *verdicts] if verdicts else ["There is no other group to compare with."],
    ]
    for name, each in fit.groups.items():
        cautions = fit.cautions if name == fit.group else each.cautions
        optima = each.optima(budgets) if budgets or fit.options.predict else []
        paragraphs += [
            [
                f"{name}: {count(len(each.runs), 'run')}",
                f"  {formula(each.law)}",
                *form_lines(each),
            ],
            [*_doubts(each), *map(_wrap, cautions)],
            aligned(optimum_cells(optima)) if optima else [],
            _other_sizes(each, optima),
            *_predictions(each),
            _left_out([e for e in each.excluded if e.reason is not Exclusion.FILTERED]),
        ]
    return paragraphs


def verdict(m: Multiplier) -> str:
    amount = f"{figures(m.value, 3)}× ({figures(m.low, 3)} to {figures(m.high, 3)})"
    said = amount if m.differs else f"no difference shows, {amount}"
    if not m.flops:
        return f"{said}. This is extrapolated: the baseline has no runs that match these."
    said += f", from {scientific(m.flops[0])} to {scientific(m.flops[1])} FLOPs."
    if m.changes_with_scale:
        small, middle, large = (figures(third.value, 2) for third in m.thirds)
        said += (
            f" It changes with scale: {small}×, {middle}× and {large}× for the small, middle and"
            " large runs."
        )
    return said


def formula(law: Law) -> str:
    e, a, b = map(figures, (float(law.E), float(law.A), float(law.B)))
    alpha, beta = (figures(float(power / law.k)) for power in (law.alpha, law.beta))
    terms = f"{a} / N^{alpha} + {b} / D^{beta}"
    return f"L = {e} + {terms}" if law.k == 1 else f"L = {e} + ({terms})^{figures(float(law.k))}"


def form_lines(fit: Fit) -> list[str]:
    form, held = fit.form, fit.form_holdout
    choice = _wrap(f"The {form.name} form predicts losses: {form.why}.")
    if form.name == "plain":
        return [choice]
    tested = [f"Its held-out error is {held.error_pct:.2f}%."] if held else []
    return [choice, f"  {formula(form.law)}", *tested]


def _other_sizes(fit: Fit, optima: Sequence[Optimum]) -> list[str]:
    """The coupled form's optimal sizes where they differ, and which form did better when tested."""
    sizes = [
        f"{abbreviated(o.form_params)} parameters for {scientific(o.flops)} FLOPs"
        f" (plain: {abbreviated(o.params.value)})"
        for o in optima
        if not 1 / _DISAGREE < o.form_params / o.params.value < _DISAGREE
    ]
    if not sizes:
        return []
    plain, form = (held and held.size_error_pct for held in (fit.holdout, fit.form_holdout))
    tested = (
        f"It misses the held-out IsoFLOP minima by {form:.0f}%, and the plain law by {plain:.0f}%."
        if plain is not None and form is not None
        else "No held-out IsoFLOP minimum shows which is right."
    )
    return [_wrap(f"The coupled form puts the optimum at {', and '.join(sizes)}. {tested}")]


def prediction_cells(fit: Fit) -> Cells:
    cells = [["parameters", "tokens", "loss", "95% for one run", "95% for the law"]]
    for p in fit.predictions():
        ranges = _span(p.loss, figures), _span(p.law, figures)
        cells += [[abbreviated(p.params), abbreviated(p.tokens), figures(p.loss.value), *ranges]]
    return cells


def _predictions(fit: Fit) -> list[list[str]]:
    predictions, cells = fit.predictions(), prediction_cells(fit)
    ahead = max((p.decades_ahead for p in predictions), default=0)
    untested = (
        f"That is up to {ahead:.1f} decades of compute beyond the largest run. The intervals were"
        f" tested to {_TESTED_DECADES}."
    )
    return [aligned(cells) * bool(predictions), [_wrap(untested)] * (ahead > _TESTED_DECADES)]


def _doubts(fit: Fit) -> list[str]:
    return [NOT_PINNED, *(_wrap(doubt, "  - ") for doubt in fit.doubts)] if fit.doubts else []


def _left_out(excluded: list[Excluded]) -> list[str]:
    groups = [_wrap(group, "  ") for group in exclusions(excluded)]
    return [f"Left out {count(len(excluded), 'row')}:", *groups] if excluded else []


def sources(fit: Fit) -> str:
    """The sentence that says which runs, columns and units the fit used."""
    rows = sum(map(len, fit.runs.rows))
    seeds = f" ({rows:,} rows, seeds averaged)" if rows > len(fit.runs) else ""
    were = "loss was" if len(fit.typed) == 1 else "losses were"
    typed = f" {len(fit.typed):,} {were} typed, not measured by this sweep." if fit.typed else ""
    return f"{count(len(fit.runs), 'run')}{seeds}. {fit.columns}.{typed}"


def filters(options: FitTable, group: str | None = None) -> str:
    """The sentence that says which rows the user chose. It is empty if they chose all."""
    worst = "loss" if options.drop_worst == 1 else f"{options.drop_worst} losses"
    parts = [
        options.where and f"where `{options.where}`",
        group and f"where `{options.by}` is {group}, the baseline",
        options.drop_worst and f"without the highest {worst}",
    ]
    return f"Filter: {'; '.join(str(part) for part in parts if part)}." if any(parts) else ""


def parameter_cells(fit: Fit) -> Cells:
    estimates = {name: fit.estimate(name) for name in PARAMETERS}
    return [["", "estimate", "std error", "95% interval"]] + [
        [name, figures(e.value), figures(fit.stderr(name), 2), _span(e, figures)]
        for name, e in estimates.items()
    ]


def growth(fit: Fit) -> str:
    """The sentence that says how the optimal size grows with compute."""
    power = fit.estimate("size_exponent")
    by_law = f"The optimal size grows as C^{power.value:.2f} ({power.low:.2f} to {power.high:.2f})"
    if not fit.frontier:
        return f"{by_law}. The IsoFLOP estimate needs two budgets with runs on both sides of a dip."
    by_parabolas = f"C^{fit.frontier.size_exponent:.2f}"
    return f"{by_law}; by {len(fit.minima)} IsoFLOP parabolas, as {by_parabolas}."


def optimum_cells(optima: Sequence[Optimum]) -> Cells:
    cells = [["FLOPs", "optimal", "by the law", "95% interval", "by IsoFLOP"]]
    for optimum in optima:
        budget = scientific(optimum.flops)
        cells += [
            [budget, "parameters", *_both(optimum.params, optimum.isoflop_params)],
            ["", "tokens", *_both(optimum.tokens, optimum.isoflop_tokens)],
            ["", "loss", figures(optimum.loss.value), _span(optimum.loss, figures), ""],
        ]
    return cells if optima[0].isoflop_params else [line[:-1] for line in cells]


def holdout(fit: Fit) -> str:
    if not fit.holdout:
        return "No held-out error: too few runs lie below the top decade of compute."
    return (
        f"Held-out error {fit.holdout.error_pct:.2f}% (bias {fit.holdout.bias_pct:+.2f}%), on the"
        f" {count(fit.holdout.n, 'run')} in the top decade of compute, by a fit to the rest."
    )


def exclusions(excluded: Iterable[Excluded], *, by_line: bool = True) -> list[str]:
    """One line for each reason. Rows are named by index, or by line if the file has no idx."""
    groups = defaultdict(list)
    for left_out in excluded:
        row = left_out.row
        line = row.line if by_line and "idx" not in row.results else None
        noun = "line" if line else "row"
        noun = f"{row.table} {noun}" if row.table else noun
        groups[left_out.reason, left_out.detail, noun].append(line or row.idx)
    return [
        f"{reason}, {detail}: {noun}{'s' * (len(numbers) > 1)} {', '.join(spans(numbers))}"
        for (reason, detail, noun), numbers in groups.items()
    ]


def abbreviated(number: float) -> str:
    """Parameters or tokens to three figures: 74.7M, 1.31B."""
    number = float(f"{number:.3g}")
    if number >= 1e15:
        return scientific(number)
    suffix = next((suffix for suffix, unit in _SUFFIXES.items() if number >= unit), "")
    return f"{number / _SUFFIXES.get(suffix, 1):g}{suffix}"


def scientific(number: float, digits: int = 2) -> str:
    """FLOPs as they are typed on a command line: 3e18, 5.8e23."""
    mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def figures(number: float, digits: int = 4) -> str:
    """A fitted value: 0.3473, 2143, 1.049e5."""
    if not number:
        return "0"
    rounded = float(f"{number:.{digits}g}")
    if not 1e-4 <= rounded < 1e4:
        return scientific(number, digits)
    return f"{rounded:.{max(0, digits - 1 - math.floor(math.log10(rounded)))}f}"


def aligned(cells: Cells) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "   ".join(map(str.ljust, line, widths))).rstrip() for line in cells]


def _both(by_law: Estimate, by_parabolas: float | None) -> list[str]:
    check = abbreviated(by_parabolas) if by_parabolas else ""
    return [abbreviated(by_law.value), _span(by_law, abbreviated), check]


def _span(estimate: Estimate, spell: Callable[[float], str]) -> str:
    return f"{spell(estimate.low)} to {spell(estimate.high)}"


def _wrap(text: str, indent: str = "") -> str:
    hanging = "    " if indent else ""
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )
