"""The two sources of a sweep's events: its attempts, and the difference between two states.

Attempts stay in the state for good, so their events are worked out when they are asked for. What a
write of the state replaces would be lost, so a pass adds those events to the journal.
"""

from collections.abc import Iterator
from functools import lru_cache

from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.event import SWEEP_ITSELF, Event
from orchestrator.model.holds import Paused, RowPaused
from orchestrator.model.secrets import masked_values, redacted
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import brief_time, name_rows
from orchestrator.plan.fingerprint import differences, spell_differences
from orchestrator.policy.attempts import BY_US, CONTINUES
from orchestrator.policy.edits import BY_THE_USER, NOT_WANTED, SUPERSEDED
from orchestrator.results.origins import brief_versions

_Change = tuple[str, str | None, str]
"""The event, who asked for it, and its detail."""

_redacted = lru_cache(maxsize=1 << 8)(redacted)


def start_of(run: Run, attempt: Attempt) -> Event:
    facts = [f"attempt {attempt.number}", f"job {attempt.shared_job or attempt.job_id}"]
    if run.number > 1:
        facts.insert(0, f"run {run.number}")
    if nodes := attempt.nodes:
        facts.append(f"on {nodes[0]} +{len(nodes) - 1}" if len(nodes) > 1 else f"on {nodes[0]}")
    return Event(attempt.started, run.idx, run.stage or None, "started", None, ", ".join(facts))


def end_of(run: Run, attempt: Attempt) -> Event:
    """For an attempt that has ended."""
    event, fault, step = _outcome(run, attempt), attempt.fault, attempt.progress.step
    detail = f"after {brief_time(attempt.updated - attempt.started)}"
    if step is not None:
        detail = f"at step {step:,}, {detail}"
    if fault and fault.message:
        detail += f": {fault.message}"
    elif fault and event == Status.FAILED:
        detail += f": {fault.reason}"
    elif not fault and attempt.progress.val_loss is not None:
        detail += f", val_loss {attempt.progress.val_loss:.5g}"
    return Event(attempt.updated, run.idx, run.stage or None, event, None, detail)


def _outcome(run: Run, attempt: Attempt) -> str:
    fault = attempt.fault
    if fault is None:
        return Status.DONE.value
    if fault.cause in BY_US:
        return "stopped"
    ended_the_run = run.status is Status.FAILED and attempt is run.attempts[-1]
    was_halved = run.halving and fault.reason is Reason.OUT_OF_MEMORY and not ended_the_run
    if fault.reason in CONTINUES or fault.reason is Reason.CANCELLED or was_halved:
        return fault.reason.value
    return Status.FAILED.value


def events_between(before: State | None, after: State, now: float) -> list[Event]:
    """What a write of the state changes, other than what attempts record.

    Only a sweep's owner can change it, so whatever a user asked for, the owner did.
    """
    owner, old_runs = after.owner, before.runs if before else {}
    events = [Event(now, None, None, *each) for each in _of_the_sweep(before or after, after)]
    if old_runs is after.runs:
        return events
    latest: dict[tuple[int, str], Run] = {}
    for key, run in after.runs.items():
        if (old := old_runs.get(key)) is not run:
            earlier = latest.get((run.idx, run.stage))
            changes = _of_a_run(old, run, owner) if old else [_of_a_new_run(earlier, run, owner)]
            events += [Event(now, run.idx, run.stage or None, *each) for each in changes]
        latest[run.idx, run.stage] = run
    dropped = (run for key, run in old_runs.items() if key not in after.runs)
    return events + [Event(now, run.idx, run.stage or None, "cancelled", owner) for run in dropped]


