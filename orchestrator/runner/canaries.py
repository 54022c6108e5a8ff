"""Finding out which processes a SIGTERM from Slurm has reached, so that none gets a second one.

That depends on the site. Under proctrack/cgroup, Slurm's default, it reaches only a step's task.
Under pgid it reaches the task's process group, and under linuxproc or with
SignalChildrenProcesses=yes, every process. Two idle children that die of the signal show which.
"""

import os
import signal
import time
from enum import Enum, auto

from orchestrator.runner.orders import Inbox

SETTLE = 0.3  # Seconds in which Slurm has signalled all the processes that it is going to.


class Reach(Enum):
    NOBODY = auto()
    TASK = auto()
    GROUP = auto()
    ALL = auto()

    def includes(self, pid: int, task: int) -> bool:
        if self is Reach.GROUP:
            return os.getpgid(pid) == os.getpgid(task)
        return self is Reach.ALL or (self is Reach.TASK and pid == task)


class Canaries:
    """Two `cat`s on a pipe that only this process can write to, so they end when it does."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        source, self._lifeline = os.pipe()
        actions = [(os.POSIX_SPAWN_DUP2, source, 0)]
        self._in_group, self._outside = self.pids = [
            os.posix_spawnp(
                "cat", ["cat"], {}, file_actions=actions, setsigdef=[signal.SIGTERM], setsid=apart
            )
            for apart in (False, True)
        ]
        os.close(source)

    def reach(self) -> Reach:
        time.sleep(SETTLE)
        if not self._inbox.had_sigterm:
            return Reach.NOBODY
        if _has_died(self._outside):
            return Reach.ALL
        return Reach.GROUP if _has_died(self._in_group) else Reach.TASK

    def dismiss(self) -> None:
        os.close(self._lifeline)


def _has_died(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:  # It has been collected already.
        return True
