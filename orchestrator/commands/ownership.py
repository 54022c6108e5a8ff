"""Which stored sweep a sheet belongs to, and who may change it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.errors import InputError, spell_command
from orchestrator.model.formats import FORMAT
from orchestrator.model.settings import Settings
from orchestrator.model.site import Site
from orchestrator.model.state import State, Status
from orchestrator.store.lock import locked
from orchestrator.store.paths import Paths, home_of, own_folder
from orchestrator.store.permissions import user_name
from orchestrator.store.state_file import load_state, save_state

if TYPE_CHECKING:
    from orchestrator.passes.run_pass import Pass, Role

MOVED = Fault(Reason.ERROR, "its folder was moved; `sweep retry` gives it a script for the new one")


def new_state(paths: Paths, sheet: Path, site: Site) -> State:
    sweep_id, workdir = _new_id(), Path.cwd()
    return State(
        format=FORMAT,
        id=sweep_id,
        home=str(paths.home),
        sheet=paths.stored(sheet),
        owner=user_name(os.getuid()),
        uid=os.getuid(),
        python=sys.executable,
        workdir=paths.stored(workdir),
        logs=paths.stored(own_folder(workdir / "logs", paths.name, sweep_id)),
        site=site,
        settings=Settings(),
    )


def submitted_state(paths: Paths) -> State:
    """The stored state, for a command that has nothing to work on without one."""
    return _required(paths, load_state(paths))


def _required(paths: Paths, stored: State | None) -> State:
    if stored is None:
        raise InputError(f"{paths.name} has not been submitted yet.")
    return stored


def check_sheet(paths: Paths, state: State, sheet: Path) -> None:
    """One sweep has one sheet. A sheet saved in another format takes the place of the old."""
    known = paths.located(state.sheet)
    if known == sheet or not known.exists():
        return
    if known.stem == sheet.stem:
        cure = f"Rename {sheet.name} to start another, or remove {known.name} to go on with it."
    else:
        cure = f"Use that, or rename {sheet.name} and submit it with --new."
    raise InputError(f"The sweep {paths.name} belongs to {known}. {cure}")


def ours_to_change(
    paths: Paths, state: State, sheet: Path, site: Site | None = None, *, cancelling: bool = False
) -> State:
    """The state, with this folder as its home. It is refused if we could miss any of its jobs."""
    check_sheet(paths, state, sheet)
    if state.uid != os.getuid():
        raise InputError(
            f"{paths.name} belongs to {state.owner}, who alone can see all its jobs and change it. "
            f"To go on with it yourself: `{spell_command('submit', sheet.name, '--take-over')}`."
        )
    if site and (site.backend, site.name) != (state.site.backend, state.site.name) and state.active:
        raise InputError(
            f"{paths.name} has unfinished rows on {state.site.name} ({state.site.backend}), which "
            f"cannot be seen from {site.name} ({site.backend}). Let them end, or cancel them there."
        )
    if state.home != str(paths.home) and not _is_same_file(Path(state.home), paths.home):
        is_copy = Paths(Path(state.home)).state.exists()
        state = _copied(paths, state) if is_copy else _moved(paths, state, cancelling)
    if site and site.name == state.site.name:  # The cap is slow to read, and is renewed later.
        site = replace(site, max_jobs=state.site.max_jobs)
    return replace(state, sheet=paths.stored(sheet), site=site or state.site)


@contextmanager
def changing(paths: Paths, sheet: Path, role: Role | None = None) -> Iterator[Pass]:
    """Make a pass over the user's own sweep. The block runs after it observes, before it acts."""
    from orchestrator.passes.run_pass import Role, locked_sweep  # `status` need not load it.

    def ours(stored: State | None) -> State:
        state = _required(paths, stored)
        return ours_to_change(paths, state, sheet, cancelling=role is Role.CANCEL)

    if not os.access(paths.home, os.W_OK):  # Say whose sweep it is, and not that a lock failed.
        ours(load_state(paths))
    with locked_sweep(paths, role or Role.COMMAND) as sweep:
        yield sweep.begin(ours(sweep.stored))


def _moved(paths: Paths, state: State, cancelling: bool) -> State:
    """A moved sweep goes on, but not with the scripts that name its old place."""
    if any(run.job and not run.job.dismissed for run in state.runs.values()):
        if cancelling:
            return state
        raise InputError(
            f"{paths.name} was moved here from {Paths(Path(state.home)).base} while it had jobs. "
            "Move it back, or run `sweep cancel all` and then `sweep retry all`."
        )
    waiting = [run for run in state.runs.values() if run.status is Status.WAITING]
    state = state.with_runs(run.dismiss(Status.FAILED, MOVED) for run in waiting)
    return replace(state, home=str(paths.home))


def _copied(paths: Paths, state: State) -> State:
    """A copy becomes a new sweep. It is refused if it shares jobs or folders with the first."""
    folders = [state.logs, *(run.folder for run in state.runs.values())]
    if state.active or any(Path(folder).is_absolute() for folder in folders):
        raise InputError(
            f"This is a copy of {state.home}, whose jobs and folders are not its own. Work in the "
            f"original, or delete {paths.home} and submit with --new."
        )
    return replace(state, home=str(paths.home), id=_new_id())


def _new_id() -> str:
    return os.urandom(3).hex()


def continue_sweep(sheet: Path, old_sheet: Path) -> None:
    """Make a renamed or copied sheet the sheet of the old one's sweep."""
    paths, home = Paths.of_sheet(old_sheet), home_of(sheet)
    if home.resolve() != paths.home and load_state(Paths(home)):
        raise InputError(f"{sheet.name} has a sweep of its own, so it cannot continue another.")
    if load_state(paths) is None:
        raise InputError(f"{old_sheet} has no sweep to continue: there is no {paths.state}.")
    with locked(paths.lock) as lease:
        state = submitted_state(paths)
        state = ours_to_change(paths, state, paths.located(state.sheet))
        if home.resolve() != paths.home:
            shutil.rmtree(home / "lock", ignore_errors=True)  # Left by a submit that was refused.
            with suppress(FileNotFoundError):
                home.rmdir()
            home.parent.mkdir(exist_ok=True)
            home.symlink_to(os.path.relpath(paths.home, home.parent))
        save_state(paths, lease, replace(state, sheet=paths.stored(sheet)))


def _is_same_file(one: Path, other: Path) -> bool:
    return one.exists() and one.samefile(other)
