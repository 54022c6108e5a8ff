"""`[prune]`: which runs compete. It is stored with them, since a pass does not read the sheet.

A group is never wider than one of `best`, so a row is stopped only for a row that it is ranked
with. A wrong guess costs a run here, so `_kept_apart` splits some groups further.
"""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from orchestrator.config.values import defined
from orchestrator.model import vocabulary as words
from orchestrator.model.errors import InputError, nearest, refusal
from orchestrator.model.state import Contest, State
from orchestrator.model.units import name_rows
from orchestrator.plan.fingerprint import CELL, tuning_key
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import matches
from orchestrator.render.study import Row
from orchestrator.results.likeness import differ, grouped, other_settings, values_in
from orchestrator.results.table import Result, Table, plain, user_value
from orchestrator.sheet import Value, column_name, parse_value

_ORIGIN = "(origin)"  # A column for where a branch starts. No header can have this name.
_NUMERAL = re.compile(r"\d[\d.]*(?:e[-+]?\d+)?", re.IGNORECASE)


def contests_of(state: State, plan: Plan) -> dict[str, Contest]:
    """Each run's contest. Only the current run of a row that is not stale takes part."""
    of_rows = _Groups(plan).contests()
    return {
        match.run.key: replace(of_rows[idx], trunk=idx in plan.branches)
        for (idx, stage), match in matches(plan, state).items()
        if match.run and idx in of_rows and not (stage or match.stale)
    }


def contest_warnings(plan: Plan) -> list[str]:
    """What the user may not have meant: that no rows compete, or that a setting was passed over."""
    found = _Groups(plan)
    over = found.over
    rivals = [rows for rows in found.groups if differ(rows, over)]
    if not rivals:
        said = f"[prune] will stop nothing: no rows that are otherwise alike differ in {over}."
        if found.apart:
            said += (
                f" They also differ in {', '.join(found.apart)}. If that does not matter, name it "
                "in `pool`."
            )
        return [said]
    assumed = [(rows, names) for rows in rivals if (names := found.taken_to_follow(rows))]
    if not assumed:
        return []
    idxs = [row.idx for rows, _ in assumed for row in rows]
    listed = ", ".join(sorted({name for _, names in assumed for name in names}))
    return [
        f"[prune] compares {name_rows(idxs, 3)}, which differ in {listed} only as they do in "
        f"{over}. Name that in `by` to keep them apart, or in `pool` if it does not matter."
    ]


