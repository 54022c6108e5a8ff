"""The columns that tell a sweep's rows apart."""

import os
from collections.abc import Iterator, Sequence

from orchestrator.cli.output import GAP, Column, clip, number
from orchestrator.results.view import Entry
from orchestrator.rows.plan import Plan
from orchestrator.sheet import Cell

SHORT, WIDEST = 16, 28


def telling_columns(plan: Plan | None, shown: Sequence[Entry], room: int) -> list[Column]:
    return list(telling_by_name(plan, shown, room).values())


def telling_by_name(plan: Plan | None, shown: Sequence[Entry], room: int) -> dict[str, Column]:
    """People put what they vary first, so take each column in turn if it separates more rows."""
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
        # What every row starts with, as commands and paths do, tells none apart.
        shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
        cut = max(shared.rfind(" "), shared.rfind("/")) + 1 if max(map(len, texts)) > room else 0
        shorts = [clip("…" * bool(cut) + c.text[cut:], max(room, 8)) if c else "" for c in cells]
    width = max(map(len, shorts), default=0)
    if max(width, min(len(name), 6)) > room:
        return None
    return Column(clip(name, min(room, max(width, SHORT))), shorts, right=numeric)


def _shortest(cell: Cell) -> str:
    """As typed, like `1.3B`, if that is no longer and has no comma, which could mean two things."""
    spelt = number(cell.value)
    return cell.text if len(cell.text) <= len(spelt) and "," not in cell.text else spelt
