"""Choosing rows by index, by `--where` and by status."""

import re
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from orchestrator.model.errors import InputError, nearest
from orchestrator.model.state import Status
from orchestrator.model.units import name_rows
from orchestrator.results.columns import ORIGIN_COLUMNS, STALE
from orchestrator.results.view import Entry

Rows = int | str | Iterable[int] | None


class Selection(Struct, frozen=True):
    """`--rows`, `--where` and `--status`. A row must match each of them that is given."""

    rows: Rows = None
    where: str | None = None
    status: str | None = None
    stage: str | None = None  # Choose this stage of each row. `status` is then the stage's.

    @property
    def is_empty(self) -> bool:
        return self.rows is None and self.where is None and self.status is None

    def refuse_empty_where(self) -> None:
        """For commands that change rows: an unset shell variable must not select them all."""
        if self.where is not None and not self.where.strip():
            raise InputError("--where is empty, so nothing was changed. Give it a condition.")

    def apply(self, entries: Sequence[Entry]) -> list[Entry]:
        chosen = list(entries)
        if self.rows is not None:
            picked = pick_rows(self.rows, {entry.idx for entry in entries})
            chosen = [entry for entry in chosen if entry.idx in picked]
        if self.where is not None:
            chosen = _matching(self.where, chosen, entries)
        if self.stage is not None:
            chosen = _stages(self.stage, chosen, entries)
        if self.status is not None:
            wanted = _statuses(self.status)
            chosen = [
                entry
                for entry in chosen
                if entry.report.status in wanted or (entry.report.stale and STALE in wanted)
            ]
        return chosen


def _matching(expression: str, chosen: list[Entry], entries: Sequence[Entry]) -> list[Entry]:
    from orchestrator.results.table import table_of

    origins = [name for name in ORIGIN_COLUMNS if name in expression]
    table = table_of(entries, entries[0].shared.plan if entries else None, origins)
    passing = {row.idx for row in table.where(expression).rows}
    if not passing:
        filled = {name for row in table.rows for name in row.where_names()}
        columns = next((entry.row.scope.keys() for entry in entries if entry.row), ())
        for name in re.findall(r"\w+", re.sub(r"'[^']*'|\"[^\"]*\"", "", expression)):
            if name in columns and name not in filled:
                raise InputError(f"--where: no row has a value for {name!r}, so none can match.")
    return [entry for entry in chosen if entry.idx in passing]


def _stages(name: str, chosen: list[Entry], entries: Sequence[Entry]) -> list[Entry]:
    known = {stage for entry in entries for stage in entry.stages}
    if name not in known:
        cure = nearest(name, known, "stage") or "Stages are added under [after] in the config."
        raise InputError(f"--stage: no row has a stage {name!r}. {cure}")
    stages = [entry.stages[name] for entry in chosen if name in entry.stages]
    if chosen and not stages:
        raise InputError(f"--stage: {name} is not for {name_rows([e.idx for e in chosen])}.")
    return stages


def _statuses(text: str) -> set[str]:
    names = [name.strip().lower() for name in text.split(",")]
    known = [*map(str, Status), STALE]
    for name in names:
        if name not in known:
            raise InputError(f"--status: there is no {name!r}. {nearest(name, known, 'choice')}")
    return set(names)


def pick_rows(rows: int | str | Iterable[int], known: Collection[int]) -> set[int]:
    """The known indexes that `39`, `0-5`, `1,4,10-12` or `all` names, or that a list holds."""
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        text = str(rows)
    elif not (text := ",".join(map(str, rows))):
        return set()
    if text.strip().lower() == "all":
        return set(known)
    picked: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", part)
        if not span:
            raise InputError(f"{text!r} does not name rows. Write 39, 0-5, 1,4,10-12 or all.")
        low, high = int(span[1]), int(span[2] or span[1])
        found = {low} if low == high and low in known else {i for i in known if low <= i <= high}
        if not found:
            has = name_rows(known) if known else "none"
            raise InputError(f"There is no row {part.strip()}. The sweep has {has}.")
        picked |= found
    return picked