class _Groups:
    """The rows that compete. A row whose `over` is empty is in no group."""

    def __init__(self, plan: Plan) -> None:
        self._plan, reach = plan, plan.values.reach
        self.over, by, self._pooled = _names_in_config(plan)
        known = [*plan.columns, *plan.values.formulas]
        self._seeds = [name for name in known if words.SEED.search(tuning_key(name))]
        self._by = [name for name in by if reach([name]).isdisjoint(self._seeds)]
        self._read = _cells_read(plan, {self.over, *self._seeds, *self._pooled, *self._by})
        self._settings: dict[str, None] = {}  # Those cells, and the words of any command.
        self.apart: list[str] = []  # The settings that split what `by` would put together.
        self.groups: list[list[Result]] = []
        self._origins: dict[int, tuple[int, Value | None]] = {}  # Each row's group and rate.
        _check_numbers(plan, self.over)
        for generation in _generations(plan):
            self._add([self._result(row) for row in generation])

    def contests(self) -> dict[int, Contest]:
        return {
            row.idx: Contest(str(rows[0].idx), float(row.values[self.over]))
            for rows in self.groups
            for row in rows
        }

    def taken_to_follow(self, rows: list[Result]) -> list[str]:
        """The settings that change only with the rate, though nothing shows that they follow it."""
        seeds = grouped(rows, values_in([self.over]))
        return [
            name
            for name in self._settings
            if differ(rows, name)
            and not any(differ(each, name) for each in seeds)
            and not (self._is_share_of_rate(rows, name) or _is_numbered_label(rows, name))
        ]

    def _result(self, row: Row) -> Result:
        scope = defined(row.scope)
        named = (*self._by, *self._seeds, *self._pooled)
        values = {name: _value_of(row, name) for name in named if name in scope}
        if (own_rate := plain(scope.get(self.over))) is not None:
            values[self.over] = own_rate
        # A formula may have the name of the column that it reads, and read the rate as well.
        formulas = self._plan.values.formulas
        settings = {
            name: row.cells[name].value if name in formulas else _value_of(row, name)
            for name in self._read
            if name in row.cells
        }
        if "command" in settings:
            settings |= _arguments(str(settings.pop("command")))
        counted = (n for n in settings if n not in self._pooled and not words.SEED.search(n))
        self._settings |= dict.fromkeys(counted)
        if row.parent is not None:
            group, rate = self._origins[row.parent]
            # A cooldown goes on at its trunk's rate. For any other branch, that rate is a setting.
            earlier_rate = None if rate == values.get(self.over) else rate
            values[_ORIGIN] = str((group, earlier_rate, row.inputs.get("branch.step")))
        return Result(row.idx, settings | values)

    def _add(self, rows: list[Result]) -> None:
        rated = [row for row in rows if self.over in row.values]
        columns = list(dict.fromkeys(name for row in rated for name in row.values))
        table = Table("", columns, rated, settings=frozenset(self._settings))
        by = [*self._by, _ORIGIN]
        unlike = other_settings(table, rated, by, [self.over, *self._pooled])
        self.apart += [name for name in unlike if name not in self.apart]
        alike = grouped(rated, values_in([*by, *unlike]))
        groups = [part for group in alike for part in self._kept_apart(group)]
        self.groups += groups
        unrated = (row for row in rows if self.over not in row.values)
        for group in (*groups, *grouped(unrated, self._all_but_seeds_and_labels)):
            self._origins |= {r.idx: (group[0].idx, r.values.get(self.over)) for r in group}

    def _all_but_seeds_and_labels(self, row: Result) -> Hashable:
        names = (n for n in self._settings if _is_named(n) or not words.LABEL.search(n))
        return values_in([*self._by, _ORIGIN, *names])(row)

    def _kept_apart(self, rows: list[Result]) -> list[list[Result]]:
        """Splits the rows by each size or hyperparameter, even one with a value for each rate."""
        parts = [rows]
        for name in filter(_is_named, self._settings):
            split = []
            for part in parts:
                split += [part] if self._follows(part, name) else grouped(part, values_in([name]))
            if len(split) > len(parts) and name not in self.apart:
                self.apart.append(name)
            parts = split
        return parts

    def _follows(self, rows: list[Result], name: str) -> bool:
        """Whether it is a share of the rate, or is the same for one seed at several rates."""
        if not differ(rows, name) or self._is_share_of_rate(rows, name):
            return True
        seeds = [each for each in rows[0].values if words.SEED.search(tuning_key(each))]
        by_seed = grouped(rows, values_in(seeds))
        recurs = all(differ(each, self.over) for each in by_seed)
        return recurs and not any(differ(each, name) for each in by_seed)

    def _is_share_of_rate(self, rows: list[Result], name: str) -> bool:
        """Whether it is the same share of the rate in each row, as `min_lr` often is."""
        if not words.RATE.search(name):
            return False
        shares = []
        for row in rows:
            value, rate = parse_value(str(row.values.get(name, ""))), row.number(self.over)
            if isinstance(value, str) or not rate:
                return False
            shares.append(value / rate)
        return max(shares) - min(shares) <= 0.02 * abs(max(shares))  # People round what they type.


