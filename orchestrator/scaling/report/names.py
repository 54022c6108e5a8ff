"""The few cells by which the page names a row or a mean of seeds, and which columns are scores."""

from collections.abc import Iterable, Sequence

from orchestrator.model.vocabulary import MEASUREMENT
from orchestrator.results.columns import STANDARD, TRUNK
from orchestrator.results.likeness import grouped, seed_columns, values_in
from orchestrator.results.table import Result, Table
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.summary import abbreviated
from orchestrator.scaling.tuning import Best
from orchestrator.sheet import Value

_MOST_KEYS = 4
_LONGEST_KEY = 60  # Characters.


def brief(value: Value | None) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "empty" if value is None else str(value)[:_LONGEST_KEY]
    return abbreviated(value) if 1e6 <= value < 1e308 else f"{value:.6g}"


def name_column(table: Table) -> str | None:
    """`name`, or else the first column of short texts that differ in every row."""

    def names_each_row(column: str) -> bool:
        texts = (row.values.get(column) for row in table.rows)
        names = {text for text in texts if isinstance(text, str) and len(text) <= _LONGEST_KEY}
        return len(names) == len(table.rows) > 1

    if any("name" in row.values for row in table.rows):
        return "name"
    return next(filter(names_each_row, _described_by(table, None)), None)


def key_columns(table: Table, by: Sequence[str], score: Columns | None) -> list[str]:
    """The first few columns that tell rows apart."""
    first = filter(None, [name_column(table)])
    return _distinguishing(
        table.rows, by, [*first, *_described_by(table, score), *seed_columns(table)]
    )


def setting_columns(table: Table, by: Sequence[str], score: Columns | None) -> list[str]:
    """The first few columns that tell means of seeds apart, which excludes the name and seed."""
    name = name_column(table)
    return _distinguishing(
        table.rows, by, [each for each in _described_by(table, score) if each != name]
    )


def shared_cells(
    rows: Sequence[Result], columns: Iterable[str], bare: str | None = None
) -> list[str]:
    """A label such as `lr 0.0003` for each of the columns in which these rows agree.

    The `bare` column holds names, which need no label.
    """
    values = {name: {row.values.get(name) for row in rows} for name in columns}
    shared = {name: each.pop() for name, each in values.items() if len(each) == 1}
    cells = {name: brief(value) for name, value in shared.items() if value is not None}
    return [cell if name == bare else f"{name} {cell}" for name, cell in cells.items()]


def differing_columns(found: Best) -> list[str]:
    """The columns in which the groups of `best` differ."""
    return [name for name in found.by if len({group.by[name] for group in found.groups}) > 1]


def score_names(table: Table) -> list[str]:
    """What the stages reported, also in an export of a sweep.

    Short names come first, since `mmlu_acc` sums up `mmlu_law_acc`, and standard errors last.
    """
    statuses = [name for name in table.ours if name.endswith("_status")]
    prefixes = tuple(name.removesuffix("status") for name in statuses)
    is_a_sweep = table.settings is not None
    names = [
        column
        for column in table.columns
        if (name := table.result_names.get(column, "" if is_a_sweep else column)) not in statuses
        and name.startswith(prefixes)
    ]
    return sorted(names, key=lambda name: ("stderr" in name, name.count("_")))


def _described_by(table: Table, score: Columns | None) -> list[str]:
    """The columns that say what a run is, rather than how it went or which seed it had."""
    results = {"idx", TRUNK, *STANDARD, *seed_columns(table), *score_names(table)}
    results |= {score.loss, score.other_loss or ""} if score else set()
    names = {column: table.result_names.get(column, column) for column in table.columns}
    return [c for c, name in names.items() if name not in results and not MEASUREMENT.search(name)]


def _distinguishing(rows: list[Result], first: Sequence[str], others: Iterable[str]) -> list[str]:
    keys = list(first)
    distinct = len(grouped(rows, values_in(keys)))
    for name in others:
        if len(keys) == len(first) + _MOST_KEYS or distinct == len(rows):
            break
        split = len(grouped(rows, values_in([*keys, name])))
        if split > distinct and all(len(str(r.values.get(name))) <= _LONGEST_KEY for r in rows):
            keys, distinct = [*keys, name], split
    return keys
