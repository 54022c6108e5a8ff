"""`python -m orchestrator.runner.agent COMMAND…`: runs the script on one node.

The runner's orders come as lines on standard input, which srun copies to every node. When the
input ends the runner has died, and the agent kills the script. If srun itself is lost, the input
never ends, so an agent that hears nothing looks for a later attempt's claim itself.
"""

import ctypes
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.model.secrets import redacted
from orchestrator.runner import marks
from orchestrator.runner.canaries import Canaries
from orchestrator.runner.orders import FENCE_EVERY, Inbox, Order, asked_signal
from orchestrator.runner.save_signal import (
    Trainers,
    children_except,
    kill_all,
    signal_shell,
    terminate_all,
)
from orchestrator.store.environment import own_secrets

_PR_SET_CHILD_SUBREAPER = 36
_OOM_SCORE = "500"  # With this, the kernel kills the script for memory before runner or agent.

LONGEST_TMPDIR = 40  # A socket's path has at most 107 bytes, and libraries add up to about 65.
MOST_LEFTOVERS = 10

KILL_AFTER = 10.0  # Seconds from SIGTERM to SIGKILL.
RUNNER_SILENCE = FENCE_EVERY + 1  # Seconds after which the agent checks the claim itself.
# Seconds that other processes may run on after the script has exited.
SAVING = 120.0  # After a stop, workers may still be saving though their launcher has died.
FLUSHING = 0.5  # Otherwise, only filters such as `tee` have output left to write.


class Agent:
    def __init__(self, command: list[str]) -> None:
        # The script of attempt N is N.sh. Beside it lie N.quiet and the next claim, N+1.json.
        self._folder, _, script = command[-1].rpartition("/")
        number = int(script.partition(".")[0])
        self._next_claim, self._quiet_flag = f"{number + 1}.json", f"{self._folder}/{number}.quiet"
        self._inbox = Inbox()
        self._canaries = Canaries(self._inbox)
        self._warned = False
        self._saving: Trainers | None = None
        self._exit_code: int | None = None
        self._log_length: int | None = None  # The log's length when the script exited.
        self._term_at = self._kill_at = math.inf
        self._check_claim_at = time.monotonic() + RUNNER_SILENCE
        adopt_orphans()
        marks.leave(marks.STARTED)
        self._script = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigdef=[signal.SIGPIPE, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR2],
        )
        with suppress(OSError), open(f"/proc/{self._script}/oom_score_adj", "w") as score:  # noqa: PTH123
            score.write(_OOM_SCORE)

    def run(self) -> int:
        """Wait until no process of the script is left, and give the script's exit code."""
        while self._reap():
            self._do_what_is_due()
            soon = time.monotonic() + 0.1 if self._saving else math.inf
            until = min(self._term_at, self._kill_at, self._check_claim_at, soon)
            for order in self._inbox.wait(until - time.monotonic()):
                self._obey(order)
            if self._inbox.had_sigterm:
                self._warn()
        assert self._exit_code is not None
        return self._exit_code

    def _do_what_is_due(self) -> None:
        now = time.monotonic()
        if now >= self._check_claim_at:
            self._check_claim_at = now + FENCE_EVERY
            if self._is_superseded():
                self._kill_at = now
        if now >= self._kill_at:
            kill_all()
            self._kill_at = now + 0.2
        elif now >= self._term_at:
            commands = terminate_all(children_except(self._canaries.pids))
            if self._log_length is not None:
                for command in commands[:MOST_LEFTOVERS]:
                    # The shell has expanded the command, so it may hold the value of a secret.
                    shown = redacted(command[:4096], own_secrets().values())[:200]
                    marks.leave(f"{marks.LEFTOVER} {self._log_length} {shown}")
            self._term_at, self._kill_at = math.inf, now + KILL_AFTER
        elif self._saving and self._saving.end_wrappers_once_saved():
            self._saving = None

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
                self._script_exited(os.waitstatus_to_exitcode(status))

    def _script_exited(self, code: int) -> None:
        self._exit_code = code if code >= 0 else 128 - code
        if self._inbox.had_sigterm:  # The shell may have died of the same SIGTERM.
            self._warn()
        self._canaries.dismiss()
        marks.pass_on_events()
        with suppress(OSError):
            self._log_length = os.stat(os.environ["SWEEP_LOG"]).st_size  # noqa: PTH116
        if code and self._inbox.is_open:  # With no input, the runner is gone and reads no marks.
            marks.leave(marks.EXITED)
        self._alert_runner()
        linger = SAVING if self._warned else FLUSHING
        self._term_at = min(self._term_at, time.monotonic() + linger)

    def _obey(self, order: Order) -> None:
        if order is Order.CARRY_ON:
            self._check_claim_at = time.monotonic() + RUNNER_SILENCE
        elif order is Order.WARN:
            self._warn()
        elif order is Order.SIGTERM_THE_REST:
            self._trainers().tell_those_that_need_sigterm()
        elif order is Order.END:
            self._term_at = 0
        elif order is Order.KILL:
            self._kill_at = 0

    def _warn(self) -> None:
        """Tell the trainers to save. However many reasons to stop there are, they hear of one."""
        if self._warned:
            return
        self._warned = True
        marks.leave(marks.WARNED)
        self._alert_runner()
        number, is_for_the_shell = asked_signal()
        if is_for_the_shell and signal_shell(self._script, number):
            marks.leave(marks.TRAPPED)
        else:
            self._saving = self._trainers()
            self._saving.tell_to_save()
        marks.leave(marks.STOPPED)

    def _alert_runner(self) -> None:
        """Have the runner read the marks from now on. Deleting a file works on a full disk too."""
        with suppress(OSError):
            os.unlink(self._quiet_flag)  # noqa: PTH108

    def _trainers(self) -> Trainers:
        reach = self._canaries.reach()
        roots = children_except(self._canaries.pids)
        return Trainers(roots, asked_signal()[0], reach, are_tasks=False)


def adopt_orphans() -> None:
    """Orphans, also in sessions of their own, become children of this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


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


@contextmanager
def on_this_node() -> Iterator[str]:
    """Set the node's rank, and give a TMPDIR that is removed afterwards."""
    alone = os.environ["SWEEP_NODES"] == "1"  # A local job may itself be inside some allocation.
    rank = "0" if alone else os.environ.pop("SWEEP_STEP_RANK", "") or os.environ["SLURM_NODEID"]
    os.environ["SWEEP_NODE_RANK"] = rank
    scratch = f"{os.environ.get('TMPDIR') or '/tmp'}/sweep-{os.urandom(4).hex()}"
    os.makedirs(scratch, mode=0o700)  # noqa: PTH103 (pathlib is slow to import)
    os.environ["TMPDIR"] = short = _short_name(scratch)
    try:
        yield scratch
    finally:
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", "--", scratch, short)


def main(command: list[str]) -> int:
    with on_this_node() as scratch:
        os.environ[marks.EVENTS_VARIABLE] = f"{os.path.realpath(scratch)}/.events"
        return Agent(command).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
