"""The formats of a sweep's files, and which of them a state needs.

A state is written in the lowest format that holds all of it. So a sweep that uses nothing new stays
readable by older versions of sweep, and they refuse by its number one that they would damage.

To store something new, give it a default that is left out of the file, and add a test for its use
to `_USES`, under the first format that has not been released.
"""

import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from orchestrator.records.errors import InputError
from orchestrator.records.script import Script
from orchestrator.records.state import State

_USES: dict[int, list[Callable[[State], bool]]] = {
    2: [
        lambda state: state.settings.divergence != "rise",
        lambda state: any(run.trained_on is not None for run in state.runs.values()),
    ],
}
NEWEST = max(_USES)

# Where a script that was frozen before there was a marks file notes its failures, and where now.
_TO_THE_LOG = """trap 'echo "sweep: line $LINENO failed with $?: $BASH_COMMAND" >>"$SWEEP_LOG"'"""
_TO_THE_MARKS = (
    """trap 'sweep_said="sweep: line $LINENO failed with $?: $BASH_COMMAND";"""
    """ echo $(wc -c <"$SWEEP_LOG") "$sweep_said" >>"$SWEEP_MARKS"'"""
)


def format_of(state: State) -> int:
    needed = (number for number, uses in _USES.items() if any(use(state) for use in uses))
    return max(needed, default=1)


def refuse_if_newer(path: Path, error: Exception) -> None:
    """A file that has an unknown field or word is not damaged, and must not be written again."""
    if re.search("unknown field|Invalid enum value", str(error)):
        raise InputError(
            f"{path} holds something that this version of sweep does not know, and would lose: "
            f"{error}. Nothing was changed. Upgrade to a newer sweep."
        ) from None


def upgraded(script: Script) -> Script:
    """A script that an earlier version froze, as today's runner needs it."""
    return replace(script, text=script.text.replace(_TO_THE_LOG, _TO_THE_MARKS, 1))
