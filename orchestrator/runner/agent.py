"""`python -m orchestrator.runner.agent COMMAND…`: runs the script on one node.

The runner's orders come as lines on standard input, which srun copies to every node. When the
input ends the runner has died, and the agent kills the script. If srun itself is lost, the input
never ends, so the agent also checks for a later attempt's claim.
"""

import ctypes
import os
import select
import signal
import sys
import time

from orchestrator.runner import marks
from orchestrator.runner.marks import FENCE_EVERY, Audience, Order
from orchestrator.runner.processes import (
    kill_all,
    signal_script,
    signal_trainers,
    terminate_all,
    warn_trainers,
)

_PR_SET_CHILD_SUBREAPER = 36

LONGEST_TMPDIR = 40  # A socket's path has at most 107 bytes, and libraries add up to about 65.

KILL_AFTER = 10.0  # Seconds from SIGTERM to SIGKILL.
# Seconds that other processes may run on after the script has exited.
SAVING = 120.0  # After a stop, workers may still be saving though their launcher has died.
FLUSHING = 0.5  # Otherwise, only filters such as `tee` have output left to write.


class Agent:
    def __init__(self, command: list[str]) -> None:
        # The script of attempt N is N.sh, and the next attempt's claim will be N+1.json beside it.
        folder, _, script = command[-1].rpartition("/")
        self._folder, self._next_claim = folder, f"{int(script.partition('.')[0]) + 1}.json"
        self._stopping = False
        self._orders = b""
        self._inputs = [0]
        self._exit_code: int | None = None
        self._term_at = self._kill_at = float("inf")
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Slurm sends its SIGTERM to every process of the step, so the agent need not forward it.
        signal.signal(signal.SIGTERM, lambda *_: self._mark_stopping())
        if sys.platform == "linux":  # Orphans, also in sessions of their own, become our children.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._script = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigdef=[signal.SIGPIPE, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR2],
        )

    def run(self) -> int:
        """Wait until no process of the script is left, and give the script's exit code."""
        while self._reap():
            now = time.monotonic()
            if now >= self._kill_at or self._is_superseded():
                kill_all()
                self._kill_at = now + 0.2
            elif now >= self._term_at:
                terminate_all()
                self._term_at, self._kill_at = float("inf"), now + KILL_AFTER
            self._wait(min(self._term_at, self._kill_at, now + FENCE_EVERY) - now)
        assert self._exit_code is not None
        return self._exit_code

    def _is_superseded(self) -> bool:
        try:  # The folder is listed, since NFS would cache the answer that the file is missing.
            return self._next_claim in os.listdir(self._folder)  # noqa: PTH208
        except OSError:
            return False

    def _reap(self) -> bool:
        """Collect the children that have exited. False once none is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._script:
                code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code
                if code and self._inputs:  # With no input, the runner is gone and reads no marks.
                    marks.leave(marks.EXITED)
                linger = SAVING if self._stopping else FLUSHING
                self._term_at = min(self._term_at, time.monotonic() + linger)

    def _wait(self, seconds: float) -> None:
        ready, _, _ = select.select([self._wakeup, *self._inputs], [], [], max(0, seconds))
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        if 0 in ready:
            data = os.read(0, 4096)
            if not data:
                self._inputs, data = [], f"\n{Order.KILL}\n".encode()
            *lines, self._orders = (self._orders + data).split(b"\n")
            for line in lines:
                self._obey(*line.decode().split(" "))

    def _obey(self, order: str, *details: str) -> None:
        if order == Order.WARN:
            marks.leave(marks.WARNED)
            if not (details and self._send_own_signal(*details)):
                warn_trainers()
            self._mark_stopping()
        elif order == Order.END:
            self._term_at = 0
        elif order == Order.KILL:
            self._kill_at = 0

    def _send_own_signal(self, name: str, audience: str) -> bool:
        """False if nothing here handles the signal, so that SIGTERM is the better chance."""
        number = signal.Signals[f"SIG{name}"]
        if audience != Audience.SHELL:
            return signal_trainers(number, stop_shells=audience == Audience.TRAINERS)
        if trapped := signal_script(self._script, number):
            marks.leave(marks.TRAPPED)
        return trapped

    def _mark_stopping(self) -> None:
        if not self._stopping:
            self._stopping = True
            marks.leave(marks.STOPPED)


def _short_name(scratch: str) -> str:
    """The folder, or a link to it if its path leaves too little room for a socket's name."""
    if len(os.fsencode(scratch)) <= LONGEST_TMPDIR:
        return scratch
    link = f"/tmp/{scratch.rpartition('/')[2]}"
    try:
        os.symlink(os.path.abspath(scratch), link)  # noqa: PTH100, PTH211
    except OSError:
        return scratch
    return link


def main(command: list[str]) -> int:
    alone = os.environ["SWEEP_NODES"] == "1"  # A local job may itself be inside some allocation.
    os.environ["SWEEP_NODE_RANK"] = "0" if alone else os.environ["SLURM_NODEID"]
    scratch = f"{os.environ.get('TMPDIR') or '/tmp'}/sweep-{os.urandom(4).hex()}"
    os.makedirs(scratch, mode=0o700)  # noqa: PTH103 (pathlib is slow to import)
    os.environ["TMPDIR"] = short = _short_name(scratch)
    try:
        return Agent(command).run()
    finally:
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", "--", scratch, short)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