def _of_the_sweep(old: State, new: State) -> Iterator[_Change]:
    if old.uid != new.uid:
        yield "taken_over", new.owner, f"from {old.owner}"
    was, pause = old.pause, new.pause
    if pause is None:
        if was:
            yield "resumed", new.owner if old.unpaused_at != new.unpaused_at else SWEEP_ITSELF, ""
    elif was is None or (was.by, was.since) != (pause.by, pause.since):
        why = f"{name_rows(pause.rows)} failed alike: {pause.fault.message}" if pause.fault else ""
        yield "paused", pause.by or SWEEP_ITSELF, why
    elif resumed := set(pause.resumed) - set(was.resumed):
        yield "resumed", new.owner, f"only {name_rows(resumed)}"


def _of_a_new_run(earlier: Run | None, run: Run, owner: str) -> _Change:
    if run.imported:
        return "adopted", owner, ""
    if earlier is None:
        return "submitted", owner, ""
    if edits := _edits(earlier, run):
        return "submitted", owner, f"run {run.number}: {edits}"
    return "submitted", owner, f"run {run.number}, from the beginning"


def _of_a_run(old: Run, new: Run, owner: str) -> Iterator[_Change]:
    was_over, is_over = _is_over(old), _is_over(new)
    edits, code = _edits(old, new), ""
    if new.code and old.code != new.code:
        code = f"code {brief_versions(new.code.version)}"
    if new.halving and new.halving == old.halving and new.script != old.script:
        yield "halved", SWEEP_ITSELF, f"{new.halving.name} to {new.halving.value_of(new.script)}"
    elif new.forgiven > old.forgiven or (was_over and not is_over and old.attempts == new.attempts):
        yield "retried", owner, ", ".join(filter(None, [edits, code]))
        was_over = False
    else:
        if edits:
            yield "kept" if old.trained_on != new.trained_on else "edited", owner, edits
        if code:
            yield "new_code", owner, code
    if old.pause != new.pause and not is_over:
        yield "paused" if new.pause else "resumed", owner, ""
    if new.false_starts > old.false_starts and new.fault and not is_over:
        yield "not_started", None, new.fault.message
    is_paused = isinstance(new.hold, Paused | RowPaused)
    if new.blocked and type(new.hold) is not type(old.hold) and not is_paused:
        yield "blocked", None, _redacted(str(new.hold))
    if is_over and not was_over:
        yield from _of_its_end(new, owner)
    elif is_over and old.status is not new.status:
        yield "rejudged", None, f"{new.status}, and not {old.status}"
    if old.imported != new.imported:
        yield "adopted", owner, ""
    if new.cleaned and not old.cleaned:
        yield "cleaned", owner, f"run {new.number}"


def _of_its_end(run: Run, owner: str) -> Iterator[_Change]:
    last = run.attempts[-1] if run.attempts[run.forgiven :] else None
    if run.fault is None:
        return
    if run.fault == BY_THE_USER:
        yield "cancelled", owner, ""
    elif run.fault in (SUPERSEDED, NOT_WANTED):
        yield "cancelled", owner, run.fault.message
    elif run.pruned:
        yield "pruned", SWEEP_ITSELF, run.fault.message
    elif last is None or _outcome(run, last) != run.status:  # Otherwise its attempt tells of it.
        yield run.status.value, None, run.fault.message


def _is_over(run: Run) -> bool:
    """A run that only seems cancelled still has its job, and may yet come back."""
    if run.status is Status.CANCELLED:
        return run.job is None or run.job.dismissed
    return run.status in ENDED


def _edits(old: Run, new: Run) -> str:
    said = []
    # A run of an earlier release has no settings, and to record them is no edit.
    has_settings = old.settings is not None and new.settings is not None
    if old.inputs != new.inputs or (has_settings and old.settings != new.settings):
        was, now = (old.given, new.given) if has_settings else (old.inputs, new.inputs)
        said.append(spell_differences(differences(masked_values(was), masked_values(now))))
    if not said and old.resources.native != new.resources.native:
        options = [each for each in new.resources.native if each not in old.resources.native]
        said.append(_redacted(" ".join(options)) or "its resources")
    return ", ".join(said)
