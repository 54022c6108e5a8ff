"""Where a result came from: its code, times and paths.

Some of these read the disk, so none is worked out until it is asked for.
"""

import operator
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path

from msgspec import DecodeError

from orchestrator.model.script import BranchPoint
from orchestrator.model.state import ENDED, Run, State, Status, run_id
from orchestrator.store.attempts import load_script
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths


def _by_time(compare: Callable[[datetime, datetime], bool]) -> Callable[[str, str], bool]:
    def compared(one: str, other: str) -> bool:
        return compare(*(_parsed(each) for each in (one, other)))

    return compared


def _parsed(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (TypeError, ValueError):
        raise ValueError(f"{text!r} is no time. Write it like '2026-03-01 18:00'") from None


class Moment(str):
    """A local time, as `2026-03-01 18:00:05`. It is ordered by time against any ISO spelling."""

    __lt__, __le__ = _by_time(operator.lt), _by_time(operator.le)
    __gt__, __ge__ = _by_time(operator.gt), _by_time(operator.ge)

    @classmethod
    def of(cls, timestamp: float) -> "Moment":
        return cls(datetime.fromtimestamp(timestamp).isoformat(" ", "seconds"))


class Origins:
    def __init__(self, paths: Paths, state: State | None) -> None:
        self._paths, self._state = paths, state

    def of(self, run: Run | None, *, with_checkpoint: bool = True) -> dict[str, str | None]:
        if run is None or run.imported or self._state is None:
            return dict.fromkeys(("code", "started", "ended", "checkpoint", "run_id"))
        attempts = run.attempts
        return {
            "code": self.code(run),
            "started": Moment.of(attempts[0].started) if attempts else None,
            "ended": Moment.of(attempts[-1].updated) if attempts and run.status in ENDED else None,
            "checkpoint": self._checkpoint(run) if attempts and with_checkpoint else None,
            "run_id": run_id(self._state.id, run.key),
        }

    def code(self, run: Run) -> str | None:
        """Each version that the run trained with, or else the one that it starts with."""
        trained = [each for each in run.attempts if each.progressed] or run.attempts[-1:]
        if run.code and not any(each.progressed for each in trained) and run.status not in ENDED:
            is_running = run.status is Status.RUNNING and trained and trained[0].code
            return trained[0].code if is_running else run.code.version
        versions = [each.code or self._version_at_submit(run) for each in trained]
        return ",".join(dict.fromkeys(filter(None, versions))) or None

    def has_decayed(self, run: Run) -> bool:
        """Whether its template gave it a rate that decays."""
        saves = load_script(self._paths, run.script).saves
        return saves is not None and saves.cooled

    def _version_at_submit(self, run: Run) -> str | None:
        with suppress(OSError, DecodeError):
            if commit := load_script(self._paths, run.script).commit:
                return commit
        return None

    def _checkpoint(self, run: Run) -> str | None:
        """The last whole checkpoint in the run's save folder, or in a folder just below that."""
        from orchestrator.frameworks.checkpoints import LAYOUTS

        found: dict[int, Path] = {}
        with suppress(OSError, DecodeError):
            saves = load_script(self._paths, run.script).saves
            top = self._paths.located(saves.folder if saves and saves.folder else run.folder)
            below = (top / name for name in names_in(top) if not LAYOUTS.of(name))
            for folder in (*filter(os.path.isdir, below), top):
                found |= LAYOUTS.find_whole(folder)
            if run.status is Status.DONE and (point := self._named_by_branches.get(run.key)):
                found |= LAYOUTS.find_whole(top, point.name, point.step or point.pinned or 0)
        return str(found[max(found)]) if found else None

    @cached_property
    def _named_by_branches(self) -> dict[str, BranchPoint]:
        runs = self._state.runs.values() if self._state else ()
        return {run.awaits[0]: run.branch for run in runs if run.branch and run.branch.name}


def brief_versions(code: str) -> str:
    """The versions, with each commit cut to the length that people read."""
    return re.sub(r"\b([0-9a-f]{10})[0-9a-f]{30,}", r"\1", code).replace(",", ", ")
