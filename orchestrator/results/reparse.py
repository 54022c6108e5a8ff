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
    """A run that was called done for want of a target fails if it turns out to have missed one."""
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
    last = latest_progress(attempts)
    if (
        run.status is Status.DONE
        and not last.finished
        and (last.step or 0) < (last.total_steps or 0)
    ):
        fault = Fault(Reason.UNFINISHED, f"exited 0 at step {last.step or 0} of {last.total_steps}")
        attempts[-1] = replace(attempts[-1], fault=fault)
        run = run.dismiss(Status.FAILED, fault)
    return replace(run, attempts=tuple(attempts))
