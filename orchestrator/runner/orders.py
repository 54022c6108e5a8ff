"""The runner's orders to its agents and listeners, which read them on standard input.

Those import this module on every node, so it imports next to nothing.
"""

import os
import select
import signal
from enum import StrEnum

FENCE_EVERY = 4.0  # Seconds between the runner's checks for a later attempt's claim.
SIGNAL_VARIABLE = "SWEEP_SIGNAL"  # The signal that the trainer saves on: TERM, USR1 or B:USR1.


class Order(StrEnum):
    """The first three are those of `policy.stopping.Method`, which agents do not import."""

    WARN = "warn"
    END = "end"
    KILL = "kill"
    SIGTERM_THE_REST = "sigterm"  # To trainers that do not handle the signal which the shell got.
    CARRY_ON = "carry on"  # The runner has just seen that no later attempt has made a claim.


def asked_signal() -> tuple[signal.Signals, bool]:
    """The signal to save on, and whether it is for the script's shell to pass on."""
    batch, _, name = os.environ[SIGNAL_VARIABLE].rpartition(":")
    return signal.Signals[f"SIG{name}"], bool(batch)


class Inbox:
    """Waits for an order, for SIGTERM or for a child's exit."""

    def __init__(self) -> None:
        self.is_open = True
        self.had_sigterm = False
        self._unread = b""
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._note_sigterm)

    def wait(self, seconds: float) -> list[Order]:
        """The new orders. The end of the input means that the runner has gone, and is a KILL."""
        sources = [self._wakeup, 0] if self.is_open else [self._wakeup]
        ready, _, _ = select.select(sources, [], [], max(0, seconds))
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        if 0 not in ready:
            return []
        if not (data := os.read(0, 4096)):
            self.is_open = False
            return [Order.KILL]
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [Order(line.decode()) for line in lines]

    def _note_sigterm(self, *_: object) -> None:
        self.had_sigterm = True
