"""`python -m orchestrator.keeper HOME`: makes passes while the user is away."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.backends.interface import backend_of
from orchestrator.model.errors import SweepError
from orchestrator.passes.run_pass import Change, Pass, Role, run_pass
from orchestrator.policy.keeper import is_wanted
from orchestrator.store.lock import Busy
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

if TYPE_CHECKING:
    from orchestrator.backends.local_queue import Queue

PATIENCE = 8 * 60  # Seconds to go on trying to queue a successor, within the job's time limit.
PASS_EVERY = 5.0
WRITE_EVERY = 30.0


def keep_once(paths: Paths) -> int:
    """One pass, or more until a successor is queued. On exit code 1 the job requeues itself."""
    deadline = time.monotonic() + PATIENCE
    while True:
        made = _make_pass(paths, write=True)
        if made.keeper.is_queued or not is_wanted(made.state, time.time()):
            return 0
        if time.monotonic() > deadline:
            return 1
        time.sleep(min(15, made.state.settings.keeper_every))


def keep_running(paths: Paths, queue: Queue) -> int:
    """Run the queue for as long as the keeper's file names this process."""
    written = time.monotonic()
    while True:
        began = time.monotonic()
        write = began - written > WRITE_EVERY
        written = began if write else written
        try:
            made = _make_pass(paths, write)
            if made.keeper.record.job_id != str(os.getpid()):
                return 0
            rest = 2 * (time.monotonic() - began)  # A large sheet must not keep a core busy.
            queue.reap()
            queue.dispatch(made.state)
            _await_news(paths, queue, rest)
        except (OSError, Busy) as error:
            _log(f"{error}; trying again")
            time.sleep(PASS_EVERY)


def _await_news(paths: Paths, queue: Queue, rest: float) -> None:
    began, written = time.monotonic(), paths.state.stat().st_mtime_ns
    while (waited := time.monotonic() - began) < max(rest, PASS_EVERY):
        time.sleep(0.05)
        if waited >= rest and (queue.reap() or paths.state.stat().st_mtime_ns != written):
            return


def _make_pass(paths: Paths, write: bool) -> Pass:
    if not paths.home.exists():
        raise SweepError(f"{paths.home} is gone.")
    made = run_pass(paths, (lambda seen: Change(seen.state)) if write else None, role=Role.KEEPER)
    for message in made.errors + made.warnings:
        _log(message)
    return made


def _log(message: str) -> None:
    with suppress(OSError):  # The disk that is full may be the log's.
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, flush=True)


def main(home: str) -> int:
    paths = Paths(Path(home))
    try:
        state = load_state(paths)
        if state is None:
            return 0
        queue = backend_of(paths, state).own_queue()
        return keep_running(paths, queue) if queue else keep_once(paths)
    except Busy as error:
        _log(str(error))
        return 1
    except SweepError as error:  # A damaged or newer state: no later keeper could do better.
        _log(str(error))
        return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
