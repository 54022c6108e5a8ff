"""`best --extend`: the settings that would bracket each group's best, and their rows in a sheet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from orchestrator.config.file import load_config
from orchestrator.model.errors import InputError
from orchestrator.model.vocabulary import SEED, SHAPE, SIZE, STATUS_COLUMNS
from orchestrator.plan.rows import Plan, typed_index
from orchestrator.results.columns import OUR_PREFIX, STANDARD
from orchestrator.results.likeness import column_names, differ
from orchestrator.results.table import Result
from orchestrator.scaling.tuning import Best, Group, Settings, best, plain_cells
from orchestrator.sheet import Copy, Delayed, Line, Sheet, Value, append_lines, canonical
from orchestrator.store.lock import locked
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state
from orchestrator.trainer_logs.names import split_of

_LEAST_RATIO, _USUAL_RATIO, _MOST_RATIO = math.sqrt(2), 2, 10


def next_settings(group: Group) -> list[Settings]:
    """The settings to try next, which are the first of three kinds that has untried ones.

    The kinds are a step past each edge, the best's neighbours, and all settings up or down a step.
    """
    if group.waiting or not (centre := group.best):
        return []
    beyond, beside, corners = [], [], [dict(centre), dict(centre)]
    for name, value in centre.items():
        if isinstance(value, str | bool):
            continue
        tried = group.values(name)
        for corner, direction in zip(corners, (-1, 1), strict=True):
            ladder = [each for each in tried if (each - value) * direction > 0]
            failed = [row.number(name) for row in group.failed if _differs_in(row, centre, name)]
            ladder += [each for each in failed if each and (each - value) * direction > 0]
            step = min(ladder, key=lambda each: abs(each - value), default=None)
            if step is None and (step := _beyond(tried, direction)) is not None:
                beyond.append(centre | {name: _plain(step)})
            elif step is not None:
                beside.append(centre | {name: _plain(step)})
            corner[name] = value if step is None else _plain(step)
    known = [{name: row.values[name] for name in centre} for row in (*group.tried, *group.failed)]
    untried = ([each for each in ring if each not in known] for ring in (beyond, beside, corners))
    return next(filter(None, untried), [])


def _differs_in(row: Result, centre: Settings, only: str) -> bool:
    return all(row.values[name] == value for name, value in centre.items() if name != only)


def _beyond(tried: list[float], direction: int) -> float | None:
    """The value past one end of those tried, by the step that led to that end."""
    # Adam's betas and the like move in their distance from 1.
    if tried[0] >= 0.8 and tried[-1] < 1:
        distance = _beyond([1 - value for value in reversed(tried)], -direction)
        return round(1 - distance, 9) if distance and distance < 1 else None
    end, *inner = tried[::-direction]
    if end <= 0 or (inner and inner[0] <= 0):
        step = float(f"{2 * end - inner[0]:.6g}") if inner else None
        return None if step is None or step < 0 <= tried[0] else step
    ratio = (end / inner[0]) ** direction if inner else _USUAL_RATIO
    ratio = min(max(ratio, _LEAST_RATIO), _MOST_RATIO)
    if all(value.is_integer() for value in tried):  # A whole ratio keeps a batch divisible.
        return math.floor(end * max(2, round(ratio)) ** direction) or None
    return float(f"{end * ratio**direction:.3g}")


def _plain(number: float) -> Value:
    return int(number) if number % 1 == 0 else number


@dataclass
class Extension:
    best: Best
    emptied: set[str]  # The columns that the new rows leave empty.
    added: list[dict[str, Value]] = field(default_factory=list)
    # For each added row, its group's size and the like, which may be worked out and be in no cell.
    groups: list[Mapping[str, Any]] = field(default_factory=list)

    def labels(self) -> list[dict[str, Any]]:
        """For each added row, what tells it from the others: its size, seed and new settings."""
        labels = []
        for row, group in zip(self.added, self.groups, strict=True):
            seeds = filter(SEED.search, row)
            names = "name", *self.best.by, *filter(self._is_a_size, row), *seeds, *self.best.over
            known = {**group, **row}
            labels.append({name: known[name] for name in names if known.get(name) is not None})
        return labels

    def _is_a_size(self, name: str) -> bool:
        return differ(self.best.table.rows, name) and bool(SHAPE.search(name) or SIZE.search(name))


def extend(source: Any, *, clear: str | Sequence[str] = (), **options: Any) -> Extension:
    """Append the bracketing rows to a file, or to a `Sweep`'s sheet. `options` are `best`'s."""
    path = source if isinstance(source, str | PathLike) else getattr(source, "sheet", None)
    if not isinstance(path, str | PathLike):
        raise InputError("Only a file or a sweep can be extended. Save the table first.")
    path = Path(path).expanduser().resolve()
    best(source, **options)  # Bad input is refused before any folder is made.
    paths, attempts = Paths.of_sheet(path), []
    with locked(paths.lock) as lease:

        def choose(sheet: Sheet) -> list[Copy]:
            attempts.append(copier := _Copier(best(source, **options), sheet, paths, clear))
            for group in copier.result.best.groups:
                for settings in next_settings(group):
                    for row in group.trials[0].scores:
                        copier.add(row, settings, group)
            lease.confirm()
            return copier.copies

        config = load_config(path)
        append_lines(path, choose, paths.backup(path), config.tab, config.encoding)
    return attempts[-1].result


class _Copier:
    """Copies rows with other settings, and their trunks with them. No line is made twice."""

    def __init__(self, found: Best, sheet: Sheet, paths: Paths, clear: str | Sequence[str]) -> None:
        self.copies: list[Copy] = []
        self._sheet = sheet
        state, config = load_state(paths), load_config(sheet.path)
        names = {column.name for column in sheet.columns}
        can_run = config.command or config.template or state or "command" in names
        plan = Plan(sheet, config, state) if can_run else None
        self._by_idx = {row.idx: row.line for row in plan.rows} if plan else {}
        self._inputs = plan.inputs if plan else set(found.over)
        self._by_number = {line.number: line for line in sheet.lines}
        self._links = {"parent"} & names
        if plan and config.branch.is_used:
            self._links = set(plan.values.reach(["branch.parent"])) & names - {"name"}
        ours = set(state.columns.values()) if state else set()
        results = {name for name in names if name in ours or _is_a_result(name, found)}
        results -= {*found.over, *(plan.inputs if plan else found.by)}
        emptied = {"idx", *results, *column_names(found.table, clear, "--clear")} & names
        self.result = Extension(found, emptied)
        self._names = {cell.text for line in sheet.lines if (cell := line.cells.get("name"))}
        self._lines = [_values(line) for line in sheet.lines]

    def add(self, row: Result, settings: Settings, group: Group) -> None:
        line = self._by_number.get(row.line) if row.line else self._by_idx.get(row.idx)
        if line is None:
            raise Delayed(f"{self._sheet.path} changed while it was read. Run the command again.")
        changes = {name: value for name, value in settings.items() if value != row.values[name]}
        if unread := [name for name in changes if name not in self._inputs]:
            raise InputError(
                f"No script reads `{unread[0]}`, so a new row would repeat a run. Put"
                f" {{{{ {unread[0]} }}}} in the command."
            )
        lineage = [line]
        while (parent := self._parent(lineage[-1])) and parent[1] not in lineage:
            lineage.append(parent[1])

        def shared(line: Line) -> Settings:
            return {k: v for k, v in changes.items() if _values(line).get(k) == row.values[k]}

        if derived := [
            name for name in changes if not any(name in shared(each) for each in lineage)
        ]:
            raise InputError(
                f"--extend cannot set `{derived[0]}`, which is no cell of the sheet. Give --over"
                " the column that it comes from."
            )
        while not shared(lineage[-1]):  # A trunk without these settings serves the new row too.
            lineage.pop()
        name: Value | None = None
        for each in reversed(lineage):
            link = self._parent(each)
            if name is None and each is not lineage[-1]:
                raise InputError(
                    f"{self._sheet.path.name}: a new branch needs a new trunk, which has no idx"
                    " yet. Give the trunks a `name` column."
                )
            relinked = {link[0]: name} if link and name is not None else {}
            name = self._copy(
                each, shared(each) | relinked, changes, group.by if each is line else {}
            )

    def _parent(self, line: Line) -> tuple[str, Line] | None:
        """The column that names the line's parent, and that parent."""
        for column in sorted(self._links & line.cells.keys()):
            cell = line.cells[column]
            for other in self._sheet.lines:
                if cell.value in (_values(other).get("name"), typed_index(other)):
                    return column, other
            if isinstance(cell.value, int) and cell.value in self._by_idx:
                return column, self._by_idx[cell.value]
        return None

    def _copy(
        self, line: Line, cells: Settings, changes: Settings, group: Mapping[str, Any]
    ) -> Value | None:
        """Adds a copy of the line unless the sheet has one, and returns the copy's name."""
        emptied = self.result.emptied
        values = {k: v for k, v in _values(line).items() if k not in emptied} | cells
        compared = (values.keys() | {k for each in self._lines for k in each}) - emptied
        compared -= {"name"} - cells.keys()
        for other in self._lines:
            if all(_same(values.get(name), other.get(name)) for name in compared):
                return other.get("name")
        if "name" in values and "name" not in cells:
            named = {"name": self._free_name(line.cells["name"].text, changes)}
            values, cells = values | named, cells | named
        self._lines.append(values)
        self.result.added.append(plain_cells(values))
        self.result.groups.append(group)
        self.copies.append(Copy(line.number, {**dict.fromkeys(emptied), **cells}))
        return values.get("name")

    def _free_name(self, old: str, changes: Settings) -> str:
        stem = old.partition("_at_")[0] + "_at_" + "_".join(f"{k}{v}" for k, v in changes.items())
        name, number = stem, 1
        while name in self._names:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        return name


def _values(line: Line) -> dict[str, Value]:
    return {name: cell.value for name, cell in line.cells.items()}


def _same(ours: Value | None, theirs: Value | None) -> bool:
    """A formula that is yet to be computed may come to any value."""
    if ours is None or theirs is None:
        return ours is theirs
    return str(theirs).startswith("=") or canonical(ours) == canonical(theirs)


def _is_a_result(name: str, found: Best) -> bool:
    table, words = found.table, name.split("_")
    return (
        name in (*STATUS_COLUMNS, "reason", "loss", found.loss, table.twin(found.loss))
        or name.startswith((OUR_PREFIX, "typed_"))
        or (name in STANDARD and {"attempts", "gpu_hours"} <= table.ours.keys())
        or ("loss" in words and (split_of(name) is not None or "final" in words))
    )
