"""Sparing write-back the rows of a large sheet that it has nothing to write for.

A row is settled if its line already shows its results. It stays so until its line or one of its
runs changes. The file has a digest of each settled row, and one of the context: all that decides
which line is which row and whether it is stale. After any change to the context, or without the
file, write-back plans the whole sheet.
"""

import hashlib
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orchestrator.config.file import Config
from orchestrator.model.errors import RowError
from orchestrator.model.state import Run, State
from orchestrator.plan.rows import Plan, typed_index
from orchestrator.results.entries import entries
from orchestrator.results.view import Entry
from orchestrator.sheet import Sheet
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths
from orchestrator.store.readers import readers_of

FEWEST_ROWS = 500  # To plan a smaller sheet takes hardly longer than to make the digests.
_PACKAGE = Path(__file__).parents[1]
# The values of cells may be of subclasses of int, float and str, which msgspec leaves to the hook.
_ENCODER = msgspec.json.Encoder(enc_hook=lambda value: (type(value).__name__, repr(value)))


class _Outline(msgspec.Struct, frozen=True):
    """What a plan of the whole sheet found, and a plan of some of its rows cannot find."""

    templates: str  # A digest of the user's templates, and of the names that scripts read.
    parents: dict[int, int]
    results: list[tuple[str, str, str]]  # As `_results_of` gives them, for all the rows.


class _Record(msgspec.Struct, frozen=True):
    context: str  # The outline is part of it, so that a damaged one is noticed.
    outline: _Outline
    rows: set[str]


class SettledRows:
    def __init__(self, paths: Paths, sheet: Sheet, config: Config, state: State) -> None:
        self._paths, self._sheet, self._config, self._state = paths, sheet, config, state
        self._lines = {idx: line for line in sheet.lines if (idx := typed_index(line)) is not None}
        self._applies = (
            len(self._lines) == len(sheet.lines) >= FEWEST_ROWS
            and paths.written_cells.exists()
            # Whether a run without recorded settings is stale depends on other rows and on dates.
            and all(run.settings is not None or run.imported for run in state.runs.values())
        )
        self._outline: _Outline | None = None

    def plan_the_rest(self) -> tuple[Plan, list[Entry]] | None:
        """The rows that are not settled, with a plan of them. None if the whole must be planned."""
        record = self._load() if self._applies else None
        if record is None or record.context != self._context(record.outline):
            return None
        changed = {idx for idx, digest in self._digests.items() if digest not in record.rows}
        if 2 * len(changed) > len(self._lines):
            return None
        # With no row at all, a plan would not read the template of a `command` column.
        idxs = _with_ancestors(changed or {min(self._lines)}, record.outline.parents)
        state = _only(idxs, self._state)
        lines = [line for idx, line in self._lines.items() if idx in idxs]
        plan = Plan(replace(self._sheet, lines=lines), self._config, state)
        if not _is_plain(plan) or _templates_of(plan) != record.outline.templates:
            return None
        rows = [entry for entry in entries(self._paths, state, plan) if entry.idx in changed]
        # A new result, or a cell that the user typed, may change which columns are ours.
        if not _results_of(rows) <= set(record.outline.results) or any(row.typed for row in rows):
            return None
        self._outline = record.outline
        return plan, rows

    def note_the_whole(self, plan: Plan, rows: Sequence[Entry]) -> bool:
        """Whether rows of this sheet can be recorded as settled."""
        if self._applies and _is_plain(plan):
            parents = {row.idx: row.parent for row in plan.rows if row.parent is not None}
            self._outline = _Outline(_templates_of(plan), parents, sorted(_results_of(rows)))
        return self._outline is not None

    def save(self, unsettled: Collection[int]) -> None:
        """Record every other row as settled."""
        assert self._outline
        rows = {digest for idx, digest in self._digests.items() if idx not in unsettled}
        content = _ENCODER.encode(_Record(self._context(self._outline), self._outline, rows))
        with suppress(OSError):
            readers = readers_of(self._paths.state)
            replace_file(self._paths.settled_rows, content, readers, durable=False)

    def _load(self) -> _Record | None:
        try:
            return msgspec.json.decode(self._paths.settled_rows.read_bytes(), type=_Record)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    @cached_property
    def _digests(self) -> dict[int, str]:
        runs: dict[int, list[Run]] = {}
        for run in self._state.runs.values():
            runs.setdefault(run.idx, []).append(run)
        return {idx: _digest(line, runs.get(idx)) for idx, line in self._lines.items()}

    def _context(self, outline: _Outline) -> str:
        return _digest(self._sources, outline)

    @cached_property
    def _sources(self) -> str:
        """A digest of all but the results: those in the sheet, and those that runs have."""
        sheet, state = self._sheet, self._state
        ours = set(state.columns.values())
        theirs = [column.name for column in sheet.columns if column.name not in ours]
        return _digest(
            _package_digest(),
            sys.executable,
            repr(self._config),
            replace(sheet, lines=[]),
            [[line.cells.get(name) for line in sheet.lines] for name in theirs],
            (state.id, state.columns, state.unstarted, state.next_idx),
            [
                (key, run.inputs, run.settings, run.awaits, run.cleaned, run.imported)
                for key, run in state.runs.items()
            ],
        )


def _only(idxs: Collection[int], state: State) -> State:
    runs = {key: run for key, run in state.runs.items() if run.idx in idxs}
    unstarted = {idx: inputs for idx, inputs in state.unstarted.items() if idx in idxs}
    return replace(state, runs=runs, unstarted=unstarted)


def _with_ancestors(idxs: set[int], parents: dict[int, int]) -> set[int]:
    found = set(idxs)
    while idxs := {parents[idx] for idx in idxs if idx in parents} - found:
        found |= idxs
    return found


def _is_plain(plan: Plan) -> bool:
    """Whether each row has the index on its line, a template, and a place in the tree."""
    return all(
        row.idx == typed_index(row.line) and not isinstance(row.recipe, RowError)
        for row in plan.rows
    ) and len(plan.rows) == len(plan.sheet.lines)


def _templates_of(plan: Plan) -> str:
    libraries = [plan.library, *(stage.library for stage in plan.stages.values())]
    return _digest(
        [(sorted(each.files.items()), sorted(each.read_as_text)) for each in libraries],
        sorted(plan.reads),
    )


def _results_of(rows: Sequence[Entry]) -> set[tuple[str, str, str]]:
    """The name of each result that these rows have, after its stage and metric if it is one."""
    names = {("", "", name) for row in rows for name in row.sheet_cells()}
    return names | {
        (each.stage, metric, each.metric_names[metric])
        for row in rows
        for each in row.with_stages
        for metric in each.report.metrics
    }


@cache
def _package_digest() -> str:
    """Two installs from git may have the same version number, so the source stands for that."""
    files = sorted([*_PACKAGE.rglob("*.py"), *(_PACKAGE / "templates").iterdir()])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(_ENCODER.encode(parts)).hexdigest()[:16]
