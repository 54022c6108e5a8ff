"""The one view of a row: its line in the sheet, with the status and results of its run."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from orchestrator.config.values import defined
from orchestrator.gpt import peak_tflops
from orchestrator.model.attempt import Attempt, Fault, Reason, latest_progress
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.policy.attempts import CONTINUES, restarted
from orchestrator.policy.spend import seconds_left
from orchestrator.results.columns import FIGURES, RESULTS, metric_names, where_names
from orchestrator.results.columns import STALE as STALE
from orchestrator.results.typed import Cells, typed_results
from orchestrator.rows.fingerprint import differences
from orchestrator.rows.plan import Plan, Row
from orchestrator.sheet import Value
from orchestrator.sheet.values import Spelt
from orchestrator.store.paths import Paths, attempt_log, job_log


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
    ended_early: bool = False  # It is done, though short of its target.
    seconds_left: float | None = None
    metrics: dict[str, float] = {}

    @property
    def ended_stale(self) -> bool:
        """Whether the row was edited and its run has ended, so that screens call it stale."""
        return self.stale and self.status in ENDED

    @property
    def current_reason(self) -> Reason | None:
        """Why the row has ended or is back in the queue. A row that runs again has no reason."""
        requeued = self.status is not Status.RUNNING and self.reason in CONTINUES
        return self.reason if self.status in ENDED or requeued else None


class Entry(Struct, frozen=True):
    """All that is known of one row. Screens, write-back, `--where`, exports and fits read this."""

    report: RowStatus
    row: Row | None  # None if it was removed from the sheet, or the sheet cannot be read.
    run: Run | None  # The run that `report` describes.
    runs: Sequence[Run]  # Every run that the row has had, oldest first.
    typed: Cells  # What the user typed into the result columns before the row ran.
    metric_names: Mapping[str, str]  # Each metric's column name, the same in every row.

    @property
    def idx(self) -> int:
        return self.report.idx

    @property
    def metrics(self) -> dict[str, float]:
        """The trainer's metrics, under their columns' names."""
        return {self.metric_names[metric]: v for metric, v in self.report.metrics.items()}

    @property
    def kept(self) -> dict[str, tuple[str | None, str | None]]:
        """Each value that `submit --keep` changed: what the run trained on, and what it is now."""
        run = self.run
        return differences(run.trained_on, run.inputs) if run and run.trained_on is not None else {}

    @property
    def typed_in_place(self) -> Cells:
        """The typed cells that may stay where they are, since no run has anything to put there."""
        if not self.runs:
            return self.typed
        if self.report.attempts and not self.report.stale:
            return {}
        return {k: v for k, v in self.typed.items() if k not in ("status", "reason", "attempts")}

    def results(self, *, as_typed: bool = False) -> dict[str, Any]:
        """Every result by its name, with what the user typed for a row that has not run."""
        typed = {} if self.report.stale else self.typed_in_place
        return self._measured() | {
            name: cell.text if as_typed and isinstance(cell.value, Spelt) else cell.value
            for name, cell in typed.items()
        }

    def sheet_cells(self) -> dict[str, Value | None]:
        """The results that write-back puts on the row's line, by name."""
        report = self.report
        if report.stale or report.status is Status.NEW:
            return dict.fromkeys(RESULTS) | {"status": STALE if report.stale else str(Status.NEW)}
        measured = self._measured()
        cells = {name: measured[name] for name in RESULTS}
        cells["gpu_hours"] = 0 if report.gpu_hours == 0 else report.gpu_hours
        if report.val_is_old and report.status is not Status.RUNNING:
            cells["val_step"] = report.val_step
        if report.ended_early:
            cells["ended_early"] = "yes"
        return cells | {k: int(v) if v % 1 == 0 else v for k, v in self.metrics.items()}

    def sheet_line(self) -> dict[str, Value | None]:
        """The results that the row's line shows after write-back: ours, and what stays as typed."""
        return self.sheet_cells() | {name: cell.value for name, cell in self.typed_in_place.items()}

    def where_values(self) -> dict[str, Any]:
        """What `--where` sees: the row's values, its results and the rest of its status."""
        theirs = defined(self.row.scope) if self.row else {}
        return where_names(theirs, asdict(self.report) | self.results())

    def _measured(self) -> dict[str, Any]:
        """The run's results. A stale row has no figures, since its run trained on other values."""
        report, reason = self.report, self.report.current_reason
        return {
            "status": str(report.status),
            "reason": reason and str(reason),
            "stale": report.stale,
            **{name: None if report.stale else getattr(report, name) for name in FIGURES},
            "val_is_old": report.val_is_old and not report.stale,
            "ended_early": report.ended_early and not report.stale,
            **({} if report.stale else self.metrics),
        }


