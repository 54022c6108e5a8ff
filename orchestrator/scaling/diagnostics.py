"""The warnings of a fit: why its runs do not pin the law down, and what else to know."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.model.units import name_rows
from orchestrator.plan.fingerprint import CELL
from orchestrator.results.origins import brief_versions
from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import Columns, is_training_loss
from orchestrator.scaling.law import MAX_EXPONENT, MIN_EXPONENT, Law, interval
from orchestrator.scaling.runs import OF_ANOTHER_GROUP, Excluded, Exclusion, Runs

_WIDE = 2.0  # An interval is too wide if its high end is this many times its low end.
_NO_EFFECT = 1e-3
_COLLINEAR = 0.995
_POOR_HOLDOUT_PCT = 5.0
_MOST_KINDS = 5


@dataclass(frozen=True)
class Unpinned:
    """A reason not to trust the exponents."""

    text: str  # It may name a parameter of the plain law.
    of_any_form: str  # The same for a reader who sees another form of the law.


def unpinned_reasons(runs: Runs, law: Law, resampled: Law) -> Iterator[Unpinned]:
    """Why the runs do not determine the law. It yields nothing if they do."""
    correlation = np.corrcoef(np.log(runs.params), np.log(runs.tokens))[0, 1]
    if correlation > _COLLINEAR:
        text = (
            "Size and tokens grow together in every run, so their effects cannot be told apart."
            " Train some sizes on more tokens and on fewer."
        )
        yield Unpinned(text, text)
    if correlation < -_COLLINEAR:
        text = "The runs share one budget, which says little about any other. Add budgets."
        yield Unpinned(text, text)
    terms = (
        ("alpha", "model sizes", law.loss(runs.params, np.inf)),
        ("beta", "token counts", law.loss(np.inf, runs.tokens)),
    )
    for name, axis, losses in terms:
        low, high = interval(getattr(resampled, name)).ravel()
        if np.ptp(losses) < _NO_EFFECT * runs.loss.min():
            flat = f"The loss does not fall over these {axis}"
            yield Unpinned(f"{flat}, so {name} means nothing.", f"{flat}.")
        elif getattr(law, name) in (MIN_EXPONENT, MAX_EXPONENT):
            lawless = f"The loss follows no power law over these {axis}"
            yield Unpinned(f"{lawless}: {name} ran to its limit.", f"{lawless}.")
        elif high > _WIDE * low:
            yield Unpinned(
                f"Any {name} from {low:.2f} to {high:.2f} fits about as well."
                f" Add runs over a wider range of {axis}.",
                f"Add a wider range of {axis}.",
            )
    if law.E == 0:
        yield Unpinned(
            "The loss shows no floor yet (E is 0), so predictions far ahead will be too low.",
            "The loss shows no floor yet, so predictions far ahead may be too low.",
        )


def tally_left_out(excluded: Iterable[Excluded]) -> str:
    """A count such as `3 diverged, 12 beaten`. The rows of other groups are not counted."""
    reasons = Counter(each.reason for each in excluded if each.detail != OF_ANOTHER_GROUP)
    return ", ".join(f"{reasons[why]:,} {why}" for why in Exclusion if why in reasons)


def other_warnings(
    table: Table, runs: Runs, columns: Columns, holdout_pct: float | None
) -> Iterator[str]:
    """What else a reader should know before using the law."""
    if holdout_pct and holdout_pct > _POOR_HOLDOUT_PCT:
        yield (
            "The law predicts its own largest runs poorly. Look at the residuals in"
            " `sweep report` for outliers, repeated epochs or badly tuned runs."
        )
    if is_training_loss(columns.loss):
        yield f"`{columns.loss}` is a training loss, which is noisier than a validation loss."
    if runs.loss.max() <= 1 and np.cov(np.log(runs.flops), runs.loss)[0, 1] > 0:
        other = columns.loss if columns.one_minus else f"1-{columns.loss}"
        yield f"L rises with compute, as an accuracy does. The law falls, so use --loss {other}."
    if not 0.8 < np.median(runs.budget / runs.flops) < 1.25:
        yield (
            f"`{columns.flops}` is not 6 × parameters × tokens, which is what a budget means in"
            " these predictions."
        )
    rows = [row for seeds in runs.rows for row in seeds]
    yield from _kept_values(table, rows, columns)
    yield from _code_versions(rows)


def _kept_values(table: Table, rows: list[Result], columns: Columns) -> Iterator[str]:
    """After `submit --keep`, a row's size or tokens may not be those that gave its loss."""
    used = {columns.params, columns.tokens or columns.flops or ""}
    used = used.union(*(table.sources.get(column, ()) for column in used))
    edits = defaultdict(list)
    for row in rows:
        kept = row.entry.kept if row.entry else {}
        # A value that only moved to another name is a renamed column, not an edit.
        renamed = {(None, then) for then, now in kept.values() if now is None}
        for name, change in kept.items():
            if name.removesuffix(CELL) in used and change not in renamed:
                edits[name.removesuffix(CELL)].append((row.idx, *change))
    for name, [(idx, then, now), *others] in edits.items():
        likewise = f" Likewise {name_rows([each[0] for each in others], 40)}." if others else ""
        yield (
            f"Row {idx} trained with `{name}` {then or 'empty'}, but `submit --keep` made it"
            f" {now or 'empty'}, which this fit uses.{likewise} Undo the edit,"
            " or leave it out with --where."
        )


def _code_versions(rows: list[Result]) -> Iterator[str]:
    by_version = defaultdict(list)
    for row in rows:
        if code := row.entry and row.entry.origin(["code"])["code"]:
            by_version[brief_versions(code)].append(row.idx)
    if len(by_version) > 1:
        groups = [
            f"{version} ({name_rows(indexes, 20)})" for version, indexes in by_version.items()
        ]
        more = ", and more" if len(groups) > _MOST_KINDS else ""
        yield (
            f"The runs come from different versions of the code: {', '.join(groups[:_MOST_KINDS])}"
            f"{more}. If training changed between them, they follow different laws."
        )
