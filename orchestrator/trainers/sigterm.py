"""SIGTERM as a request that the training loop answers between steps.

The signal is blocked and left pending rather than handled. A handler would interrupt the
rendezvous's system calls, and Python removes it while shutting down, where a second signal
would turn a clean stop into a kill. Threads and checkpoint writers inherit the block.
"""

import signal


def hold() -> None:
    """Call before importing torch: a thread that started earlier would still take the signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def received() -> bool:
    return signal.SIGTERM in signal.sigpending()
