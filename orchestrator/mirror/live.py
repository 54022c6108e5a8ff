"""The feed of a live page on a laptop: one `sweep serve` on the cluster, asked through ssh.

So nothing listens on the login node, no port is forwarded, and the token stays on the laptop.
"""

import time

import msgspec

from orchestrator.mirror.laptop import Laptop
from orchestrator.mirror.link import Unreachable
from orchestrator.mirror.ssh import Dialogue
from orchestrator.model.errors import SweepError
from orchestrator.model.live import LiveReply, LiveRequest

# Seconds before logging in again. They grow, since a site may lock out one who keeps failing.
_FIRST_WAIT, _LONGEST_WAIT = 2.0, 300.0


class RemoteFeed:
    """`words` are the command that answers there. Raises SweepError if that cannot start."""

    def __init__(self, link: Laptop, words: list[str]) -> None:
        self._link, self._words = link, words
        self._dialogue: Dialogue | None = None
        self._failure, self._retry_at, self._wait = "", 0.0, _FIRST_WAIT
        self._ask(LiveRequest("row"))

    def __call__(self, request: LiveRequest) -> LiveReply:
        if time.monotonic() >= self._retry_at:
            try:
                reply, self._wait = self._ask(request), _FIRST_WAIT
                return reply
            except SweepError as error:
                lost = f"There is no connection to {self._link.remote.machine}."
                why = lost if isinstance(error, Unreachable) else error
                self._failure = f"{why} It will be tried again."
                self._retry_at = time.monotonic() + self._wait
                self._wait = min(2 * self._wait, _LONGEST_WAIT)
        return LiveReply(failure=self._failure)

    def close(self) -> None:
        if self._dialogue:
            self._dialogue.close()
        self._dialogue = None

    def _ask(self, request: LiveRequest) -> LiveReply:
        self._dialogue = self._dialogue or self._link.converse(self._words)
        try:
            line = self._dialogue.ask(msgspec.json.encode(request))
            return msgspec.json.decode(line, type=LiveReply)
        except msgspec.DecodeError:  # The command has ended, and a logout file has printed.
            self.close()
            raise SweepError(f"sweep has stopped on {self._link.remote.machine}.") from None
        except BaseException:
            self.close()
            raise
