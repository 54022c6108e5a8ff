"""Fits and their numbers as text, for the terminal and for the report."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from orchestrator.config.file import FitTable
from orchestrator.model.units import count, spans
from orchestrator.scaling.answers import Comparison, Estimate, Fit, Optimum, Verdict
from orchestrator.scaling.law import PARAMETERS, Law
from orchestrator.scaling.multipliers import Multiplier
from orchestrator.scaling.pairs import Pairs
from orchestrator.scaling.runs import Excluded

NOT_PINNED = "These runs do not pin the law down."

WIDTH = 80
_TESTED_DECADES = 1.5  # How far ahead the interval of a run was checked on real tables.
_DISAGREE = 2.0  # Another estimate of the best size is a doubt if it is off by this factor.
_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}
_CONCLUSIONS = {
    Verdict.LOWER: "{groups} reached a lower loss than {baseline}.",
    Verdict.HIGHER: "{groups} reached a higher loss than {baseline}.",
    Verdict.NO_DIFFERENCE_SHOWS: "Against {baseline}, no difference shows for {groups}.",
    Verdict.TOO_FEW_RUNS: "Against {baseline}, there are too few runs to tell for {groups}.",
}

Cells = list[list[str]]  # A header, then the body.


def verdict(m: Multiplier | None) -> str:
    """A group's multiplier, and where it holds."""
    if m is None:
        return "no multiplier is given."
    if m.cannot_be_estimated or not m.flops:
        return f"the multiplier cannot be estimated: {m.cannot_be_estimated}."
    said = f"{times(m)}, from {scientific(m.flops[0])} to {scientific(m.flops[1])} FLOPs."
    return f"{said} It {by_thirds(m)}" if m.changes_with_scale else said


def times(m: Multiplier) -> str:
    return f"{figures(m.value, 3)}× ({figures(m.low, 3)} to {figures(m.high, 3)})"


def by_thirds(m: Multiplier) -> str:
    small, middle, large = (figures(third.value, 2) for third in m.thirds)
    return f"changes with scale: {small}×, {middle}× and {large}× for small, middle and large runs."


def conclusions(comparison: Comparison) -> list[str]:
    """A sentence for each verdict that a group got."""
    names = defaultdict(list)
    for name in comparison.pairs:
        names[comparison.verdict(name)].append(name)
    return [
        sentence.format(groups=", ".join(names[found]), baseline=comparison.baseline)
        for found, sentence in _CONCLUSIONS.items()
        if found in names
    ]


def comparison_cells(comparison: Comparison) -> Cells:
    """Each group against the baseline: its pairs first, and then its multiplier."""
    cells = [
        [comparison.options.by or "", "pairs won", "mean loss difference (95%)", "multiplier (95%)"]
    ]
    for name, pairs in comparison.pairs.items():
        won = f"{pairs.won} of {pairs.n}" if pairs.n else "no pairs"
        if tied := pairs.n - pairs.won - pairs.lost:
            won += f", {tied} tied"
        multiplier = comparison.multiplier(name)
        gain = times(multiplier) if multiplier else "cannot be estimated"
        cells.append([name, won, _difference(pairs), gain])
    return cells


def comparison_legend(comparison: Comparison) -> str:
    legend = "A pair is two runs of one size and token count."
    if any(map(comparison.multiplier, comparison.pairs)):
        legend += f" At 2×, {comparison.baseline} needs twice the compute for the same loss."
    if comparison.is_asked and comparison.options.baseline is None:
        legend += " --baseline picks the baseline."
    return legend


def _difference(pairs: Pairs) -> str:
    """The mean difference, with the decimals that give its interval's width two figures."""
    if pairs.difference is None:
        return ""
    if not pairs.interval:
        return f"{pairs.difference:+.3g} (no interval)"
    low, high = pairs.interval
    decimals = max(0, 1 - math.floor(math.log10(high - low)))
    return f"{pairs.difference:+.{decimals}f} ({low:+.{decimals}f} to {high:+.{decimals}f})"


def doubts(fit: Fit, optima: Sequence[Optimum]) -> Iterator[str]:
    """What to doubt about the law that predicts, and about these answers of it."""
    if fit.unpinned:
        yield " ".join([NOT_PINNED, *(reason.of_any_form for reason in fit.unpinned)])
    yield from fit.cautions
    if optima:
        yield from _other_best_size(max(optima, key=lambda optimum: optimum.flops))
    ahead = [prediction.decades_ahead for prediction in fit.predictions()]
    ahead += [float(fit.form.decades_ahead(o.form_params, o.form_tokens)) for o in optima]
    if max(ahead, default=0) > _TESTED_DECADES:
        yield (
            f"This looks {max(ahead):.1f} decades of compute beyond the largest run. The intervals"
            f" were tested to {_TESTED_DECADES}."
        )


def _other_best_size(optimum: Optimum) -> Iterator[str]:
    """Warns if the IsoFLOP minima, or without them the plain law, give a far different size."""
    other = optimum.isoflop_params or optimum.params.value
    ratio = other / optimum.form_params
    if max(ratio, 1 / ratio) > _DISAGREE:
        check = "the IsoFLOP parabolas" if optimum.isoflop_params else "the plain form of the law"
        side = "larger" if ratio > 1 else "smaller"
        yield f"By {check}, the best size is over {_DISAGREE:.0f} times {side}."


def formula(law: Law) -> str:
    e, a, b = map(figures, (float(law.E), float(law.A), float(law.B)))
    alpha, beta = (figures(float(power / law.k)) for power in (law.alpha, law.beta))
    terms = f"{a} / N^{alpha} + {b} / D^{beta}"
    return f"L = {e} + {terms}" if law.k == 1 else f"L = {e} + ({terms})^{figures(float(law.k))}"


def prediction_cells(fit: Fit) -> Cells:
    cells = [["parameters", "tokens", "loss", "95% for one run", "95% for the law"]]
    for p in fit.predictions():
        ranges = span(p.loss, figures), span(p.law, figures)
        cells += [[abbreviated(p.params), abbreviated(p.tokens), figures(p.loss.value), *ranges]]
    return cells


def sources(fit: Fit) -> str:
    """The sentence that says which runs, columns and units the fit used."""
    rows = sum(map(len, fit.runs.rows))
    seeds = f" ({rows:,} rows, seeds averaged)" if rows > len(fit.runs) else ""
    return f"{count(len(fit.runs), 'run')}{seeds}. {fit.columns}.{typed_losses(len(fit.typed))}"


def typed_losses(number: int) -> str:
    """A sentence to append, with the space before it."""
    were = "loss was" if number == 1 else "losses were"
    return f" {number:,} {were} typed, not measured by this sweep." if number else ""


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
        [name, figures(e.value), figures(fit.stderr(name), 2), span(e, figures)]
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
            ["", "loss", figures(optimum.loss.value), span(optimum.loss, figures), ""],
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
        f"{reason}, {detail}: {noun}{'s' if len(numbers) > 1 else ''} {', '.join(spans(numbers))}"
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
    return [abbreviated(by_law.value), span(by_law, abbreviated), check]


def span(estimate: Estimate, spell: Callable[[float], str]) -> str:
    return f"{spell(estimate.low)} to {spell(estimate.high)}"


def wrap(text: str, indent: str = "") -> str:
    hanging = "    " if indent else ""
    return textwrap.fill(
        text, WIDTH, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )
