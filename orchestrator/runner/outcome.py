"""From an attempt's log, marks and run folder to its progress and the evidence for its verdict.

The runner comes here as the attempt goes on, and `--reparse` long after, so they cannot disagree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.frameworks.huggingface.trainer_state import with_trainer_state
from orchestrator.frameworks.logs import ErrorReader, LogReader
from orchestrator.model.attempt import Attempt, Fault, Progress, Reason, carried_on, latest_progress
from orchestrator.model.script import Script
from orchestrator.model.settings import Settings
from orchestrator.model.state import Task
from orchestrator.policy.failed_commands import ShellReport
from orchestrator.policy.starts import Start, start_of, wrong_start
from orchestrator.policy.targets import Goal, with_tracked_step
from orchestrator.policy.verdict import Evidence, may_have_ended_early
from orchestrator.runner.events import events_in, leftovers_in
from orchestrator.runner.watcher import Watcher
from orchestrator.store.attempts import AttemptFiles, read_tracked_step
from orchestrator.store.files import replace_file
from orchestrator.trainer_logs.progress import OnLoss

if TYPE_CHECKING:
    from orchestrator.trainer_logs.metric_files import MetricFiles, Span
    from orchestrator.trainer_logs.series import Spool

_MEMORY_KILL = Fault(Reason.OUT_OF_MEMORY, "the kernel killed a process, as the job's mem ran out")


class Ending(Struct, frozen=True):
    """What is known of an attempt's end, beyond what it wrote."""

    exit_code: int
    time: float
    stop: Fault | None = None  # Why the script was told to stop, if it was.
    cut_off: bool = False
    memory_kill: bool = False  # The kernel killed one of the job's processes for its memory.
    next_start: float = math.inf  # When the next attempt began, if there has been one.


