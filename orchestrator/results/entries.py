"""Joining the sheet's rows to their runs and stages, and telling which of those are stale."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.gpt import peak_tflops
from orchestrator.model.attempt import Attempt, Fault, latest_progress
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.plan.nodes import NodeId
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match, matches
from orchestrator.policy.attempts import BY_US, lost_steps, restarted
from orchestrator.policy.finish import measured_seconds_left
from orchestrator.render.study import Row
from orchestrator.results.columns import metric_names
from orchestrator.results.origins import Origins
from orchestrator.results.user_cells import UserCells
from orchestrator.results.view import Entry, LostSteps, ParentRef, RowStatus
from orchestrator.store.paths import Paths, attempt_log_name, job_log


def entries(paths: Paths, state: State | None, plan: Plan | None) -> list[Entry]:
    """Every row, by index. Without a plan (the sheet is unreadable), none is stale or removed."""
    return _Joiner(paths, state, plan).entries()


class _Joiner:
    def __init__(self, paths: Paths, state: State | None, plan: Plan | None) -> None:
        self._paths, self._state, self.plan = paths, state, plan
        self._logs = paths.located(state.logs if state else "")
        self._matches: dict[NodeId, Match] = matches(plan, state) if plan else {}
        self._runs = state.runs_by_row() if state else {}
        self._staged: dict[int, dict[str, list[Run]]] = {}
        for run in state.runs.values() if state else ():
            if run.stage:
                self._staged.setdefault(run.idx, {}).setdefault(run.stage, []).append(run)
        self._found: dict[int, Entry] = {}
        self._names: dict[str, dict[str, str]] = {"": {}}  # By stage. They are filled in last.

    @cached_property
    def origins(self) -> Origins:
        return Origins(self._paths, self._state)

    @cached_property
    def user_cells(self) -> UserCells | None:
        if not (self._state and self.plan):
            return None
        figures = {idx: entry.figures() for idx, entry in self._found.items() if entry.run}
        return UserCells(self._paths, self._state, self.plan, figures)

    def entries(self) -> list[Entry]:
        found, stages = self._found, dict[int, dict[str, Entry]]()
        for (idx, stage), match in self._matches.items():
            if stage:
                stages.setdefault(idx, {})[stage] = self._of_node(match)
            else:
                found[idx] = self._of_node(match)
        for idx in self._runs.keys() - found.keys():
            found[idx] = self._gone(self._runs[idx], None, "")
        for idx in stages.keys() | self._staged.keys():
            found[idx] = self._with_stages(found[idx], stages.get(idx, {}))
        self._name_metrics()
        return [found[idx] for idx in sorted(found)]

    def _of_node(self, match: Match) -> Entry:
        assert self.plan
        row, stage, run = match.node.row, match.node.stage, match.run
        if run:
            values = {} if stage else row.scope
            report = _report(self._paths, self._logs, run, match.history, values, match.stale)
        elif stage or not match.followed:
            report = RowStatus(row.idx, Status.NEW)
        else:
            step = row.inputs.get("branch.step", "")
            parent = ParentRef(match.node.follows[0][0], int(step) if step.isdecimal() else None)
            report = RowStatus(row.idx, Status.NEW, parent=parent)
        names = self._names.setdefault(stage, {})
        if stage:
            return Entry(report, row, run, match.history, names, self, stage, match=match)
        branches = [each.idx for each in self.plan.branches.get(row.idx, ())]
        return Entry(report, row, run, match.history, names, self, "", {}, branches, match)

    def _gone(self, runs: Sequence[Run], row: Row | None, stage: str) -> Entry:
        """A row that has left the sheet, or a stage that has left the config."""
        removed = self.plan is not None
        run = next((run for run in reversed(runs) if not run.cleaned), runs[-1])
        report = _report(self._paths, self._logs, run, runs, {}, removed=removed)
        names = self._names.setdefault(stage, {})
        return Entry(report, row, run, runs, names, self, stage)

    def _with_stages(self, entry: Entry, stages: dict[str, Entry]) -> Entry:
        training = entry.run.key if entry.run else None
        for name, history in self._staged.get(entry.idx, {}).items():
            if name not in stages and (history[-1].awaits[0] == training or history[-1].active):
                stages[name] = self._gone(history, entry.row, name)
        reports = {name: stage.report for name, stage in stages.items()}
        return replace(entry, report=replace(entry.report, stages=reports), stages=stages)

    def _name_metrics(self) -> None:
        """A stage's columns keep their names. A trainer's metric of the same name gives way."""
        metrics: dict[str, set[str]] = {stage: set() for stage in self._names}
        for entry in self._found.values():
            for each in entry.with_stages:
                metrics[each.stage].update(each.report.metrics)
        taken = {f"{stage}_status" for stage in metrics if stage}
        for stage in sorted(metrics, reverse=True):
            self._names[stage] |= metric_names(metrics[stage], stage, taken)
            taken.update(self._names[stage].values())


def last_fault(run: Run) -> Fault | None:
    """Why the run failed or was cancelled, or else why its last attempt fell short."""
    if run.fault or run.status is Status.DONE:
        return run.fault
    fault = next((attempt.fault for attempt in reversed(run.attempts) if attempt.ended), None)
    return None if fault and fault.cause in BY_US and run.status not in ENDED else fault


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
    progress, fault = run.imported or latest_progress(run.attempts), last_fault(run)
    last, point = run.attempts[-1] if run.attempts else None, run.branch
    lost = len(run.attempts) > 1 and lost_steps(run.attempts)
    return RowStatus(
        idx=run.idx,
        status=run.status,
        reason=fault.reason if fault else None,
        attempts=len(run.attempts),
        job_id=run.job_id,
        step=progress.step,
        total_steps=progress.total_steps or (last.last_step if last else None),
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
        lost_steps=LostSteps(*lost) if lost else None,
        diverging=last is not None and last.diverging and not last.ended,
        val_is_old=progress.val_is_old,
        ended_early=run.status is Status.DONE and bool(progress.ended_early),
        seconds_left=None if run.status in ENDED else measured_seconds_left(run),
        metrics=with_throughput(progress.metrics, last, values)
        if last and not run.stage
        else progress.metrics,
        imported=run.imported is not None,
        halved=_halved(run),
        pause=None if run.status in ENDED else run.pause,
        parent=ParentRef(point.idx, point.step or point.pinned) if point else None,
        beaten_by=run.beaten_by if run.pruned else None,
    )


def _halved(run: Run) -> dict[str, int]:
    halving = run.halving
    if halving is None or run.script == next(iter(halving.scripts.values())):
        return {}
    return {halving.name: halving.value_of(run.script)}


def _log(logs: Path, run: Run) -> str | None:
    """The latest attempt's log, or the job's own if it failed before any attempt began."""
    if run.attempts:
        return f"{logs}/{attempt_log_name(run.key, run.attempts[-1].number)}"
    if run.status is Status.FAILED and run.job_id:
        return str(job_log(logs, run.job_id))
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
