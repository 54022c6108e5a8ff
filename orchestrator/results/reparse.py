"""`--reparse`: reading the logs of ended runs again, as after a pattern was added to `[logs]`."""

from pathlib import Path

from msgspec.structs import replace

from orchestrator.config.file import LogsTable, load_config
from orchestrator.model.attempt import Attempt, Fault, latest_progress
from orchestrator.model.script import Script
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.policy.verdict import (
    Evidence,
    failed_by_reparse,
    failed_only_by_diverging,
    verdict_on_diverged,
    verdict_on_done,
    with_tracked_step,
)
from orchestrator.store.attempts import load_script, read_tracked_step
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.trainer_logs.reader import read_log
from orchestrator.trainer_logs.trainer_state import with_trainer_state


def reparse_all(paths: Paths, state: State) -> State:
    """The state with each ended run read and judged by the config's current `[logs]` table."""
    table = load_config(paths.located(state.sheet)).logs
    ended = [run for run in state.runs.values() if run.status in ENDED and run.attempts]
    # The job is dropped, or the next pass would load the runner's old figures over the new ones.
    return state.with_runs(
        replace(_reparsed(run, paths, paths.located(state.logs), table), job=None)
        if run.attempts[-1].ended and not run.attempts[-1].requeued
        else run
        for run in ended
    )


def _reparsed(run: Run, paths: Paths, logs: Path, table: LogsTable) -> Run:
    attempts: list[Attempt] = []
    for attempt in run.attempts:
        log, reader = attempt_log(logs, run.key, attempt.number), None
        if log.exists():
            earlier = latest_progress(attempts) if attempts else None
            reader = read_log(log, table.patterns, earlier, table.divergence)
            if attempt.done or failed_only_by_diverging(attempt):
                reader.exited_cleanly()
            progress = reader.progress
            if attempt is run.attempts[-1]:
                began = run.attempts[0].started
                progress = with_trainer_state(
                    progress, paths.located(run.folder), earlier, began, attempt.updated
                )
            if attempt.done and attempt.progress.total_steps:
                # Keep the runner's last step, which may have come from a tracker file.
                known = attempt.progress
                progress = replace(
                    progress, step=known.step, total_steps=known.total_steps, finished=True
                )
            attempt = replace(attempt, progress=progress)
        attempts.append(attempt)
    run = replace(run, attempts=tuple(attempts))
    *earlier_attempts, last = attempts
    if reader and run.status is Status.FAILED and failed_only_by_diverging(last):
        return _rejudge_diverged(run, load_script(paths, run.script), reader.fault)
    if run.status is Status.DONE or failed_by_reparse(run.fault):
        fault = verdict_on_done(latest_progress(attempts))
        run = replace(run, attempts=(*earlier_attempts, replace(last, fault=fault)))
        return run.dismiss(Status.FAILED if fault else Status.DONE, fault)
    return run


def _rejudge_diverged(run: Run, script: Script, logged: Fault | None) -> Run:
    *earlier, last = run.attempts
    tracked = read_tracked_step(script.target)
    last = replace(last, progress=with_tracked_step(last.progress, script.target, tracked))
    evidence = Evidence(
        exit_code=0,
        progress=latest_progress([*earlier, last]),
        logged=logged,
        failed_step=logged if script.own else None,
        counts_from_zero=any(attempt.progress.first_step == 0 for attempt in run.attempts),
        target=script.target,
        tracked_step=tracked,
    )
    if fault := verdict_on_diverged(evidence):
        # The attempt keeps its `diverged` fault, so that the next --reparse judges it again.
        return run.dismiss(Status.FAILED, fault)
    last = replace(last, fault=None, diverging=False)
    return replace(run, attempts=(*earlier, last)).dismiss(Status.DONE)
