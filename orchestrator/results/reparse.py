"""Reading the logs of ended runs again, as after a pattern was added."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from orchestrator.logs.files import read_log, with_trainer_state
from orchestrator.plan.config import load_config
from orchestrator.records.attempt import Attempt, latest_progress
from orchestrator.records.progress import Fault, Reason
from orchestrator.records.state import ENDED, Run, State, Status
from orchestrator.store.paths import Paths, attempt_log

_BY_REPARSE = ", by --reparse"  # Marks a verdict that other patterns may take back.


def reparse_all(paths: Paths, state: State) -> State:
    """With the patterns that the config has now."""
    patterns = load_config(paths.located(state.sheet)).logs.patterns
    logs = paths.located(state.logs)
    ended = [run for run in state.runs.values() if run.status in ENDED and run.attempts]
    # Without a job, so that no pass reads the runner's own figures over these.
    return state.with_runs(
        replace(_reparsed(run, logs, paths.located(run.folder), patterns), job=None)
        if run.attempts[-1].ended and not run.attempts[-1].requeued
        else run
        for run in ended
    )


def _reparsed(run: Run, logs: Path, run_dir: Path, patterns: Sequence[str]) -> Run:
    attempts: list[Attempt] = []
    for attempt in run.attempts:
        log = attempt_log(logs, run.key, attempt.number)
        if log.exists():
            progress = read_log(
                log, patterns, latest_progress(attempts) if attempts else None
            ).progress
            if attempt is run.attempts[-1]:
                progress = with_trainer_state(progress, run_dir)
            if attempt.done and attempt.progress.total_steps:
                # Its runner may have had more to go by.
                known = attempt.progress
                progress = replace(
                    progress, step=known.step, total_steps=known.total_steps, finished=True
                )
            attempt = replace(attempt, progress=progress)
        attempts.append(attempt)
    return _judged_anew(replace(run, attempts=tuple(attempts)))


def _judged_anew(run: Run) -> Run:
    """A run that was done for want of a target fails if it turns out to have missed one."""
    *earlier, last = run.attempts
    if run.status is not Status.DONE and not (
        run.fault and run.fault.message.endswith(_BY_REPARSE)
    ):
        return run
    progress, fault = latest_progress(run.attempts), None
    if not progress.finished and (progress.step or 0) < (progress.total_steps or 0):
        said = f"exited 0 at step {progress.step or 0} of {progress.total_steps}{_BY_REPARSE}"
        fault = Fault(Reason.UNFINISHED, said)
    run = replace(run, attempts=(*earlier, replace(last, fault=fault)))
    return run.dismiss(Status.FAILED if fault else Status.DONE, fault)
