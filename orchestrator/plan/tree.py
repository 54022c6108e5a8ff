"""Which rows branch from which, as the config's `[branch]` table says of the sheet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from orchestrator.config.expressions import Scope
from orchestrator.config.parents import NO_PARENT, UNKNOWN_STEP, Parent, filled, whole_number
from orchestrator.config.values import Values
from orchestrator.model.errors import RowError
from orchestrator.model.units import name_rows

if TYPE_CHECKING:
    from orchestrator.render.study import Row


class Place(Struct, frozen=True):
    """A row's place in the tree, and its values once its parent's are known."""

    scope: Scope
    parent: int | None = None
    fault: RowError | None = None


def grow(rows: Sequence[Row], values: Values) -> dict[int, Place]:
    """By index, with each parent before its branches. Rows in a cycle come last, with a fault."""
    finder = _ParentFinder(rows)
    places: dict[int, Place] = {}
    branches: dict[int, list[Row]] = {}
    for row in rows:
        try:
            parent = finder.parent_of(row)
        except RowError as error:
            places[row.idx] = Place(row.scope, fault=error)
        else:
            if parent is None:
                places[row.idx] = Place(_scope(row, values, NO_PARENT))
            else:
                branches.setdefault(parent, []).append(row)
    reached = list(places)
    for idx in reached:
        for row in branches.pop(idx, ()):
            places[row.idx] = _branch(row, idx, places[idx].scope, values)
            reached.append(row.idx)
    if circling := [row for rest in branches.values() for row in rest]:
        names = name_rows([row.idx for row in circling])
        fault = RowError(f"the parents of {names} lead round in a circle. Empty one of them.")
        places |= {row.idx: Place(row.scope, fault=fault) for row in circling}
    return places


def _branch(row: Row, idx: int, theirs: Scope, values: Values) -> Place:
    try:
        step = whole_number(_scope(row, values, Parent(theirs, idx=idx)), "branch.step")
    except RowError as error:
        return Place(row.scope, idx, error)
    parent = Parent(theirs, idx=idx, step=UNKNOWN_STEP if step is None else step)
    return Place(_scope(row, values, parent), idx)


def _scope(row: Row, values: Values, parent: object) -> Scope:
    """Outside of templates, `parent` stays the sheet's column of that name, if it has one."""
    scope = values.placed(row.scope, row.cells, {"parent": parent})
    del scope["parent"]
    return scope | ({"parent": row.scope["parent"]} if "parent" in row.scope else {})


class _ParentFinder:
    """A parent is given by its idx or by its `name` cell."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._known: dict[str, set[int]] = {str(row.idx): {row.idx} for row in rows}
        for row in rows:
            if name := row.cells.get("name"):
                self._known.setdefault(name.text.strip(), set()).add(row.idx)

    def parent_of(self, row: Row) -> int | None:
        if (value := filled(row.scope["branch.parent"])) is None:
            return None
        typed = str(getattr(value, "text", value)).strip()
        found = self._known.get(typed) or self._known.get(str(value), set())
        if not found:
            raise RowError(
                f"its parent {typed!r} is no row's idx or name. Mend it, or leave it empty."
            )
        if len(found) > 1:
            raise RowError(
                f"its parent {typed!r} could be {name_rows(found)}. Give each a name of its own."
            )
        [idx] = found
        return idx
