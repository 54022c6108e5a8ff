"""`python -m orchestrator.keeper HOME`: makes passes while the user is away."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.local_queue import Queue
from orchestrator.model.errors import SweepError
from orchestrator.model.state import State
from orchestrator.passes.run_pass import Pass, open_pass
from orchestrator.policy.keeper import work_remains
from orchestrator.store.lock import Busy
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

SLURM_PATIENCE = 8 * 60  # Within the keeper's time limit.
LOCAL_PASS_EVERY = 5.0
LOCAL_WRITE_EVERY = 30.0


def keep_slurm(paths: Paths) -> int:
    """One pass, or more until a successor is queued. On exit code 1 the job requeues itself."""
    deadline = time.monotonic() + SLURM_PATIENCE
    while True:
        current = _make_pass(paths, write=True)
        wanted = current.state.settings.keeper and work_remains(current.state, time.time())
        if current.keeping.in_place or not wanted:
            return 0
        if time.monotonic() > deadline:
            return 1
        time.sleep(min(15, current.state.settings.keeper_every))


def keep_local(paths: Paths, state: State) -> int:
    """Run the queue for as long as the keeper's file names this process."""
    queue = Queue(paths, state)
    written = time.monotonic()
    while True:
        began = time.monotonic()
        write = began - written > LOCAL_WRITE_EVERY
        written = began if write else written
        try:
            current = _make_pass(paths, write)
            if current.keeping.keeper.job_id != str(os.getpid()):
                return 0
            rest = 2 * (time.monotonic() - began)  # A large sheet must not keep a core busy.
            queue.reap()
            queue.dispatch(current.state)
            _await_news(paths, queue, rest)
        except (OSError, Busy) as error:
            _log(f"{error}; trying again")
            time.sleep(LOCAL_PASS_EVERY)


def _await_news(paths: Paths, queue: Queue, rest: float) -> None:
    began, written = time.monotonic(), paths.state.stat().st_mtime_ns
    while (waited := time.monotonic() - began) < max(rest, LOCAL_PASS_EVERY):
        time.sleep(0.05)
        if waited >= rest and (queue.reap() or paths.state.stat().st_mtime_ns != written):
            return


def _make_pass(paths: Paths, write: bool) -> Pass:
    if not paths.home.exists():
        raise SweepError(f"{paths.home} is gone.")
    with open_pass(paths, by_keeper=True) as current:
        current.act()
        current.write_back(always=write)
        current.finish()
    for message in current.errors + current.warnings:
        _log(message)
    return current


def _log(message: str) -> None:
    with suppress(OSError):  # The disk that is full may be the log's.
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, flush=True)


def main(home: str) -> int:
    paths = Paths(Path(home))
    try:
        state = load_state(paths)
        if state is None:
            return 0
        return keep_local(paths, state) if state.site.backend == "local" else keep_slurm(paths)
    except Busy as error:
        _log(str(error))
        return 1
    except SweepError as error:  # A damaged or newer state: no later keeper could do better.
        _log(str(error))
        return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