def entries(paths: Paths, state: State | None, plan: Plan | None) -> list[Entry]:
    """Every row, by index. Without a plan (the sheet is unreadable), none is stale or removed."""
    runs = state.runs_by_row() if state else {}
    report_of = partial(_report, paths, paths.located(state.logs if state else ""))
    found: dict[int, tuple[RowStatus, Row | None, Run | None]] = {}
    for row in plan.rows if plan else ():
        assert plan
        history = runs.get(row.idx, ())
        run, stale = plan.run_of(row, history)
        report = (
            report_of(run, history, row.scope, stale) if run else RowStatus(row.idx, Status.NEW)
        )
        found[row.idx] = report, row, run
    for idx in runs.keys() - found.keys():
        report = report_of(runs[idx][-1], runs[idx], {}, removed=plan is not None)
        found[idx] = report, None, runs[idx][-1]
    typed = typed_results(plan, state.columns, runs) if plan and state else {}
    names = metric_names(metric for report, _, _ in found.values() for metric in report.metrics)
    return [
        Entry(*found[idx], runs.get(idx, ()), typed.get(idx, {}), names) for idx in sorted(found)
    ]


def last_fault(run: Run) -> Fault | None:
    """Why the run failed or was cancelled, or else why its last attempt fell short."""
    if run.fault or run.status is Status.DONE:
        return run.fault
    return next((attempt.fault for attempt in reversed(run.attempts) if attempt.ended), None)


def _other_run(run: Run, history: Sequence[Run]) -> str | None:
    """A note that another run of this row, from before or after an edit, is still live."""
    live = (each for each in history if each is not run and each.status not in ENDED)
    return next((f"run {each.number}, of other values, is {each.status}" for each in live), None)


def _report(
    paths: Paths,
    logs: Path,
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
        log=_log(logs, run),
        run_dir=paths.located_text(run.folder),
        stale=stale,
        removed=removed,
        error=fault.message or None if fault else None,
        note=run.note or _other_run(run, history),
        blocked=run.blocked,
        restarted=len(run.attempts) > 1 and restarted(run.attempts),
        diverging=last is not None and last.diverging and not last.ended,
        val_is_old=progress.val_is_old,
        ended_early=run.status is Status.DONE and bool(progress.ended_early),
        seconds_left=None if run.status in ENDED else seconds_left(run),
        metrics=with_throughput(progress.metrics, last, values) if last else {},
    )


def _log(logs: Path, run: Run) -> str | None:
    """The latest attempt's log, or the job's own if it failed before any attempt began."""
    if run.attempts:
        return str(attempt_log(logs, run.key, run.attempts[-1].number))
    if run.status is Status.FAILED and run.job_id:
        return str(job_log(logs, *run.job_id.split("_")))
    return None


def with_throughput(
    metrics: dict[str, float], attempt: Attempt, values: Mapping[str, Any]
) -> dict[str, float]:
    """The metrics with `tflops_per_gpu` and `mfu` added, where the trainer does not print them.

    A token costs the row's `flops_per_token`, or else 6 FLOPs for each parameter.
    """
    tflops = metrics.get("tflops_per_gpu")
    if tflops is None and attempt.gpus:
        tokens = metrics.get("tokens_per_second_per_gpu")
        tokens = tokens or metrics.get("tokens_per_second", 0) / attempt.gpus
        flops = _number(values.get("flops_per_token")) or 6 * metrics.get("params", 0)
        tflops = float(f"{tokens * flops / 1e12:.4g}")
    if not tflops:
        return metrics
    peak = _number(values.get("peak_tflops")) or peak_tflops(attempt.gpu_name or "")
    return {"tflops_per_gpu": tflops} | ({"mfu": round(tflops / peak, 4)} if peak else {}) | metrics


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
