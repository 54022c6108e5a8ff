"""Reading what a run's attempts wrote once more, for `--reparse`."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from orchestrator.config.expressions import Scope
from orchestrator.config.file import LogsTable, load_config
from orchestrator.model.attempt import Attempt, Progress, Reason, carried_on
from orchestrator.model.script import Script
from orchestrator.model.settings import Settings
from orchestrator.model.state import ENDED, Run, State, Status, Task
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import matches
from orchestrator.policy.reparse import (
    is_open_to_reparse,
    verdict_on_reparse,
    was_done,
    with_known_end,
)
from orchestrator.policy.stopping import SIGNALLED
from orchestrator.render.script import with_configured_steps
from orchestrator.runner.outcome import Ending, Sources
from orchestrator.store import migrate
from orchestrator.store.attempts import AttemptFiles, load_script
from orchestrator.store.environment import known_secrets
from orchestrator.store.paths import Paths, attempt_log


def reparse_all(paths: Paths, state: State) -> State:
    """The state with each ended run read and judged by the config's current `[logs]` table."""
    settings = settings_of(load_config(paths.located(state.sheet)).logs)
    scopes, logs = _scopes(paths, state), paths.located(state.logs)
    ended = [run for run in state.runs.values() if run.status in ENDED and run.attempts]
    # The job is dropped, or the next pass would load the runner's old figures over the new ones.
    return state.with_runs(
        replace(_reparsed(run, paths, logs, settings, scopes.get(run.key)), job=None)
        if run.attempts[-1].ended and not run.attempts[-1].requeued
        else run
        for run in ended
    )


def _scopes(paths: Paths, state: State) -> dict[str, Scope]:
    """For each run, the values of its row unless that is stale. `[logs]` may read them."""
    found = matches(Plan.load(paths.located(state.sheet), state), state).values()
    return {m.run.key: m.node.row.scope for m in found if m.run and not (m.stale or m.node.stage)}


def _script(run: Run, paths: Paths, scope: Scope | None) -> Script:
    frozen = load_script(paths, run.script)
    script = frozen if scope is None else with_configured_steps(frozen, scope)
    was_never_checked = frozen.first_step is None and script.first_step == "default"
    return replace(script, first_step=None) if was_never_checked else script


def _reparsed(run: Run, paths: Paths, logs: Path, settings: Settings, scope: Scope | None) -> Run:
    script, last = _script(run, paths, scope), run.attempts[-1]
    attempts: list[Attempt] = []
    evidence = None
    next_starts = [*(attempt.started for attempt in run.attempts[1:]), math.inf]
    for attempt, next_start in zip(run.attempts, next_starts, strict=True):
        # A stored divergence hides whether the attempt was also told to stop.
        diverged = attempt.fault is not None and attempt.fault.reason is Reason.DIVERGED
        rules = replace(settings, may_end_early=False) if diverged else settings
        sources, evidence = sources_of(run, attempt, attempts, paths, logs, rules), None
        if not sources.log.exists():
            attempts.append(attempt)
            continue
        until, metric_files = attempt.updated, sources.metric_files()
        length = attempt.log_length or migrate.judged_length(sources.log)
        watcher = sources.watcher(metric_files, length)
        watcher.close(until, sources.saved_spans())
        is_open = is_open_to_reparse(attempt)
        ending = Ending(
            exit_code=1 if attempt.exit_code is None else attempt.exit_code,
            time=until,
            stop=(SIGNALLED if watcher.told_to_stop else None) if is_open else attempt.fault,
            cut_off=attempt.cut_off,
            next_start=next_start,
        )
        progress, evidence = sources.outcome(watcher, script, ending)
        if metric_files and metric_files.progress == Progress():  # The files may be gone by now.
            progress = carried_on(attempt.progress, progress)
        progress, evidence = with_known_end(attempt, progress, evidence)
        attempts.append(replace(attempt, progress=progress, last_step=script.configured_last_step))
    run = replace(run, attempts=tuple(attempts))
    if not (evidence and run.status is not Status.CANCELLED and is_open_to_reparse(last)):
        return run
    fault = verdict_on_reparse(last, evidence)
    if fault and last.fault and fault.offset is not None and fault.offset == last.fault.offset:
        # The runner's message is kept, since only the runner knew every secret to mask in it.
        fault = replace(fault, message=last.fault.message)
    fault = fault and fault.redacted(known_secrets(script.text))
    if not fault or was_done(last):  # Otherwise the runner's fault stays, to be judged again.
        attempts[-1] = replace(attempts[-1], fault=fault, diverging=False)
    elif fault == last.fault:
        return run
    status = Status.FAILED if fault else Status.DONE
    return replace(run, attempts=tuple(attempts)).dismiss(status, fault)


def settings_of(table: LogsTable) -> Settings:
    return Settings(
        patterns=table.patterns,
        divergence=table.divergence,
        metric_files=table.files,
        may_end_early=table.may_end_early,
    )


def sources_of(
    run: Run,
    attempt: Attempt,
    earlier: Sequence[Attempt],
    paths: Paths,
    logs: Path,
    settings: Settings,
) -> Sources:
    files, log = AttemptFiles(paths, run.key), attempt_log(logs, run.key, attempt.number)
    folder = paths.located(run.folder)
    return Sources(Task.of(run), attempt, tuple(earlier), settings, files, log, folder)
