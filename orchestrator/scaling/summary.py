"""Fits and their numbers as text, for the terminal and for the report."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from orchestrator.model.units import count, spans
from orchestrator.scaling.fitting import Estimate, Fit, Optimum
from orchestrator.scaling.law import PARAMETERS
from orchestrator.scaling.runs import Excluded

NOT_PINNED = "These runs do not pin the law down."

_WIDTH = 80
_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}
_UNIT_WORDS = {1e6: " × 1e6 (it is in millions)", 1e9: " × 1e9 (it is in billions)"}

Cells = list[list[str]]  # A header, then the body.


def as_text(fit: Fit, budgets: Iterable[float] = ()) -> str:
    e, a, b, alpha, beta = (figures(getattr(fit.law, name)) for name in PARAMETERS)
    doubts = [NOT_PINNED, *(_wrap(doubt, "  - ") for doubt in fit.doubts)]
    left_out = [f"Left out {count(len(fit.excluded), 'row')}:"]
    left_out += [_wrap(group, "  ") for group in exclusions(fit.excluded)]
    paragraphs = [
        [_wrap(f"{fit.name}: {sources(fit)}")],
        [f"  L = {e} + {a} / N^{alpha} + {b} / D^{beta}"],
        doubts if fit.doubts else [],
        aligned(parameter_cells(fit)),
        [_wrap(growth(fit))],
        aligned(optimum_cells(fit.optima(budgets))),
        [_wrap(holdout(fit)), *map(_wrap, fit.cautions)],
        left_out if fit.excluded else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def sources(fit: Fit) -> str:
    """The sentence that says which runs, columns and units the fit used."""
    columns = fit.columns
    rows = sum(map(len, fit.runs.rows))
    seeds = f" ({rows:,} rows, seeds averaged)" if rows > len(fit.runs) else ""
    loss = f"{'1 - ' * columns.one_minus}`{columns.loss}`"
    other = f" or else `{columns.other_loss}`" if columns.other_loss else ""
    from_flops = f"`{columns.flops}` / 6N"
    tokens = _in_unit(columns.tokens, columns.tokens_unit) if columns.tokens else from_flops
    were = "loss was" if len(fit.typed) == 1 else "losses were"
    typed = f" {len(fit.typed):,} {were} typed, not measured by this sweep." if fit.typed else ""
    return (
        f"{count(len(fit.runs), 'run')}{seeds}. L is {loss}{other},"
        f" N is {_in_unit(columns.params, columns.params_unit)}, D is {tokens}.{typed}"
    )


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
        line = row.line if by_line and row.result("idx") is None else None
        noun = "line" if line else "row"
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


def _in_unit(column: str, unit: float) -> str:
    return f"`{column}`{_UNIT_WORDS.get(unit, '')}"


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
