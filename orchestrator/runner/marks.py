"""What agents and a script's shell tell the runner, in lines that they append to a file.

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

# A failed command: the log's length at that moment, then the command and its exit code. The line
# is 0 where the command is not in the script itself. `templates/_preamble.sh.j2` writes it too.
FAILED = r"(?P<offset>\d+) sweep: line (?P<line>\d+) failed with (?P<code>\d+): (?P<command>.*)"

# A bare `wait` returns 0 whatever became of the jobs. This stand-in also marks each failure.
# Bash drops a job that has ended from `jobs`, so the latest is also asked for by its process id.
# A job that the script itself ended, with SIGHUP, SIGINT, SIGPIPE or SIGTERM, has not failed.
_WAIT = r"""() {
    if (($#)); then builtin wait "$@"; return; fi
    local job code
    for job in $(jobs -p) $(kill -0 "${!:-$$}" 2>/dev/null || echo $!); do
        builtin wait "$job" 2>/dev/null && continue || code=$?
        if kill -0 "$job" 2>/dev/null; then return $code; fi  # A trapped signal ended the wait.
        case $code in 127 | 129 | 130 | 141 | 143) continue ;; esac
        echo $(wc -c <"$SWEEP_LOG") "sweep: line 0 failed with $code: wait" \
            >>"${SWEEP_MARKS:-/dev/null}" || true
    done
    builtin wait
}"""


def variables(path: str) -> dict[str, str]:
    """What a script's environment needs, so that it and its agent can leave marks in `path`."""
    return {VARIABLE: path, "BASH_FUNC_wait%%": _WAIT}


def leave(mark: str) -> None:
    with suppress(OSError), open(os.environ[VARIABLE], "a") as file:  # noqa: PTH123 (slow import)
        file.write(f"{mark}\n")