def _names_in_config(plan: Plan) -> tuple[str, list[str], list[str]]:
    """The columns that `[prune]` names in `over`, `by` and `pool`."""
    table = plan.config.prune
    if not table.over:
        raise InputError(f'{plan.config_name}: [prune] needs a learning rate, as in over = "lr".')
    pool = table.pool.split(",") if isinstance(table.pool, str) else table.pool
    over, by = _known(plan, "over", table.over), [_known(plan, "by", name) for name in table.by]
    pooled = [_known(plan, "pool", name) for name in pool]
    if over in by:
        raise InputError(
            f"{plan.config_name}: [prune] has {over} in both `by` and `over`, so no rows would "
            "compete. Take it out of `by`."
        )
    if both := next((name for name in pooled if name in by), None):
        raise InputError(
            f"{plan.config_name}: [prune] has {both} in both `by` and `pool`. Take it out of one."
        )
    return over, by, pooled


def _known(plan: Plan, key: str, name: str) -> str:
    known = {*plan.columns, *plan.values.formulas}
    if name.startswith("command_"):
        commands = (row.cells["command"].text for row in plan.rows if "command" in row.cells)
        known.update(*map(_arguments, commands))
    for spelling in (name, column_name(name)):
        if spelling in known:
            return spelling
    raise InputError(
        f"{plan.config_name}: [prune] {key} names {name!r}, which is no column and no value. "
        + nearest(name, known, "name")
    )


def _check_numbers(plan: Plan, over: str) -> None:
    faults = {}
    for row in plan.rows:
        value = defined(row.scope).get(over)
        if value is not None and not (isinstance(value, int | float) and abs(value) < 1e300):
            faults[row.idx] = [f"[prune] needs a number in {over}, not {str(value)!r}."]
    if faults:
        raise refusal(plan.sheet.path.name, faults, "Nothing was submitted.")


def _cells_read(plan: Plan, explained: Collection[str]) -> list[str]:
    """The columns that reach the trainer as settings, other than by way of the `explained`."""
    values, settings = plan.values, plan.settings
    counted = {name.removesuffix(CELL) for row in plan.rows for name, _ in row.fingerprint}
    given = {name for row in plan.rows for name in settings.of_training(row)}
    untuned = {name for name in given if not settings.are_alike({}, {name: "any value"})}
    reached = values.reach([*plan.reads, *untuned, "command"], stop={*explained, "branch.parent"})
    if plan.config.branch.is_used:  # In a formula, `parent` is the parent's row and not the cell.
        reached.discard("parent")
    reached &= counted | values.reach(untuned)
    return [name for name in plan.columns if name in reached and values.reads_cell(name)]


def _generations(plan: Plan) -> Iterator[list[Row]]:
    """The rows without a parent, then their branches, and so on."""
    depths: dict[int | None, int] = {None: 0}
    for row in plan.parents_first:
        depths[row.idx] = depths[row.parent] + 1
    rows = sorted(plan.rows, key=lambda row: depths[row.idx])
    return (list(each) for _, each in groupby(rows, lambda row: depths[row.idx]))


def _arguments(command: str) -> dict[str, Value]:
    """A column for each word of a command: `--wd 0.1` and `wd=0.1` are `command_wd`."""
    found: dict[str, Value] = {}
    name, place = "command", 0
    for word in command.split():
        key, equals, value = word.partition("=")
        if equals or re.match(r"--?[a-zA-Z]", word):
            name, place = column_name(f"command_{key}"), int(bool(equals))
            found[name] = value
        else:
            found[f"{name}_{place}" if place else name] = word
            place += 1
    return found


def _value_of(row: Row, name: str) -> Value:
    return str(row.scope[name]) if (value := user_value(row, name)) is None else value


def _is_named(name: str) -> bool:
    """Whether the name is that of a hyperparameter, a shape or a size."""
    return any(each.search(name) for each in (words.HYPERPARAMETER, words.SHAPE, words.SIZE))


def _is_numbered_label(rows: Sequence[Result], name: str) -> bool:
    texts = {_NUMERAL.sub("", str(row.values.get(name))) for row in rows}
    return bool(words.LABEL.search(name)) or (len(texts) == 1 and texts != {""})
