"""`show`: one row's values, attempts, error and script."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from orchestrator.backends.survey import Survey
from orchestrator.commands.masking import Masker, masked_log, secrets_of_entry
from orchestrator.commands.ownership import new_state
from orchestrator.commands.status import Overview, gave_nothing
from orchestrator.config.values import defined
from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Attempt
from orchestrator.model.errors import refusal
from orchestrator.model.script import Request
from orchestrator.model.state import Status
from orchestrator.plan.actions import Action
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.proposal import propose
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match, matches
from orchestrator.results.selection import Rows, Selection
from orchestrator.results.view import Entry, ParentRef, RowStatus
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state
from orchestrator.trainer_logs.reader import error_excerpt
from orchestrator.trainer_logs.suggestions import Suggestion, suggest_patterns
from orchestrator.trainer_logs.tail import last_lines

_Found = TypeVar("_Found")
_Changes = dict[str, tuple[str | None, str | None]]

_OF_AN_ATTEMPT = ("number", "job_id", "nodes", "started", "updated", "ended", "exit_code", "code")


class Detail(Struct, frozen=True):
    """All that `show` says of a row or a stage. Its secrets are masked."""

    row: RowStatus
    values: dict[str, str]
    metrics: dict[str, float]  # Under their columns' names.
    changed: _Changes  # The values that were edited since its run was frozen.
    kept: _Changes  # What it trained on, and what `--keep` set.
    resources: Request | None
    origin: dict[str, str | None]
    attempts: tuple[Attempt, ...]
    excerpt: list[str]  # The log's lines up to the first real error.
    suggestion: Suggestion | None = None  # How to read a log that gave nothing.
    stage: str = ""
    lineage: list[ParentRef] = []
    branches: list[RowStatus] = []

    @property
    def commit(self) -> str | None:
        """The commit of its latest code, with `-dirty` if the files differed from it."""
        version = (self.origin["code"] or "").rpartition(",")[2]
        return re.sub(r"\+.*", "-dirty", version) if len(version) >= 40 else None

    def as_json(self) -> dict[str, object]:
        """The row as `status` gives it, and the rest beside it."""
        history = [
            {name: getattr(attempt, name) for name in _OF_AN_ATTEMPT}
            | {"first_step": attempt.progress.first_step, "step": attempt.progress.step}
            | {"job_id": attempt.shared_job or attempt.job_id}
            | {"reason": attempt.fault and attempt.fault.reason}
            for attempt in self.attempts
        ]
        return (
            asdict(self.row)
            | self.origin
            | {
                "values": self.values,
                "changed": self.changed,
                "kept": self.kept,
                "options": self.resources and self.resources.native,
                "commit": self.commit,
                "history": history,
                "excerpt": self.excerpt,
                "lineage": self.lineage,
                "branches": [row.idx for row in self.branches],
            }
            | ({"suggested_patterns": self.suggestion.patterns} if self.suggestion else {})
        )


class RowScript(Struct, frozen=True):
    text: str
    request: Request
    frozen: bool
    mask: Masker  # For printing it, since the text holds the row's secrets as they are.
    faults: list[str] = []  # What would keep `submit` from accepting it.

    @property
    def options(self) -> tuple[str, ...]:
        """The request in the backend's words, such as sbatch's."""
        return self.request.native

    def as_json(self) -> dict[str, object]:
        text, options = self.mask(self.text), list(map(self.mask, self.options))
        return {"text": text, "options": options, "frozen": self.frozen, "faults": self.faults}


def for_each(
    look: Callable[[Paths, Overview, int, str | None], _Found],
    paths: Paths,
    found: Overview,
    rows: Rows,
    stage: str | None,
) -> dict[int, _Found]:
    """`detail` or `script_of` for several rows, from one look at the backend."""
    chosen = Selection(rows, stage=stage).apply(found.entries)
    return {entry.idx: look(paths, found, entry.idx, stage) for entry in chosen}


def detail(paths: Paths, found: Overview, idx: int, stage: str | None) -> Detail:
    [entry] = Selection(idx, stage=stage).apply(found.entries)
    row, run = entry.row, entry.run
    values = run.inputs if run else {}
    if row:
        # Entries of [args] and [env] are for `--script` to show.
        named = ((k, v) for k, v in defined(row.scope).items() if k.isidentifier())
        values = {
            k: getattr(v, "text", str(v))
            for k, v in named
            if k in row.cells or k not in ("python", "args")
        }
    mask = Masker(secrets_of_entry(paths, entry))
    error = entry.report.error and mask(entry.report.error)
    resources = None
    if run:
        resources = replace(run.resources, native=tuple(map(mask, run.resources.native)))
    return Detail(
        row=replace(entry.report, error=error),
        values={name: mask(text, name) for name, text in values.items()},
        metrics=entry.metrics,
        changed=_masked(entry.match.changes, mask) if entry.match else {},
        kept=_masked(entry.kept, mask),
        resources=resources,
        origin={name: text and str(text) for name, text in entry.origin().items()},
        attempts=run.attempts if run else (),
        excerpt=masked_log(paths, entry, excerpt_of(entry)),
        suggestion=None if stage else _suggestion(paths, entry),
        stage=entry.stage,
        lineage=_lineage(entry, found.entries),
        branches=[each for each in found.rows if each.idx in entry.branches],
    )


def _masked(changes: _Changes, mask: Masker) -> _Changes:
    return {name: (old and mask(old), new and mask(new)) for name, (old, new) in changes.items()}


def _lineage(entry: Entry, everything: Sequence[Entry]) -> list[ParentRef]:
    """From its parent back to the first trunk, each with the step at which it was left."""
    parents = {each.idx: each.report.parent for each in everything}
    lineage, parent = [], entry.report.parent
    while parent and parent not in lineage:
        lineage.append(parent)
        parent = parents.get(parent.idx)
    return lineage


def _suggestion(paths: Paths, entry: Entry) -> Suggestion | None:
    log = entry.report.log
    if not (log and gave_nothing(entry) and Path(log).exists()):
        return None
    found = suggest_patterns(Path(log), LogReader)
    return replace(found, lines=masked_log(paths, entry, found.lines))


def excerpt_of(entry: Entry) -> list[str]:
    run, log = entry.run, entry.report.log
    if run is None or log is None or run.status is not Status.FAILED or not Path(log).exists():
        return []
    fault = run.attempts[-1].fault if run.attempts else None
    if fault and fault.offset is not None:
        return error_excerpt(Path(log), fault)
    return [line for line in last_lines(Path(log), 12)[0] if not line.startswith("sweep: ")]


def script_of(paths: Paths, found: Overview, idx: int, stage: str | None) -> RowScript:
    """The frozen script, or for a row that is new or stale the one that it would get."""
    selection, sheet = Selection(idx, stage=stage), found.sheet
    [entry] = selection.apply(found.entries)
    mask = Masker(secrets_of_entry(paths, entry))
    if (run := entry.run) and not (entry.report.stale or entry.report.imported):
        return RowScript(load_script(paths, run.script).text, run.resources, True, mask)
    state = load_state(paths)
    plan = Plan.load(sheet, state)
    config = plan.config
    state = state or new_state(paths, sheet, Survey(config.backend, config, with_cap=False).site)
    wanted, chain = (idx, stage or ""), {(idx, stage or "")}
    for match in reversed(matches(plan, state).values()):
        chain.update(match.node.follows if match.node.id in chain else ())

    def rules(match: Match) -> Action:
        """The runs that it follows are planned too, if they are new or stale."""
        lacks_a_run = match.node.id in chain and (match.run is None or match.stale)
        return Action.START if lacks_a_run or match.node.id == wanted else Action.LEAVE

    proposal = propose(plan, state, Freezer(paths, state, plan), rules)
    step = proposal.steps.get(wanted)
    if not (step and step.rendered and step.rendered.script):
        raise refusal(sheet.name, proposal.faults or {idx: ["it is not in the sheet."]})
    return RowScript(
        step.rendered.script.text, step.rendered.resources, False, mask, [*step.faults]
    )
