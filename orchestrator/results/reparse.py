"""Reading the logs of ended runs again, as after a pattern was added."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator.config.file import LogsTable, load_config
from orchestrator.model.attempt import Attempt, Fault, Reason, latest_progress
from orchestrator.model.script import Script
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.policy.verdict import Evidence, verdict
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths, attempt_log
from orchestrator.trainer_logs.reader import read_log
from orchestrator.trainer_logs.trainer_state import with_trainer_state

_BY_REPARSE = ", by --reparse"  # Marks a verdict that other patterns may take back.
_NO_TARGET = Fault(
    Reason.UNFINISHED,
    "its log names no target, so --reparse cannot tell whether it trained to its end. "
    "Give total_steps a pattern under [logs], or run `sweep retry`",
)


def reparse_all(paths: Paths, state: State) -> State:
    """By the `[logs]` table that the config has now."""
    table = load_config(paths.located(state.sheet)).logs
    ended = [run for run in state.runs.values() if run.status in ENDED and run.attempts]
    # Without a job, so that no pass reads the runner's own figures over these.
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
            if attempt.done or _failed_for_its_loss_alone(attempt):
                reader.exited_cleanly()
            progress = reader.progress
            if attempt is run.attempts[-1]:
                began = run.attempts[0].started
                progress = with_trainer_state(
                    progress, paths.located(run.folder), earlier, began, attempt.updated
                )
            if attempt.done and attempt.progress.total_steps:
                # Its runner may have had more to go by.
                known = attempt.progress
                progress = replace(
                    progress, step=known.step, total_steps=known.total_steps, finished=True
                )
            attempt = replace(attempt, progress=progress)
        attempts.append(attempt)
    run = replace(run, attempts=tuple(attempts))
    if reader and run.status is Status.FAILED and _failed_for_its_loss_alone(attempts[-1]):
        return _judged_by_new_rule(run, load_script(paths, run.script), reader.fault)
    return _judged_anew(run)


def _failed_for_its_loss_alone(attempt: Attempt) -> bool:
    diverged = attempt.fault is not None and attempt.fault.reason is Reason.DIVERGED
    return diverged and attempt.exit_code == 0 and not attempt.cut_off


def _judged_by_new_rule(run: Run, script: Script, logged: Fault | None) -> Run:
    """A run that no longer counts as diverged is done if it shows that it reached its target.

    Its divergence hid whether it was told to stop, so exit code 0 alone is not enough.
    """
    *earlier, last = run.attempts
    target, tracked = script.target, None
    if target and target.tracker:
        with suppress(OSError, ValueError):
            tracked = int(Path(target.tracker).read_text())
    if target and tracked == target.steps:
        last = replace(last, progress=replace(last.progress, step=tracked, total_steps=tracked))
    progress = latest_progress([*earlier, last])
    fault = verdict(
        Evidence(
            exit_code=0,
            progress=progress,
            logged=logged,
            failed_step=logged if script.own else None,
            counts_from_zero=any(attempt.progress.first_step == 0 for attempt in run.attempts),
            target=target,
            tracked_step=tracked,
        )
    )
    if not (fault or target or progress.total_steps or progress.finished):
        fault = _NO_TARGET
    if fault:  # The attempt keeps its own fault, so that the next --reparse judges it again.
        return run.dismiss(Status.FAILED, fault)
    last = replace(last, fault=None, diverging=False)
    return replace(run, attempts=(*earlier, last)).dismiss(Status.DONE)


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
