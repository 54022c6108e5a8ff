"""Reading and writing `state.json` and the keeper's file."""

import os
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from orchestrator.records.errors import InputError, SweepError
from orchestrator.records.state import Keeper, State
from orchestrator.store.files import names_in, replace_file
from orchestrator.store.formats import NEWEST, format_of, refuse_if_newer
from orchestrator.store.paths import Paths


class _Header(msgspec.Struct):
    format: int


def load_state(paths: Paths) -> State | None:
    """The state, or None for a sweep that was never submitted."""
    try:
        content = paths.state.read_bytes()
    except FileNotFoundError:
        if names_in(paths.tickets):
            raise _damaged(paths, "it is missing, though jobs were submitted") from None
        return None
    try:
        version = msgspec.json.decode(content, type=_Header).format
        if version > NEWEST:
            raise InputError(
                f"{paths.state} has format {version}, and this version of sweep reads up to "
                f"format {NEWEST}. Upgrade to a newer sweep."
            )
        return msgspec.json.decode(content, type=State)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        refuse_if_newer(paths.state, error)
        raise _damaged(paths, str(error)) from None


def save_state(paths: Paths, state: State) -> None:
    """Replace the state. The caller holds the lock."""
    content = msgspec.json.encode(replace(state, format=format_of(state)))
    previous = paths.state.with_suffix(".previous")
    with suppress(OSError):  # The spare copy must never keep the state from being saved.
        previous.unlink(missing_ok=True)
        os.link(paths.state, previous)
    replace_file(paths.state, content)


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
