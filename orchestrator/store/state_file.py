"""Reading and writing `state.json` and the keeper's file.

A state is written in the lowest format that holds all of it. So a sweep that uses nothing new stays
readable by older versions of sweep, and they refuse by its number one that they would damage.

To store something new, give it a default that is left out of the file, and add a test for its use
to `_USES`, under the first format that has not been released.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.holds import Hold
from orchestrator.model.script import Script
from orchestrator.model.state import Keeper, State
from orchestrator.store.files import names_in, replace_file
from orchestrator.store.lock import Lease
from orchestrator.store.paths import Paths

# For each format after the first, the tests of whether a state uses something that needs it.
_USES: dict[int, list[Callable[[State], bool]]] = {
    2: [
        lambda state: state.settings.divergence != "rise",
        lambda state: bool(state.settings.metric_files) or state.settings.may_end_early,
        lambda state: any(
            attempt.progress.ended_early for run in state.runs.values() for attempt in run.attempts
        ),
        lambda state: any(run.resources.signal for run in state.runs.values()),
        lambda state: any(run.contest or run.beaten_by is not None for run in state.runs.values()),
        lambda state: bool(state.pause and (state.pause.by or state.pause.resumed)),
        lambda state: any(job.outdated or job.saves_until for job in state.jobs),
        lambda state: any(
            run.awaits or run.pause or run.halving or run.imported or run.order is not None
            for run in state.runs.values()
        ),
        lambda state: any(run.trained_on is not None or run.cleaned for run in state.runs.values()),
    ],
}
NEWEST = max(_USES)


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
        return msgspec.json.decode(content, type=State, dec_hook=lambda _, s: Hold.from_words(s))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        refuse_if_newer(paths.state, error)
        raise _damaged(paths, str(error)) from None


def save_state(paths: Paths, lease: Lease, state: State) -> None:
    """Replace the state, unless another process has taken over the lock that `lease` stands for."""
    content = msgspec.json.encode(replace(state, format=format_of(state)), enc_hook=str)
    lease.confirm()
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


# Scripts frozen by older versions report a failed command in the log. The runner reads such
# reports from the marks file only, so `upgraded` swaps the first trap for the second.
_TO_THE_LOG = """trap 'echo "sweep: line $LINENO failed with $?: $BASH_COMMAND" >>"$SWEEP_LOG"'"""
_TO_THE_MARKS = (
    """trap 'sweep_said="sweep: line $LINENO failed with $?: $BASH_COMMAND";"""
    """ echo $(wc -c <"$SWEEP_LOG") "$sweep_said" >>"$SWEEP_MARKS"'"""
)


def format_of(state: State) -> int:
    needed = (number for number, uses in _USES.items() if any(use(state) for use in uses))
    return max(needed, default=1)


def refuse_if_newer(path: Path, error: Exception) -> None:
    """Raise if decoding met an unknown field or value: a newer version of sweep wrote the file."""
    if re.search("unknown field|Invalid enum value", str(error)):
        raise InputError(
            f"{path} holds something that this version of sweep does not know, and would lose: "
            f"{error}. Nothing was changed. Upgrade to a newer sweep."
        ) from None


def upgraded(script: Script) -> Script:
    """A script that an earlier version froze, as today's runner needs it."""
    return replace(script, text=script.text.replace(_TO_THE_LOG, _TO_THE_MARKS, 1))
