"""`tail`: finding a row's logs and following them. It reads neither the sheet nor the backend."""

import codecs
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.model.errors import InputError, nearest
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import count, name_rows
from orchestrator.policy.attempts import after
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.paths import Paths, attempt_log, job_log
from orchestrator.store.state_file import load_state
from orchestrator.trainer_logs.tail import last_lines

POLL = 0.3


class RowLogs:
    """The logs of the latest run of a row, or of one of its stages."""

    def __init__(self, paths: Paths, idx: int, stage: str = "") -> None:
        self._paths, self._idx, self._stage = paths, idx, stage
        self._read_at = 0
        self._state: State | None = None
        self._run: Run | None = None
        self._refresh()
        state = self._state
        known = state and {*state.unstarted, *(run.idx for run in state.runs.values())}
        if known and idx not in known:
            raise InputError(f"There is no row {idx}. {paths.name} has {name_rows(known)}.")
        if stage and self._state and not self._run:
            stages = {run.stage for run in self._state.runs.values() if run.idx == idx} - {""}
            cure = nearest(stage, stages, "stage")
            raise InputError(f"Row {idx} has no stage {stage!r} that was submitted. {cure}")

    def path(self, attempt: int | None = None) -> Path | None:
        """None if the row has no log yet."""
        if self._state is None or self._run is None:
            return None
        logs, run = self._paths.located(self._state.logs), self._run
        last = AttemptFiles(self._paths, run.key).last_number()
        if attempt is not None and last and not 1 <= attempt <= last:
            raise InputError(f"Row {self._idx} has had {count(last, 'attempt')}.")
        candidates = [
            attempt_log(logs, run.key, n) for n in ([attempt] if attempt else [last, last - 1])
        ]
        if not last and run.job_id:
            candidates.append(job_log(logs, run.job_id))
        return next((path for path in candidates if path.exists()), None)

    def last(self, lines: int, attempt: int | None = None) -> str:
        path = self.path(attempt)
        return "".join(f"{line}\n" for line in last_lines(path, lines)[0]) if path else ""

    def why_none(self) -> str:
        run = self._run
        if run is None:
            return "no log yet, since it has not been submitted"
        if run.attempts:
            return "its log file has been removed"
        if run.status in ENDED:
            return f"no log, since it never started ({run.status})"
        return "no log yet, since it has not started"

    def follow(self, lines: int, attempt: int | None = None) -> Iterator[str]:
        """The end of the log, then all that comes, attempt after attempt, until the row ends."""
        path, offset = self.path(attempt), 0
        if path:
            last, offset = last_lines(path, lines)
            yield "".join(f"{line}\n" for line in last)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while True:
            ended, following = self._has_ended(), self._next_log(path)
            if path and path.exists():
                with path.open("rb") as file:
                    file.seek(offset)
                    while chunk := file.read(1 << 16):
                        yield decoder.decode(chunk)
                    offset = file.tell()
            if following:
                path, offset = following, 0
            elif ended:
                return
            else:
                time.sleep(POLL)

    def _next_log(self, path: Path | None) -> Path | None:
        if self._state is None or self._run is None:
            return None
        logs, key = self._paths.located(self._state.logs), self._run.key
        numbers = range(1, AttemptFiles(self._paths, key).last_number() + 1)
        all_logs = [attempt_log(logs, key, number) for number in numbers]
        later = all_logs[all_logs.index(path) + 1 :] if path in all_logs else all_logs
        return next((log for log in later if log.exists()), None)

    def _has_ended(self) -> bool:
        self._refresh()
        run = self._run
        if self._state is None or run is None:
            return True
        if run.job is None:
            return not run.active
        # The runner's own outcome is there before any pass has recorded it.
        attempts = AttemptFiles(self._paths, run.key).read()[run.forgiven :]
        if not attempts or not attempts[-1].ended or attempts[-1].token != run.job.token:
            return False
        return after(attempts, self._state.settings.retry)[0] in (Status.DONE, Status.FAILED)

    def _refresh(self) -> None:
        written = self._paths.state.stat().st_mtime_ns if self._paths.state.exists() else -1
        if written != self._read_at:
            self._read_at, self._state = written, load_state(self._paths)
            runs = self._state.runs.values() if self._state else ()
            mine = [run for run in runs if (run.idx, run.stage) == (self._idx, self._stage)]
            # A run that waits behind another has nothing to show yet.
            self._run = next((run for run in mine if run.job), mine[-1] if mine else None)
