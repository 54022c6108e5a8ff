"""Chooses the few columns of a sheet that tell its rows apart, to show beside their results."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from orchestrator.cli.output import GAP, Column, clip, number

if TYPE_CHECKING:
    from orchestrator.results.view import Entry
    from orchestrator.rows.plan import Plan
    from orchestrator.sheet import Cell

SHORT = 16  # A column with a longer cell is tried only after all the others.
WIDEST = 28


def key_columns(plan: Plan | None, shown: Sequence[Entry], room: int) -> dict[str, Column]:
    """Takes each column that separates more rows, from the left, where people put what varies."""
    if plan is None:
        return {}
    columns: dict[str, Column] = {}
    groups, distinct = [0] * len(plan.rows), 1
    for name, texts in _short_ones_first(plan):
        finer: dict[tuple[int, str], int] = {}
        split = [finer.setdefault(pair, len(finer)) for pair in zip(groups, texts, strict=True)]
        if len(finer) == distinct:
            continue
        column = _column(name, texts, shown, min(WIDEST, room - len(GAP)))
        if column:
            columns[name] = column
            groups, distinct, room = split, len(finer), room - column.width - len(GAP)
        if distinct == len(plan.rows):
            break
    return columns


def _short_ones_first(plan: Plan) -> Iterator[tuple[str, list[str]]]:
    long = []
    for name in plan.columns:
        texts = [cell.text if (cell := row.cells.get(name)) else "" for row in plan.rows]
        if max(map(len, texts), default=0) > SHORT:
            long.append((name, texts))
        else:
            yield name, texts
    yield from long


def _column(name: str, texts: list[str], shown: Sequence[Entry], room: int) -> Column | None:
    cells = [entry.row.cells.get(name) if entry.row else None for entry in shown]
    numeric = all(cell is None or not isinstance(cell.value, str) for cell in cells)
    if numeric:
        shorts = [_shortest(c) if c else "" for c in cells]
    else:
        # Long commands and paths often start alike in every row, so that start is cut off.
        shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
        cut = max(shared.rfind(" "), shared.rfind("/")) + 1 if max(map(len, texts)) > room else 0
        shorts = [clip("…" * bool(cut) + c.text[cut:], max(room, 8)) if c else "" for c in cells]
    width = max(map(len, shorts), default=0)
    if max(width, min(len(name), 6)) > room:
        return None
    return Column(clip(name, min(room, max(width, SHORT))), shorts, right=numeric)


def _shortest(cell: Cell) -> str:
    """The number as typed, like `1.3B`, unless that is longer or has an ambiguous comma."""
    spelt = number(cell.value)
    return cell.text if len(cell.text) <= len(spelt) and "," not in cell.text else spelt
