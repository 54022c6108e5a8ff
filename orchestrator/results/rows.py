"""Each row as it is reported: the sheet's line beside what its run has come to."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from orchestrator.decide.policy import restarted
from orchestrator.decide.spend import seconds_left
from orchestrator.plan.rows import Plan, Row
from orchestrator.plan.values import defined
from orchestrator.records.attempt import latest_progress
from orchestrator.records.progress import Fault, Reason
from orchestrator.records.state import ENDED, Run, State, Status
from orchestrator.results.throughput import with_throughput
from orchestrator.store.paths import Paths, attempt_log, job_log

STALE = "stale"  # What stands in place of a stale row's status, in the sheet and on screen.


class RowStatus(Struct, frozen=True):
    """A row of `sweep status --json`. What is not known is None."""

    idx: int
    status: Status
    reason: Reason | None = None
    attempts: int = 0
    job_id: str | None = None
    step: int | None = None
    total_steps: int | None = None
    train_loss: float | None = None
    val_loss: float | None = None
    val_step: int | None = None
    gpu_hours: float | None = None
    log: str | None = None
    run_dir: str | None = None
    stale: bool = False
    removed: bool = False
    error: str | None = None  # The words behind `reason`.
    note: str | None = None  # Why it waits, is pending or is unknown.
    blocked: bool = False
    restarted: bool = False
    diverging: bool = False
    val_is_old: bool = False
    seconds_left: float | None = None
    metrics: dict[str, float] = {}


class Entry(Struct, frozen=True):
    """All that is known of one index."""

    report: RowStatus
    row: Row | None  # None if it was removed from the sheet, or the sheet cannot be read.
    run: Run | None  # The one that is reported.
    runs: Sequence[Run]

    @property
    def idx(self) -> int:
        return self.report.idx

    def names(self) -> dict[str, Any]:
        """What `--where` sees. Beside a column of the same name, a result is `sweep_NAME`."""
        report = self.report
        results = {name: getattr(report, name) for name in report.__struct_fields__}
        results = report.metrics | results
        theirs = defined(self.row.scope) if self.row else {}
        return results | {f"sweep_{name}": value for name, value in results.items()} | theirs


def entries(paths: Paths, state: State | None, plan: Plan | None) -> list[Entry]:
    """By index. Without a plan, no row can be called stale or removed."""
    runs = state.runs_by_row() if state else {}
    reporter = _Reporter(paths, state)
    found = {}
    for row in plan.rows if plan else ():
        assert plan
        history = runs.get(row.idx, ())
        run, stale = plan.run_of(row, history)
        report = (
            reporter.report(run, history, row.scope, stale)
            if run
            else RowStatus(row.idx, Status.NEW)
        )
        found[row.idx] = Entry(report, row, run, history)
    for idx in runs.keys() - found.keys():
        report = reporter.report(runs[idx][-1], runs[idx], {}, removed=plan is not None)
        found[idx] = Entry(report, None, runs[idx][-1], runs[idx])
    return [found[idx] for idx in sorted(found)]


def last_fault(run: Run) -> Fault | None:
    """Why the run failed or was cancelled, or else why its last attempt fell short."""
    if run.fault or run.status is Status.DONE:
        return run.fault
    return next((attempt.fault for attempt in reversed(run.attempts) if attempt.ended), None)


def _other_run(run: Run, history: Sequence[Run]) -> str | None:
    live = (each for each in history if each is not run and each.status not in ENDED)
    return next((f"run {each.number}, of other values, is {each.status}" for each in live), None)


class _Reporter:
    def __init__(self, paths: Paths, state: State | None) -> None:
        self._paths = paths
        self._logs = paths.located(state.logs if state else "")

    def report(
        self,
        run: Run,
        history: Sequence[Run],
        values: Mapping[str, Any],
        stale: bool = False,
        removed: bool = False,
    ) -> RowStatus:
        progress, fault = latest_progress(run.attempts), last_fault(run)
        last = run.attempts[-1] if run.attempts else None

        return RowStatus(
            idx=run.idx,
            status=run.status,
            reason=fault.reason if fault else None,
            attempts=len(run.attempts),
            job_id=run.job_id,
            step=progress.step,
            total_steps=progress.total_steps,
            train_loss=progress.train_loss,
            val_loss=progress.val_loss,
            val_step=progress.val_step,
            gpu_hours=run.gpu_hours and float(f"{run.gpu_hours:.5g}") if last else None,
            log=self._log(run),
            run_dir=self._paths.located_text(run.folder),
            stale=stale,
            removed=removed,
            error=fault.message or None if fault else None,
            note=run.note or _other_run(run, history),
            blocked=run.blocked,
            restarted=len(run.attempts) > 1 and restarted(run.attempts),
            diverging=last is not None and last.diverging and not last.ended,
            val_is_old=progress.val_is_old,
            seconds_left=None if run.status in ENDED else seconds_left(run),
            metrics=with_throughput(progress.metrics, last, values) if last else {},
        )

    def _log(self, run: Run) -> str | None:
        if run.attempts:
            return str(attempt_log(self._logs, run.key, run.attempts[-1].number))
        if run.status is Status.FAILED and run.job_id:
            return str(job_log(self._logs, *run.job_id.split("_")))
        return None
