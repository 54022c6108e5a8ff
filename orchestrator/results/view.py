"""The one view of a row: its line in the sheet, with the status and results of its run."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import asdict

from orchestrator.config.parents import whole_number
from orchestrator.model.attempt import Reason
from orchestrator.model.errors import RowError
from orchestrator.model.state import ENDED, Pause, Run, Status
from orchestrator.plan.fingerprint import differences
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match
from orchestrator.policy.attempts import CONTINUES
from orchestrator.policy.forecast import Forecast
from orchestrator.render.study import Row
from orchestrator.results.columns import FIGURES, ORIGIN_COLUMNS, RESULTS
from orchestrator.results.columns import STALE as STALE
from orchestrator.results.origins import Origins
from orchestrator.results.user_cells import Cells, UserCells
from orchestrator.sheet import Value, column_name


class ParentRef(Struct, frozen=True):
    idx: int
    step: int | None  # None until a parent whose end is wanted has reached it.


class LostSteps(Struct, frozen=True):
    """The trainer was told to save at `stopped_at`, and its next attempt began at `resumed_at`."""

    stopped_at: int
    resumed_at: int


class RowStatus(Struct, frozen=True):
    """A row of `sweep status --json`, or one of its stages. What is not known is None."""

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
    lost_steps: LostSteps | None = None
    diverging: bool = False
    val_is_old: bool = False
    ended_early: bool = False  # It is done, though short of its target.
    seconds_left: float | None = None
    metrics: dict[str, float] = {}
    imported: bool = False  # Its results were typed in, and taken with `submit --adopt`.
    halved: dict[str, int] = {}  # The value that it has run with since it ran out of memory.
    pause: Pause | None = None  # Of this row alone.
    parent: ParentRef | None = None
    stages: dict[str, "RowStatus"] = {}
    beaten_by: int | None = None  # The row that it is pruned for.
    forecast: Forecast | None = None

    @property
    def ended_stale(self) -> bool:
        """Whether the row was edited and its run has ended, so that screens call it stale."""
        return self.stale and self.status in ENDED

    @property
    def val_is_before_last_step(self) -> bool:
        """Whether training went on after the validation loss, so that its step is shown with it."""
        if self.val_loss is None or self.val_step is None or self.step is None:
            return False
        return self.val_step < self.step

    @property
    def current_reason(self) -> Reason | None:
        """Why the row has ended or is back in the queue. A row that runs again has no reason."""
        requeued = self.status is not Status.RUNNING and self.reason in CONTINUES
        return self.reason if self.status in ENDED or requeued else None


class Shared(Protocol):
    """What the entries of one sweep have in common. Each part is read when it is first wanted."""

    @property
    def plan(self) -> Plan | None: ...
    @property
    def origins(self) -> Origins: ...
    @property
    def user_cells(self) -> UserCells | None: ...


class Entry(Struct, frozen=True):
    """All that is known of one row. Screens read this, and `table.py` makes a line of it."""

    report: RowStatus
    row: Row | None  # None if it was removed from the sheet, or the sheet cannot be read.
    run: Run | None  # The run that `report` describes.
    runs: Sequence[Run]  # Every run that the row has had, oldest first.
    metric_names: Mapping[str, str]  # Each metric's column name, the same in every row.
    shared: Shared
    stage: str = ""  # The entry is that of a stage of the row, and so are its report and runs.
    stages: dict[str, "Entry"] = {}  # Each after those that it needs.
    branches: Sequence[int] = ()  # The rows of the sheet that branch from it.
    match: Match | None = None  # None if the sheet and the config do not have it.

    @property
    def idx(self) -> int:
        return self.report.idx

    @property
    def with_stages(self) -> list["Entry"]:
        return [self, *self.stages.values()]

    @property
    def metrics(self) -> dict[str, float]:
        """The trainer's metrics, under their columns' names."""
        return {self.metric_names[metric]: v for metric, v in self.report.metrics.items()}

    @property
    def kept(self) -> dict[str, tuple[str | None, str | None]]:
        """Each value that `submit --keep` changed: what the run trained on, and what it is now."""
        run = self.run
        return differences(run.trained_on, run.given) if run and run.trained_on is not None else {}

    @property
    def is_cooled(self) -> bool:
        """Whether its rate decays at its end, so that its loss is that of a finished run."""
        with suppress(RowError):  # `submit` reports a cooldown that is no number.
            if self.row and whole_number(self.row.scope, "branch.cooldown"):
                return True
        return bool(self.run and self.run.attempts and self.shared.origins.has_decayed(self.run))

    @property
    def typed(self) -> Cells:
        """What the user typed into the result columns."""
        cells = self.shared.user_cells
        return cells.typed.get(self.idx, {}) if cells and not self.stage else {}

    @property
    def typed_in_place(self) -> Cells:
        """The typed cells that may stay where they are, since no run has anything to put there.

        What was typed before an attempt ended must go, or it would pass for that attempt's result.
        """
        typed, report, cells = self.typed, self.report, self.shared.user_cells
        if not (typed and self.runs and cells):
            return typed
        is_under_way = report.status not in ENDED
        if not (report.attempts or (is_under_way and any(run.attempts for run in self.runs))):
            return {k: v for k, v in typed.items() if k not in ("status", "reason", "attempts")}
        if report.stale or is_under_way or cells.is_behind(self.idx):
            return {}
        ours = self.sheet_cells()
        return {name: cell for name, cell in typed.items() if ours.get(name) is None}

    @property
    def typed_results(self) -> Cells:
        return {} if self.report.stale else self.typed_in_place

    def results(self) -> dict[str, Any]:
        """Every result by its name, with what the user typed where the run has none."""
        return self._measured() | {name: cell.value for name, cell in self.typed_results.items()}

    def figures(self) -> dict[str, Any]:
        """What its run and stages measured, also if they are stale."""
        figures = {name: getattr(self.report, name) for name in FIGURES}
        return figures | {k: v for each in self.with_stages for k, v in each.metrics.items()}

    def sheet_cells(self) -> dict[str, Value | None]:
        """The results that write-back puts on the row's line, by name."""
        report = self.report
        if report.stale or report.status is Status.NEW:
            return dict.fromkeys(RESULTS) | {"status": STALE if report.stale else str(Status.NEW)}
        measured = self._measured()
        cells = {name: measured[name] for name in RESULTS}
        cells["gpu_hours"] = 0 if report.gpu_hours == 0 else report.gpu_hours
        if report.val_is_before_last_step and report.status is not Status.RUNNING:
            cells["val_step"] = report.val_step
        if report.ended_early:
            cells["ended_early"] = "yes"
        if report.imported:
            cells["imported"] = "yes"
        extras = self.metrics | self._halved() | self._of_stages()
        return cells | {
            k: int(v) if type(v) is float and v % 1 == 0 else v for k, v in extras.items()
        }

    def sheet_line(self) -> dict[str, Value | None]:
        """The results that the row's line shows after write-back: ours, and what stays as typed."""
        return self.sheet_cells() | {name: cell.value for name, cell in self.typed_in_place.items()}

    def origin(self, names: Collection[str] = ORIGIN_COLUMNS) -> dict[str, Any]:
        with_checkpoint = "checkpoint" in names and not self.stage
        found = self.shared.origins.of(self.run, with_checkpoint=with_checkpoint)
        found |= {"run_dir": self.report.run_dir, "log": self.report.log}
        return {name: found[name] for name in names}

    def as_json(self) -> dict[str, Any]:
        stages = {name: stage.as_json() for name, stage in self.stages.items()}
        texts = {name: text and str(text) for name, text in self.origin().items()}
        return asdict(self.report) | texts | {"stages": stages}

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
            **({} if report.stale else self.metrics | self._halved()),
            **({"imported": True} if report.imported else {}),
            **self._of_stages(),
        }

    def _halved(self) -> dict[str, int]:
        return {column_name(f"{name}_used"): n for name, n in self.report.halved.items()}

    def _of_stages(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, stage in self.stages.items():
            report = stage.report
            results[f"{name}_status"] = STALE if report.stale else str(report.status)
            results |= {} if report.stale else stage.metrics
        return results
