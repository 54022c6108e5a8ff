"""The screen of `sweep fit`: the answer, the one law that gives it, and what to doubt."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from orchestrator.model.units import count
from orchestrator.scaling import details, summary
from orchestrator.scaling.answers import Comparison, Estimate, Fit, Optimum
from orchestrator.scaling.diagnostics import tally_left_out
from orchestrator.scaling.runs import Exclusion
from orchestrator.scaling.summary import Cells, abbreviated, aligned, figures, scientific, wrap

Paragraphs = list[list[str]]


def screen(result: Fit | Comparison, *, verbose: bool = False) -> str:
    shown = result.comparison if isinstance(result, Fit) and result.comparison else result
    paragraphs = _one_law(shown) if isinstance(shown, Fit) else _groups(shown)
    if verbose:
        paragraphs += details.of_law(shown) if isinstance(shown, Fit) else details.of_groups(shown)
    else:
        paragraphs[-1].append("--verbose adds the plain form that papers report, and the details.")
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _one_law(fit: Fit) -> Paragraphs:
    """What was asked for comes first. If nothing was, that is the law."""
    optima = fit.optima() if fit.options.predict or not fit.options.at else []
    law = [
        wrap(f"The law of {fit.name}:"),
        f"  {summary.formula(fit.form.law)}",
        wrap(_held_out(fit)),
    ]
    answers = [
        aligned(_prediction_cells(fit)) if fit.options.at else [],
        [*aligned(_optimum_cells(optima)), wrap(_growth(fit))] if optima else [],
    ]
    tally = tally_left_out(fit.excluded)
    notes = [summary.sources(fit), summary.filters(fit.options), tally and f"Left out: {tally}."]
    return [
        *([*answers, law] if fit.options.at or fit.options.predict else [law, *answers]),
        _doubt_lines(summary.doubts(fit, optima)),
        [wrap(note) for note in notes if note],
    ]


def _groups(comparison: Comparison) -> Paragraphs:
    laws, options = comparison.groups, comparison.options
    budgets = list(options.predict)
    if laws and not (budgets or options.at or comparison.pairs):
        budgets = [max(fit.optima()[-1].flops for fit in laws.values())]
    optima = {name: list(map(fit.predict, budgets)) for name, fit in laws.items()}
    law_lines = []
    for name, fit in laws.items():
        held = fit.form_holdout
        error = f"held-out error {held.error_pct:.2f}%" if held else "no held-out error"
        law_lines += [wrap(f"{name}: {count(len(fit.runs), 'run')}, {error}")]
        law_lines += [f"  {summary.formula(fit.form.law)}"]
    law_lines += [wrap(f"{name}: no law, as {why}") for name, why in comparison.without_law.items()]
    # Every group lists all the rows that --where leaves out, so those are not added up.
    left_out = (e for f in laws.values() for e in f.excluded if e.reason is not Exclusion.FILTERED)
    tally = tally_left_out(left_out)
    typed = summary.typed_losses(sum(len(fit.typed) for fit in laws.values()))
    notes = [
        f"{comparison.name}: {comparison.columns}.{typed}",
        summary.filters(options),
        tally and f"Left out of the laws: {tally}.",
    ]
    return [
        *_compared(comparison),
        _stacked({name: _prediction_cells(fit) for name, fit in laws.items() if options.at}),
        _stacked({name: _optimum_cells(each) for name, each in optima.items() if each}),
        law_lines,
        _doubt_lines(_doubts_of_groups(comparison, optima)),
        [wrap(note) for note in notes if note],
    ]


def _compared(comparison: Comparison) -> Paragraphs:
    lead = [*summary.conclusions(comparison), comparison.why_split, comparison.scale_warning]
    if not comparison.pairs:
        alone = f"Every row has the same `{comparison.options.by}`, so there is nothing to compare."
        return [[wrap(line) for line in (lead if comparison.why_split else [alone]) if line]]
    return [
        [wrap(line) for line in lead if line],
        [
            *_named_lines(summary.comparison_cells(comparison)),
            wrap(summary.comparison_legend(comparison)),
        ],
    ]


def _stacked(tables: dict[str, Cells]) -> list[str]:
    """One table from the groups' tables, which have the same header."""
    body = [[name, *line] for name, cells in tables.items() for line in cells[1:]]
    return _named_lines([["", *next(iter(tables.values()))[0]], *body]) if body else []


def _named_lines(cells: Cells) -> list[str]:
    """The first cell of a line names a group. Names too long for the table get their own lines."""
    if max(map(len, lines := aligned(cells))) <= summary.WIDTH:
        return lines
    header, *body = aligned([line[1:] for line in cells])
    lines = [header]
    for (name, *_), line in zip(cells[1:], body, strict=True):
        lines += [wrap(f"{name}:"), line]
    return lines


def _held_out(fit: Fit) -> str:
    if not (held := fit.form_holdout):
        return "It has no held-out error: too few runs lie below the top decade of compute."
    runs = "run" if held.n == 1 else f"{held.n:,} runs"
    return f"Held-out error {held.error_pct:.2f}%, on the largest {runs}, by a fit to the rest."


def _prediction_cells(fit: Fit) -> Cells:
    return [["parameters", "tokens", "loss (95% for one run)"]] + [
        [abbreviated(p.params), abbreviated(p.tokens), _loss(p.loss)] for p in fit.predictions()
    ]


def _optimum_cells(optima: list[Optimum]) -> Cells:
    cells = [["FLOPs", "best size (95%)", "tokens", "loss (95%)"]]
    for optimum in optima:
        run = optimum.form
        size = f"{abbreviated(run.params.value)} ({summary.span(run.params, abbreviated)})"
        cells.append(
            [scientific(optimum.flops), size, abbreviated(run.tokens.value), _loss(run.loss)]
        )
    return cells


def _loss(loss: Estimate) -> str:
    return f"{figures(loss.value)} ({summary.span(loss, figures)})"


def _growth(fit: Fit) -> str:
    by_law = f"The best size grows as C^{float(fit.form.law.size_exponent):.2f}"
    if not fit.frontier:
        return f"{by_law}."
    return (
        f"{by_law}; by {len(fit.minima)} IsoFLOP parabolas, as C^{fit.frontier.size_exponent:.2f}."
    )


def _doubt_lines(doubts: Iterable[str]) -> list[str]:
    lines = [wrap(doubt, "  - ") for doubt in doubts]
    return ["What to doubt:", *lines] if lines else []


def _doubts_of_groups(comparison: Comparison, optima: dict[str, list[Optimum]]) -> Iterator[str]:
    """A doubt that several laws share is said once."""
    yield from dict.fromkeys(text for pairs in comparison.pairs.values() for text in pairs.warnings)
    for name in comparison.pairs:
        if (found := comparison.multiplier(name)) and found.changes_with_scale:
            yield f"The multiplier of {name} {summary.by_thirds(found)}"
    if comparison.blank_warning:
        yield comparison.blank_warning
    names = defaultdict(list)
    for name, fit in comparison.groups.items():
        for doubt in summary.doubts(fit, optima[name]):
            names[doubt].append(name)
    for doubt, sharing in names.items():
        are_all = len(sharing) == len(comparison.groups) and not comparison.without_law
        yield doubt if are_all else f"{', '.join(sharing)}: {doubt}"
