"""What agents tell the runner, in lines that they append to a file.

Marks are kept out of the log, so that a trainer which prints an old log cannot trigger one. Agents
import this module on every node, so it imports next to nothing.
"""

import os
from contextlib import suppress

VARIABLE = "SWEEP_MARKS"  # Holds the path of the marks file.
STARTED = "started"  # An agent is starting the script.
# `guards/sbatch` reads the next two.
WARNED = "warned"  # The script is about to be told to stop.
STOPPED = "stopped"  # The script was told to stop.
TRAPPED = "trapped"  # The script's shell took the signal that it asked for, and passes it on.
EXITED = "exited"  # The script failed on one node.
LEFTOVER = "leftover"  # Followed by the log's length when the script exited, and a command.

# The script's shells write their events to this file on the node, and the agent passes them on.
EVENTS_VARIABLE = "SWEEP_EVENTS"
_MOST_EVENTS = 1 << 16  # Only this many bytes at the end of that file are passed on.


def leave(mark: str) -> None:
    _append(f"{mark}\n".encode(errors="replace"))


def pass_on_events() -> None:
    with suppress(OSError), open(os.environ[EVENTS_VARIABLE], "rb") as file:  # noqa: PTH123
        if file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_EVENTS)):
            file.readline()
        _append(file.read())


def _append(lines: bytes) -> None:
    with suppress(OSError), open(os.environ[VARIABLE], "ab") as file:  # noqa: PTH123 (slow import)
        file.write(lines)
