"""What a result may be compared with: rows that differ only in what is being compared.

A sweep knows which columns its trainer is given. Another table has only its headers and cells.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from orchestrator.model import vocabulary as words
from orchestrator.model.errors import InputError, nearest
from orchestrator.results.table import Result, Table
from orchestrator.sheet import column_name

Place = tuple[float, float]
"""A run's parameters and tokens."""

_ONE_BUDGET = 1.5  # Runs whose compute differs by less than this factor share a budget.


def column_names(table: Table, given: str | Sequence[str], option: str) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    names = [column_name(part) for text in texts for part in text.split(",") if part.strip()]
    for name in names:
        if name not in table.columns:
            cure = nearest(name, table.columns, "column")
            raise InputError(f"{option}: {table.name} has no column {name!r}. {cure}")
    return list(dict.fromkeys(names))


def grouped(rows: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups: dict[Hashable, list[Result]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def values_in(columns: Sequence[str]) -> Callable[[Result], Hashable]:
    return lambda row: tuple(map(row.values.get, columns))


def kinds_in(columns: Sequence[str]) -> Callable[[Result], Hashable]:
    """As `values_in`, but commands that differ only in their numbers are of one kind."""
    return lambda row: tuple(
        _kind_of_command(row) if name == "command" else row.values.get(name) for name in columns
    )


def seed_columns(table: Table) -> list[str]:
    return [name for name in table.columns if words.SEED.search(name)]


def is_of_the_data(column: str) -> bool:
    return bool(words.DATA.search(column))


def unlike_kinds(
    table: Table,
    places: dict[Result, Place],
    apart: Sequence[str],
    pooled: Collection[str],
    fitted: Iterable[str],
) -> list[str]:
    """The columns by which these rows follow different laws, besides those that are kept `apart`.

    A hyperparameter is none: each size has its best. Nor is a text that only names a size.
    """
    found, rows = list(apart), list(places)
    left_out = set(fitted)
    for column in (c for c in _candidates(table, rows, [*apart, *pooled]) if c not in left_out):
        key = kinds_in([column])
        # Whatever else is compared, losses on other data cannot be.
        is_never_explained = is_of_the_data(column) and not any(map(is_of_the_data, found))
        parts = [rows] if is_never_explained else grouped(rows, values_in([*found, *pooled]))
        if _is_named_as_a_kind(column, rows):
            is_unlike = any(len(grouped(part, key)) > 1 for part in parts)
        else:
            is_unlike = _is_text(column, rows) and any(
                _names_more_than_sizes(table, column, grouped(part, key), places) for part in parts
            )
        if is_unlike and not _follows_from(column, pooled, rows):
            found.append(column)
    return found[len(apart) :]


def other_settings(
    table: Table, rows: list[Result], by: Sequence[str], varied: Sequence[str]
) -> list[str]:
    """The settings in which rows that are alike in `by` still differ, apart from the `varied`.

    Seeds are none, nor is what follows from a seed or from a varied column.
    """
    found, seeds = list(by), seed_columns(table)
    tuned, varied = varied, [*varied, *seeds]
    behind_varied = {name for column in varied for name in table.sources.get(column, ())}
    for column in _candidates(table, rows, [*by, *varied]):
        groups = [each for each in grouped(rows, values_in(found)) if _differ(each, column)]
        # In a random search each row has a seed of its own, and its settings do not follow that.
        is_surely_set = table.settings is not None or _is_named_as_a_setting(column)
        leads = tuned if is_surely_set and not _is_text(column, rows) else varied
        if groups and (
            _is_named_as_a_kind(column, rows)
            or (
                column not in behind_varied
                and not any(_goes_with(column, name, groups) for name in leads)
                and _is_a_setting(table, column, groups, varied)
            )
        ):
            found.append(column)
    return found[len(by) :]


def _candidates(table: Table, rows: list[Result], explained: Collection[str]) -> list[str]:
    """Those that are named as kinds come first, so that their aliases add nothing."""

    def may_matter(column: str) -> bool:
        if column in explained or column in table.result_names or words.SEED.search(column):
            return False
        if not table.sources.get(column, frozenset()).isdisjoint(explained):
            return False
        if not _differ(rows, column):
            return False
        if _is_named_as_a_kind(column, rows):
            return True
        if table.settings is not None:
            is_noted = _is_text(column, rows) and words.BOOKKEEPING.search(column)
            return column in table.settings and not is_noted
        return _is_named_as_a_setting(column) or not (
            words.BOOKKEEPING.search(column) or words.MEASUREMENT.search(column)
        )

    columns = filter(may_matter, table.columns)
    return sorted(columns, key=lambda c: (not _is_named_as_a_kind(c, rows), c in table.sources))


def _goes_with(column: str, varied: str, groups: list[list[Result]]) -> bool:
    """Whether to split the groups by the column would leave no two values of `varied` together."""
    is_varied = any(_differ(group, varied) for group in groups)
    return is_varied and all(_follows_from(varied, [column], group) for group in groups)


def _is_a_setting(
    table: Table, column: str, groups: list[list[Result]], varied: Sequence[str]
) -> bool:
    """Under an unknown name, a setting tells apart rows that are otherwise alike, and recurs."""
    if table.settings is not None or _is_named_as_a_setting(column):
        return True
    rows = [row for group in groups for row in group]
    twins = (each for group in groups for each in grouped(group, values_in(varied)))
    values = sum(len(grouped(group, values_in([column]))) for group in groups)
    return values <= len(rows) / 2 and any(_differ(each, column) for each in twins)


def _is_named_as_a_setting(column: str) -> bool:
    is_named = words.HYPERPARAMETER.search(column) or words.SHAPE.search(column)
    return bool(is_named) and not words.MEASUREMENT.search(column)


def _is_named_as_a_kind(column: str, rows: list[Result]) -> bool:
    is_named = words.DATA.search(column) or words.RECIPE.search(column)
    return bool(words.NUMBERED_KIND.fullmatch(column) or (is_named and _is_text(column, rows)))


def _is_text(column: str, rows: list[Result]) -> bool:
    """A switch is one too."""
    filled = [row.values[column] for row in rows if column in row.values]
    return 2 * sum(isinstance(value, str | bool) for value in filled) > len(filled)


def _differ(rows: list[Result], column: str) -> bool:
    first = rows[0].values.get(column) if rows else None
    return any(row.values.get(column) != first for row in rows)


def _follows_from(column: str, others: Collection[str], rows: list[Result]) -> bool:
    return not any(_differ(each, column) for each in grouped(rows, values_in([*others])))


def _names_more_than_sizes(
    table: Table, column: str, classes: list[list[Result]], places: dict[Result, Place]
) -> bool:
    """Whether most rows share their value with runs of another size, length and budget."""
    if table.settings is None:  # A remark on a few rows makes no kind of the rest.
        classes = [each for each in classes if column in each[0].values]

    def spans(rows: list[Result]) -> bool:
        sizes, lengths = zip(*(places[row] for row in rows), strict=True)
        budgets = [size * length for size, length in zip(sizes, lengths, strict=True)]
        is_one_budget = max(budgets) < _ONE_BUDGET * min(budgets)
        return len(set(sizes)) > 1 and len(set(lengths)) > 1 and not is_one_budget

    spanning = sum(len(each) for each in classes if spans(each))
    return len(classes) > 1 and 2 * spanning >= sum(map(len, classes))


def _kind_of_command(row: Result) -> Hashable:
    """Its words, less those that begin or end in a number: `--data c4` is kept, `70m` is not."""
    command = str(row.values.get("command", ""))
    return re.sub(r"(?<![a-zA-Z\d])\d[\w.+-]*|(?<=\w{2})\d[\w.+-]*", "#", command)
