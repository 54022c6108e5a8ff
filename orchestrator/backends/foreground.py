"""Running a command that has the user's terminal."""

import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path


def run_in_foreground(
    command: Sequence[str], env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> int:
    """Its exit code, as a shell gives it.

    The terminal sends Ctrl-C to the command too, and a debugger goes on after it. So that is
    waited out, while a signal that ends this process is passed on.
    """
    started: list[subprocess.Popen[bytes]] = []

    def on_signal(number: int, _: object) -> None:
        if started and number != signal.SIGINT:
            started[0].send_signal(number)

    with ExitStack() as restore:
        # The handlers come first, or the command would inherit a signal that srun ignores.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                restore.callback(signal.signal, number, signal.signal(number, on_signal))
        started.append(subprocess.Popen(command, env=env, cwd=cwd))
        code = started[0].wait()
    return code if code >= 0 else 128 - code
