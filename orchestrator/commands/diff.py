"""`diff`: how two rows differ, or a row from what it last ran."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from orchestrator.commands.masking import Masker, secrets_of_entry
from orchestrator.commands.show import script_of
from orchestrator.commands.status import Overview
from orchestrator.model.errors import InputError
from orchestrator.model.secrets import digest, masked_values
from orchestrator.model.state import Inputs, Run
from orchestrator.plan.fingerprint import TEXT, differences
from orchestrator.plan.freezing import Freezer
from orchestrator.results.selection import Selection
from orchestrator.results.view import Entry
from orchestrator.sheet import canonical
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths
from orchestrator.store.snapshots import CodeFile, files_of
from orchestrator.store.state_file import load_state


class Diff(Struct, frozen=True):
    """Only what differs. Each pair has the first row's, or what last ran, and then the other."""

    sweep: str
    rows: list[int]  # Only one row, if it is compared with what it last ran.
    values: dict[str, list[Any]]
    script: list[str]  # The lines of a unified diff.
    code: list[str | None]  # The two versions.
    files: dict[str, list[str]]  # For each file of the code, the lines of a unified diff.
    results: dict[str, list[Any]]
    warnings: list[str]

    def __bool__(self) -> bool:
        return any((self.values, self.script, self.code, self.files, self.results))

    def as_json(self) -> dict[str, object]:
        return asdict(self)


class _Side(NamedTuple):
    values: Inputs
    script: str | None  # None if it cannot be had.
    code: str | None
    files: Mapping[str, CodeFile] | str  # Or the digest of their snapshot, if there is one.
    results: Mapping[str, Any] = {}


class Differ:
    def __init__(self, paths: Paths, found: Overview, stage: str | None) -> None:
        self._paths, self._found, self._stage = paths, found, stage
        self._warnings: list[str] = []
        self._state = load_state(paths)
        self._freezer = (
            Freezer(paths, self._state, found.plan) if self._state and found.plan else None
        )

    def of_rows(self, first: int, second: int) -> Diff:
        return self._between([first, second], self._as_it_stands(first), self._as_it_stands(second))

    def since_last_run(self, idx: int) -> Diff:
        entry = self._entry(idx)
        ran = (run for run in (entry.run, *reversed(entry.runs)) if run and run.attempts)
        if (run := next(ran, entry.run)) is None or run.imported:
            raise InputError(f"Row {idx} has never run. Name a second row to compare it with.")
        if not (entry.match and self._freezer):
            raise InputError(self._found.complaint or f"Row {idx} is no longer in the sheet.")
        node = entry.match.node
        rendered = self._freezer.render(entry.match, run.folder, run)
        self._warnings += [f"Row {idx} cannot be submitted yet: {each}" for each in rendered.faults]
        values = node.inputs | (node.settings if run.settings is not None else {})
        today = self._with_todays_code(values, rendered.script.text if rendered.script else None)
        return self._between([idx], self._as_it_ran(entry, run), today)

    def _entry(self, idx: int) -> Entry:
        [entry] = Selection(idx, stage=self._stage).apply(self._found.entries)
        return entry

    def _as_it_ran(self, entry: Entry, run: Run) -> _Side:
        script = None if run.imported else load_script(self._paths, run.script).text
        trained = [each for each in run.attempts if each.progressed] or run.attempts
        snapshot = trained[-1].snapshot if trained else run.code.digest if run.code else ""
        code = entry.shared.origins.code(run) if not run.imported else None
        return _Side(run.trained_on or run.given, script, code, snapshot)

    def _as_it_stands(self, idx: int) -> _Side:
        """The row as it ran, to match its results. A new or stale row is as it would run now."""
        entry = self._entry(idx)
        if entry.run and not entry.report.stale:
            side = self._as_it_ran(entry, entry.run)
        else:
            assert entry.match
            node, text = entry.match.node, None
            try:
                text = script_of(self._paths, self._found, idx, self._stage).text
            except InputError as error:
                self._warnings.append(str(error))
            side = self._with_todays_code(node.inputs | node.settings, text)
        if entry.report.stale:
            self._warnings.append(
                f"Row {idx} is stale, so it is shown as it would run now, with no results. "
                f"`sweep diff {idx}` shows its edits."
            )
        cells = entry.row.cells if entry.row else {}
        labels = masked_values({name: canonical(cell.value) for name, cell in cells.items()})
        results = {name: value for name, value in entry.results().items() if name != "stale"}
        return side._replace(values=labels | side.values, results=results)

    def _with_todays_code(self, values: Inputs, script: str | None) -> _Side:
        if self._freezer and (code := self._freezer.project.code):
            return _Side(values, script, code.version, self._freezer.project.files)
        return _Side(values, script, None, "")

    def _between(self, rows: list[int], one: _Side, other: _Side) -> Diff:
        one, other = _without_own_folder(one, rows[0]), _without_own_folder(other, rows[-1])
        known = (secrets_of_entry(self._paths, self._entry(idx)) for idx in rows)
        mask = Masker(set[str]().union(*known), digest)  # A digest shows that a secret differs.
        values = differences(one.values, other.values)
        scripts = [mask(side.script) for side in (one, other) if side.script is not None]
        script = _unified(*scripts, context=0) if len(scripts) == 2 else []
        if script:
            values.pop(TEXT, None)  # This is only a digest of what the script's lines show.
        has_other_code = bool(one.code and other.code and one.code != other.code)
        results = {
            name: [one.results.get(name), other.results.get(name)]
            for name in {**one.results, **other.results}
            if one.results.get(name) != other.results.get(name)
        }
        return Diff(
            sweep=self._paths.name,
            rows=rows,
            values={k: [_typed(v and mask(v)) for v in pair] for k, pair in values.items()},
            script=script,
            code=[one.code, other.code] if has_other_code else [],
            files=dict(self._files(mask, one, other)) if has_other_code else {},
            results=results,
            warnings=list(dict.fromkeys(self._warnings)),
        )

    def _files(self, mask: Masker, *sides: _Side) -> Iterator[tuple[str, list[str]]]:
        if not all(side.files for side in sides):
            return
        try:
            old, new = (
                dict(files_of(self._paths, files)) if isinstance(files, str) else files
                for files in (side.files for side in sides)
            )
        except OSError as error:  # The snapshot may be gone, or closed to this user.
            self._warnings.append(f"The code's files cannot be compared: {error}")
            return
        for name in sorted({*old, *new}):
            before, after = (files[name].content if name in files else None for files in (old, new))
            if before != after:
                texts = (mask((each or b"").decode(errors="replace")) for each in (before, after))
                yield name, _unified(*texts, context=2)


def _without_own_folder(side: _Side, idx: int) -> _Side:
    """Blank out the run folder's name, which always differs and so tells nothing."""
    unnamed = partial(re.sub, rf"\bidx_{idx}-((?:[\w-]+-)?run)\d+\b", r"idx_N-\1N")
    values = {name: unnamed(text) for name, text in side.values.items()}
    return side._replace(values=values, script=side.script and unnamed(side.script))


def _unified(*texts: str, context: int) -> list[str]:
    before, after = (text.splitlines() for text in texts)
    return list(difflib.unified_diff(before, after, n=context, lineterm=""))[2:]


def _typed(text: str | None) -> object:
    """A number, unless its spelling says more than its value, as that of `007` does."""
    for kind in (int, float):
        with suppress(ValueError):
            if text and text[-1].isdigit() and canonical(value := kind(text)) == text:
                return value
    return text
