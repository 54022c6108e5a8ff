"""What a result may be compared with: rows that differ only in what is being compared.

A sweep knows which columns its trainer is given. Another table has only its headers and cells.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from orchestrator.model import vocabulary as words
from orchestrator.model.errors import InputError, nearest
from orchestrator.results.table import Result, Table
from orchestrator.sheet import column_name

Place = tuple[float, float]
"""A run's parameters and tokens."""

_ONE_BUDGET = 1.5  # Runs whose compute differs by less than this factor share a budget.
_ONE_PLACE = 1.1  # Two recipes at "one size" may differ by this factor in parameters or tokens.
_PROPORTION = re.compile(r"_(?:fraction|frac|ratio|share|weight|pct|percent)$")
_LENGTH = re.compile(r"(?:^|_)(?:token|step|iter|iteration|epoch)s?(?:_|$)")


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

    A known hyperparameter is not one, since the best of its values is used for each size. Nor is a
    text that only names a size.
    """
    found, rows = list(apart), list(places)
    left_out = set(fitted)
    candidates = [c for c in _candidates(table, rows, [*apart, *pooled]) if c not in left_out]
    # Words come before numbers, so that a recipe is called by its name and not by its settings.
    candidates.sort(key=lambda c: not (_is_named_as_a_kind(c, rows) or _is_text(c, rows)))
    tuned = [*seed_columns(table), *filter(words.HYPERPARAMETER.search, candidates)]
    nearby = _nearby_places(places)
    for column in candidates:
        key = kinds_in([column])
        # Other data puts losses on another scale, even where it goes with a compared column.
        is_never_explained = is_of_the_data(column) and not any(map(is_of_the_data, found))
        parts = [rows] if is_never_explained else grouped(rows, values_in([*found, *pooled]))
        if _is_named_as_a_kind(column, rows):
            is_unlike = any(len(grouped(part, key)) > 1 for part in parts)
        elif _is_text(column, rows):
            is_unlike = any(
                _names_more_than_sizes(table, column, grouped(part, key), places) for part in parts
            )
        else:
            is_unlike = _is_of_unknown_meaning(column, rows) and any(
                _is_tried_side_by_side(column, part, nearby, tuned) for part in parts
            )
        if is_unlike and not _follows_from(column, pooled, rows):
            found.append(column)
    return found[len(apart) :]


def other_settings(
    table: Table, rows: list[Result], by: Sequence[str], varied: Sequence[str]
) -> list[str]:
    """The settings in which rows that are alike in `by` still differ, apart from the `varied`.

    A seed is not such a setting, and nor is what follows from a seed or from a varied column.
    """
    found, seeds = list(by), seed_columns(table)
    tuned, varied = varied, [*varied, *seeds]
    behind_varied = {name for column in varied for name in table.sources.get(column, ())}
    for column in _candidates(table, rows, [*by, *varied]):
        groups = [each for each in grouped(rows, values_in(found)) if differ(each, column)]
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


def with_missing_sizes(
    table: Table,
    rows: list[Result],
    sizes: Sequence[str],
    varied: Sequence[str],
    has_result: Callable[[Result], bool],
) -> list[Result]:
    """Gives each row without a result the `sizes` that it lacks, if the rows like it agree on them.

    A trainer may report `params` only at its end. A run that diverged or is still running would
    be missing from its group, and its settings would be judged by their lucky seeds alone.
    """
    # An empty cell of a setting, such as the dataset, is a value of its own.
    sizes = [
        name
        for name in sizes
        if name in table.result_names
        or (words.SIZE.search(name) and not words.HYPERPARAMETER.search(name))
    ]
    if all(name in row.values for row in rows for name in sizes):
        return rows
    without_sizes = replace(table, columns=[name for name in table.columns if name not in sizes])
    filled = {}
    for alike in grouped(rows, values_in(other_settings(without_sizes, rows, [], varied))):
        known = {name: {r.values[name] for r in alike if name in r.values} for name in sizes}
        shared = {name: values.pop() for name, values in known.items() if len(values) == 1}
        for row in alike:
            if not has_result(row):
                filled[row] = replace(row, values=shared | row.values)
    return [filled.get(row, row) for row in rows]


def _candidates(table: Table, rows: list[Result], explained: Collection[str]) -> list[str]:
    """The columns that may make rows unlike each other.

    Those that are named as kinds come first, so that a column which repeats one adds nothing.
    """

    def may_matter(column: str) -> bool:
        if column in explained or column in table.result_names or words.SEED.search(column):
            return False
        if not table.sources.get(column, frozenset()).isdisjoint(explained):
            return False
        if not differ(rows, column):
            return False
        if _is_named_as_a_kind(column, rows):
            return True
        if table.settings is not None:
            is_noted = _is_text(column, rows) and _is_bookkeeping(column)
            return column in table.settings and not is_noted
        return _is_named_as_a_setting(column) or not (
            _is_bookkeeping(column) or words.MEASUREMENT.search(column)
        )

    columns = filter(may_matter, table.columns)
    return sorted(columns, key=lambda c: (not _is_named_as_a_kind(c, rows), c in table.sources))


def _goes_with(column: str, varied: str, groups: list[list[Result]]) -> bool:
    """Whether to split the groups by the column would leave no two values of `varied` together."""
    is_varied = any(differ(group, varied) for group in groups)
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
    return values <= len(rows) / 2 and any(differ(each, column) for each in twins)


def _is_bookkeeping(column: str) -> bool:
    """`code` is the commit that a run used, but `code_fraction` is a setting of its data."""
    return bool(words.BOOKKEEPING.search(column)) and not _PROPORTION.search(column)


def _is_named_as_a_setting(column: str) -> bool:
    is_named = words.HYPERPARAMETER.search(column) or words.SHAPE.search(column)
    return bool(is_named) and not words.MEASUREMENT.search(column)


def _is_named_as_a_kind(column: str, rows: list[Result]) -> bool:
    is_named = words.DATA.search(column) or words.RECIPE.search(column)
    return bool(words.NUMBERED_KIND.fullmatch(column) or (is_named and _is_text(column, rows)))


def _is_text(column: str, rows: list[Result]) -> bool:
    """Whether most of its filled cells are words, or TRUE and FALSE."""
    filled = [row.values[column] for row in rows if column in row.values]
    return 2 * sum(isinstance(value, str | bool) for value in filled) > len(filled)


def differ(rows: Sequence[Result], column: str) -> bool:
    first = rows[0].values.get(column) if rows else None
    return any(row.values.get(column) != first for row in rows)


def _follows_from(column: str, others: Collection[str], rows: list[Result]) -> bool:
    return not any(differ(each, column) for each in grouped(rows, values_in([*others])))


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


def _is_of_unknown_meaning(column: str, rows: list[Result]) -> bool:
    """Whether a column of numbers is no known hyperparameter, length, layout or shape."""
    if words.HYPERPARAMETER.search(column) or _LENGTH.search(column) or _is_bookkeeping(column):
        return False
    return not words.SHAPE.search(column) or any((row.number(column) or 0) % 1 for row in rows)


def _is_tried_side_by_side(
    column: str, rows: list[Result], places: dict[Result, Place], tuned: Sequence[str]
) -> bool:
    """Whether most of the column's values were run at one place, at two sizes or more.

    The runs must be alike in the `tuned` columns. A measurement fails this test, and so does a
    number that follows from the size, the tokens or the learning rate.
    """

    def values(rows: list[Result]) -> int:
        return len({row.values[column] for row in rows if column in row.values})

    half, settings = max(1, values(rows) / 2), values_in(tuned)
    alike = grouped(rows, lambda row: (places[row], settings(row)))
    return len({places[each[0]][0] for each in alike if values(each) > half}) > 1


def _nearby_places(places: dict[Result, Place]) -> dict[Result, Place]:
    """Each row's place, with parameters or tokens that nearly agree made equal."""

    def lowest_nearby(amounts: Iterable[float]) -> dict[float, float]:
        found, lowest = {}, 0.0
        for amount in sorted(amounts):
            if amount > _ONE_PLACE * lowest:
                lowest = amount
            found[amount] = lowest
        return found

    sizes, lengths = (lowest_nearby(place[axis] for place in places.values()) for axis in (0, 1))
    return {row: (sizes[size], lengths[length]) for row, (size, length) in places.items()}


def _kind_of_command(row: Result) -> Hashable:
    """The row's command with its numbers masked: `--data c4` is kept, and `70m` is not."""
    command = str(row.values.get("command", ""))
    return re.sub(r"(?<![a-zA-Z\d])\d[\w.+-]*|(?<=\w{2})\d[\w.+-]*", "#", command)
