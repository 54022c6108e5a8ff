"""Reading and writing `state.json` and the keeper's file."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orchestrator.model.errors import SweepError
from orchestrator.model.formats import FORMAT
from orchestrator.model.secrets import masked
from orchestrator.model.state import Keeper, State
from orchestrator.store.files import create_file, names_in, replace_file
from orchestrator.store.formats import decode
from orchestrator.store.lock import Lease
from orchestrator.store.paths import Paths, sources_of
from orchestrator.store.readers import OWNER, readers_of


def load_state(paths: Paths) -> State | None:
    """The state, or None for a sweep that was never submitted."""
    try:
        content = paths.state.read_bytes()
    except FileNotFoundError:
        if names_in(paths.tickets):
            raise _damaged(paths, "it is missing, though jobs were submitted") from None
        return None
    try:
        state = _decoded(content, paths.state)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(paths, str(error)) from None
    if state.format < FORMAT:
        return replace(state, upgraded_at=paths.state.stat().st_mtime)
    return state


@lru_cache(maxsize=1)  # A keeper or a command reads the state, and then again under the lock.
def _decoded(content: bytes, path: Path) -> State:
    return decode(content, State, path)


def save_state(paths: Paths, lease: Lease, state: State) -> None:
    """Replace the state, unless another process has taken over the lock that `lease` stands for."""
    if (notify := state.settings.notify) and masked(notify) != notify:
        replace_file(paths.notify, notify.encode(), OWNER)
        state = replace(state, settings=replace(state.settings, notify=masked(notify)))
    content = msgspec.json.encode(replace(state, format=FORMAT))
    lease.confirm()
    if state.format < FORMAT and not (kept := paths.old_state(state.format)).exists():
        create_file(kept, paths.state.read_bytes(), OWNER)  # Its secrets were not masked.
    previous = paths.state.with_suffix(".previous")
    with suppress(OSError):  # The spare copy must never keep the state from being saved.
        previous.unlink(missing_ok=True)
        os.link(paths.state, previous)
    sheet = paths.located(state.sheet)
    # A sheet that is missing, as while it is being saved, must not open the state to others.
    sources = sources_of(sheet) if sheet.exists() else (paths.state,)
    replace_file(paths.state, content, readers_of(*sources))


def notify_command(paths: Paths, stored: str) -> str:
    """The command with its secret, such as a webhook's address, which the state has masked."""
    whole = paths.notify.read_bytes().decode() if paths.notify.exists() else stored
    return whole if masked(whole) == stored else stored


def _damaged(paths: Paths, cause: str) -> SweepError:
    return SweepError(
        f"{paths.state} is damaged: {cause}. Nothing was changed.\n"
        "Restore it from a backup, or from state.previous beside it, which is one write older."
    )


def load_keeper(paths: Paths) -> Keeper:
    try:
        return msgspec.json.decode(paths.keeper.read_bytes(), type=Keeper)
    except (FileNotFoundError, msgspec.DecodeError):  # The next pass writes it anew.
        return Keeper()


def save_keeper(paths: Paths, keeper: Keeper) -> None:
    replace_file(paths.keeper, msgspec.json.encode(keeper))


def was_woken(paths: Paths, keeper_id: str) -> bool:
    """Whether a runner has already brought this keeper forward."""
    return paths.keeper_woken.exists() and paths.keeper_woken.read_text() == keeper_id


def mark_woken(paths: Paths, keeper_id: str) -> None:
    replace_file(paths.keeper_woken, keeper_id.encode())
