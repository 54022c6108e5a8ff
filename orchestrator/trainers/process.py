"""How a trainer's process takes SIGTERM, and how it exits. This module must not import torch.

The training loop checks between steps whether SIGTERM has come. Until the loop starts the signal is
blocked, since a handler would interrupt the system calls that connect the ranks.
"""

import atexit
import os
import signal
import sys
from typing import NoReturn

_received: set[int] = set()
_finished_engines: list[object] = []


def set_up() -> None:
    """Call this before importing torch.

    Only threads that start later inherit the blocked signal. Exit hooks run in reverse order, so
    ours then runs after those of torch and Megatron.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    atexit.register(_skip_teardown)


def listen_for_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: _received.add(number))
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def sigterm_received() -> bool:
    return bool(_received)


def exit_cleanly(engine: object) -> NoReturn:
    """Exit with code 0, destroying neither the engine nor the interpreter.

    Gloo's threads live as long as a model refers to their group. A thread that frees a tensor
    during Python's teardown aborts the process, which would make a finished run look failed.
    """
    _finished_engines.append(engine)
    sys.exit(0)


def _skip_teardown() -> None:
    if _finished_engines:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