class Sources(Struct, frozen=True):
    """All that one attempt is read from."""

    task: Task
    attempt: Attempt
    earlier: Sequence[Attempt]
    settings: Settings
    files: AttemptFiles
    log: Path
    run_dir: Path

    @property
    def earlier_progress(self) -> Progress | None:
        return latest_progress(self.earlier) if self.earlier else None

    def start(self, script: Script) -> Start | None:
        return None if self.task.stage else start_of(script, self.task.branch, self.earlier)

    def metric_files(
        self, *, keeps_losses: bool = False, spool: Spool | None = None
    ) -> MetricFiles | None:
        if self.task.stage or not self.settings.metric_files:
            return None
        from orchestrator.trainer_logs.metric_files import MetricFiles

        earlier, since = self.earlier_progress, self.attempt.started
        number = self.attempt.number if keeps_losses else None
        return MetricFiles(self.run_dir, self.settings, earlier, since, attempt=number, spool=spool)

    def watcher(
        self,
        metric_files: MetricFiles | None,
        length: int | None = None,
        on_loss: OnLoss | None = None,
    ) -> Watcher:
        settings = self.settings
        kind = ErrorReader if self.task.stage else LogReader
        reader = kind(settings.patterns, self.earlier_progress, on_loss, settings.divergence)
        return Watcher(self.log, self._file("marks"), reader, metric_files, length)

    def save_spans(self, metric_files: MetricFiles | None) -> None:
        """Note which text is this attempt's, since a later one may append to the same file."""
        if metric_files and (spans := metric_files.spans):
            with suppress(OSError):
                replace_file(self._file("spans"), msgspec.json.encode(spans), durable=False)

    def saved_spans(self) -> dict[str, Span]:
        with suppress(OSError, msgspec.DecodeError):
            content = self._file("spans").read_bytes()
            return msgspec.json.decode(content, type=dict[str, tuple[int, int, int]])
        return {}

    def outcome(
        self, watcher: Watcher, script: Script, ending: Ending
    ) -> tuple[Progress, Evidence]:
        """The attempt's own progress, and the facts for its verdict. The watcher is closed."""
        if ending.exit_code == 0 and not (ending.stop or ending.cut_off):
            watcher.reader.exited_cleanly()
        earlier = latest_progress(self.earlier)
        began = [*self.earlier, self.attempt][0].started
        if self.task.stage:
            progress, missing = self._scores(script)
        else:
            point, times = self.task.branch, (began, ending.time, ending.next_start)
            inherited, missing = point.pinned if point and point.into else None, None
            progress = with_trainer_state(
                watcher.progress, self.run_dir, earlier, *times, inherited
            )
        tracked = read_tracked_step(script.target)
        progress = with_tracked_step(progress, script.target, tracked)
        each_progress = [*(each.progress for each in self.earlier), progress]
        goal = Goal(
            target=script.target,
            tracked_step=tracked,
            last_step=script.configured_last_step,
            unlogged_steps=max(map(_unlogged_steps, each_progress)),
            counts_from_zero=any(each.first_step == 0 for each in each_progress),
            results=script.results,
            unread_results=missing,
        )
        logged = self._without_script_path(watcher.fault)
        if ending.memory_kill and not (logged and logged.reason is Reason.OUT_OF_MEMORY):
            logged = _MEMORY_KILL
        shells = ShellReport(events_in(watcher.marks), watcher.reader.advanced_at)
        leftovers, standing = leftovers_in(watcher.marks), watcher.reader.standing_error
        # An error after the script's exit came from a process that the agent ended.
        is_ours = any(each.offset <= ((standing and standing.offset) or 0) for each in leftovers)
        if standing and (is_ours or shells.forgives(standing)):
            standing = None
        evidence = Evidence(
            exit_code=ending.exit_code,
            progress=carried_on(earlier, progress),
            goal=goal,
            stepped=progress.first_step is not None,
            wrong_start=wrong_start(progress, self.start(script), ended=True),
            stop=ending.stop,
            cut_off=ending.cut_off,
            logged=logged,
            standing_error=_MEMORY_KILL if ending.memory_kill else standing,
            failed_training=shells.failed_training,
            failed_program=shells.failed_program,
            work_left=shells.work_cut_short(leftovers),
        )
        if self.settings.may_end_early and may_have_ended_early(evidence, progress):
            progress = replace(progress, ended_early="may_end_early")
        return progress, replace(evidence, progress=carried_on(earlier, progress))

    def _scores(self, script: Script) -> tuple[Progress, Fault | None]:
        """A stage's numbers, and its fault if the files that it names do not give them.

        Attempts that continue one another add to the same scores, but a retry starts from none.
        """
        from orchestrator.store.paths import attempt_log
        from orchestrator.trainer_logs import scores
        from orchestrator.trainer_logs.score_files import note_files, written_since_retry

        retried_after = min(self.task.forgiven, len(self.earlier))
        counted = [*self.earlier[retried_after:], self.attempt]
        problem = None
        if script.results is None:
            logs = (attempt_log(self.log.parent, self.task.key, each.number) for each in counted)
            found = scores.scores_in_log(*logs)
        else:
            files = scores.score_files(self.run_dir, script.results)
            if not self.attempt.ended:  # `--reparse` would note what later attempts wrote.
                note_files(self._file("scored"), self.run_dir, files)
            if retried_after:
                note = self.files.file(self.earlier[retried_after - 1].number, "scored")
                scripts = [self.files.file(each.number, "sh") for each in counted]
                files = written_since_retry(files, self.run_dir, note, scripts)
            found = scores.scores_in(self.run_dir, files)
            if large := scores.too_large(files):
                problem = (
                    f"exited 0, but {large.name} is too large to read, at over "
                    f"{scores.MOST_BYTES >> 20} MB. Write the scores to a file of their own, "
                    "and name only that in results"
                )
            elif not found:
                problem = f"exited 0, and left no numbers in {script.results}"
                if retried_after:
                    problem += ". Files from before the retry do not count"
        cleared = tuple(name for name in latest_progress(self.earlier).metrics if name not in found)
        fault = Fault(Reason.ERROR, problem) if problem else None
        return Progress(metrics=found, cleared=cleared), fault

    def _without_script_path(self, fault: Fault | None) -> Fault | None:
        """Bash puts the script's long path before its own errors."""
        prefix = f"{self._file('sh')}: "
        return replace(fault, message=fault.message.removeprefix(prefix)) if fault else None

    def _file(self, suffix: str) -> Path:
        return self.files.file(self.attempt.number, suffix)


def _unlogged_steps(progress: Progress) -> int:
    """The most steps that a trainer which logs like this may take after a report, with no other."""
    return max(progress.first_gaps or [progress.first_step or 1]) - 1
