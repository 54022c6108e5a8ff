"""`python -m orchestrator.keeper HOME [RUN]`: makes passes while the user is away.

Without RUN it is the keeper. With RUN it is one pass for that run's job, which is ending or has
pinned a checkpoint.
"""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from orchestrator.backends.choice import scheduler_of
from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.state import State
from orchestrator.passes.run_pass import Pass, Role, run_pass
from orchestrator.policy.attempts import only_reports
from orchestrator.policy.keeper import is_wanted
from orchestrator.store.allocations import AllocationRecord, save_allocation
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.files import names_in
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

if TYPE_CHECKING:
    from orchestrator.backends.api import OwnWorker

PASS_EVERY = 5.0  # Seconds, for a keeper that stays on.
WRITE_EVERY = 30.0
GOOGLE_PATIENCE = 5.0
PATIENCE = 6 * 3600  # For how long such a keeper bears with passes that fail.
_PACKAGE = Path(__file__).parent


def keep(paths: Paths) -> int:
    """On exit code 1 a keeper's job requeues itself."""
    _serve_crowded_out(paths)
    state = _load(paths)
    if worker := (scheduler := scheduler_of(paths, state)).own_worker():
        return keep_running(paths, worker)
    began = time.time()
    made = _make_pass(paths, Role.KEEPER, write=True)
    _publish(paths, made.state)
    if gpus := scheduler.own_gpus():  # A site that gives whole nodes bills them to a keeper too.
        record = AllocationRecord(gpus, began, time.time(), ended=True)
        save_allocation(paths, f"keeper-{os.urandom(4).hex()}", record)
    return int(is_wanted(made.state, time.time()) and not made.keeper.is_queued)


def pass_for_job(paths: Paths, run_key: str) -> int:
    """The job has left a request, on which others that end meanwhile rely."""
    if any(map(only_reports, AttemptFiles(paths, run_key).read()[-1:])):
        _make_pass(paths, Role.REPORT)
    else:
        _serve_crowded_out(paths)
        state = _make_pass(paths, Role.JOB).state
        if not state.active:  # Only the last job keeps its GPUs waiting for the network.
            _publish(paths, state)
    return 0


def keep_running(paths: Paths, worker: OwnWorker) -> int:
    """Run the queue for as long as the keeper's file names this process."""
    gc.set_threshold(10_000)  # This process lives long, and each write-back leaves some garbage.
    written = succeeded = time.monotonic()
    installed = _installation()
    while (began := time.monotonic()) < succeeded + PATIENCE and paths.home.exists():
        write = began - written > WRITE_EVERY
        written = began if write else written
        try:
            if _installation() != installed:
                _start_again()
            made = _make_pass(paths, Role.KEEPER, write)
            if made.keeper.record.job_id != worker.keeper_id:
                _publish(paths, made.state)
                break
            succeeded = time.monotonic()
            worker.reap()
            worker.dispatch(made.state)
            if write:
                _publish(paths, made.state)
            rest = 2 * (succeeded - began)  # It must not keep a core busy.
            _await_news(paths, worker, rest)
        except InputError:
            raise
        except (OSError, SweepError) as error:
            _log(f"{error}; trying again")
            time.sleep(PASS_EVERY)
        except Exception:  # A module that is imported late may be missing, or of another version.
            if _installation() == installed:
                raise
    return 0


def _installation() -> set[tuple[str, int]]:
    """The package's files with their dates, which an upgrade changes."""
    with suppress(OSError):
        return {(str(file), file.stat().st_mtime_ns) for file in _PACKAGE.rglob("*.py")}
    return set()


def _start_again() -> NoReturn:
    """Become a keeper of the new package, with the same process id, once that package is whole."""
    trial = [sys.executable, "-P", "-c", "import orchestrator.keeper"]
    before = _installation()
    time.sleep(1)
    if _installation() != before or subprocess.run(trial, capture_output=True).returncode:
        raise SweepError("sweep is being installed anew")
    _log("sweep was installed anew, so the keeper starts again")
    os.execv(sys.executable, sys.orig_argv)


def _await_news(paths: Paths, worker: OwnWorker, rest: float) -> None:
    began, written = time.monotonic(), paths.state.stat().st_mtime_ns
    while (waited := time.monotonic() - began) < max(rest, PASS_EVERY):
        time.sleep(0.05)
        if waited >= rest and (worker.reap() or paths.state.stat().st_mtime_ns != written):
            return


def _serve_crowded_out(paths: Paths) -> None:
    """Make a pass for each sweep that asked for one. It goes first, to get a place that is free."""
    for name in names_in(paths.crowded_out):
        with suppress(OSError, SweepError):
            other = Paths((paths.crowded_out / name).readlink())
            (paths.crowded_out / name).unlink()  # Its pass asks again if it still finds no place.
            if other.state.exists():
                _make_pass(other, Role.JOB)


def _publish(paths: Paths, state: State) -> None:
    """Bring a Google Sheet up to date, if the sheet mirrors one and this machine can."""
    if not paths.google.exists():
        return
    try:
        from orchestrator.mirror.google import GoogleSheet

        link = GoogleSheet(paths.located(state.sheet), patience=GOOGLE_PATIENCE)
        if link.is_behind and link.api.credentials:
            link.sync()
    except (OSError, SweepError) as error:
        _log(f"Google Sheets is behind: {error}")


def _end_if_shut_out(paths: Paths) -> None:
    """A new owner's umask may keep a former one from reading who has the sweep now."""
    is_closed = not os.access(paths.state, os.R_OK) and os.access(paths.state, os.F_OK)
    if is_closed and paths.state.stat().st_uid != os.getuid():
        raise InputError(f"{paths.name} was taken over by another user, whose keeper goes on.")


def _load(paths: Paths) -> State:
    _end_if_shut_out(paths)
    state = load_state(paths)
    if state is None:
        raise InputError(f"There is no sweep in {paths.home}.")
    return state


def _make_pass(paths: Paths, role: Role, write: bool = False) -> Pass:
    _end_if_shut_out(paths)
    made = run_pass(paths, role, write=write)
    for message in made.errors + made.warnings:
        _log(message)
    return made


def _log(message: str) -> None:
    with suppress(OSError):  # The disk that is full may be the log's.
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, flush=True)


def main(home: str, run_key: str | None = None) -> int:
    paths = Paths(Path(home))
    try:
        return pass_for_job(paths, run_key) if run_key else keep(paths)
    except (SweepError, OSError) as error:
        _log(str(error))
        # No later keeper could read a newer state. But a damaged one may be a passing fault.
        return int(not isinstance(error, InputError))


if __name__ == "__main__":
    gc.set_threshold(200_000)  # One pass makes many small objects, and hardly any garbage.
    code = main(*sys.argv[1:])
    gc.freeze()  # Or Python would search them all once more as it exits.
    sys.exit(code)
