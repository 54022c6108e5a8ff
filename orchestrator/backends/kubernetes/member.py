"""`python -m orchestrator.backends.kubernetes.member FOLDER PATIENCE`: a row's further pods.

The first link to arrive is the runner's, which hears of this pod's SIGTERM, and with which the pod
ends. The second is that of the step, which has it run the agent.
"""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestrator.backends.kubernetes import EXIT_GIVEN_BACK
from orchestrator.backends.kubernetes.links import (
    Address,
    Link,
    Start,
    Word,
    announce,
)

_SET_BY_THE_RUNNER = ("PATH", "PYTHONPATH", "PWD")  # For the rest, this pod's own values win.
_LONGEST_LINE = 1 << 16


class Member:
    def __init__(self, folder: Path, rank: int) -> None:
        self._rank, self._key = rank, os.urandom(32)
        self._links: queue.Queue[Link] = queue.Queue()
        ip = os.environ["SWEEP_POD_IP"]
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        server = socket.create_server((ip, 0), family=family)
        threading.Thread(target=self._accept, args=[server], daemon=True).start()
        port = server.getsockname()[1]
        announce(folder, rank, Address(os.environ["SWEEP_POD_NODE"], ip, port, self._key))

    def serve(self, patience: float) -> int:
        """It exits 0 once the runner has gone, and the end of the pod ends whatever is left."""
        try:
            runner = self._links.get(timeout=patience)
        except queue.Empty:
            return EXIT_GIVEN_BACK
        signal.signal(signal.SIGTERM, lambda *_: runner.send(Word.NOTICE))
        threading.Thread(target=self._follow_the_step, args=[runner], daemon=True).start()
        for _ in runner.messages():
            pass
        return 0

    def _accept(self, server: socket.socket) -> None:
        def greet(peer: socket.socket) -> None:
            with suppress(OSError):
                self._links.put(Link(peer, self._key, is_member=True))

        while True:
            threading.Thread(target=greet, args=[server.accept()[0]], daemon=True).start()

    def _follow_the_step(self, runner: Link) -> None:
        step = self._links.get()
        messages = step.messages()
        start = msgspec.json.decode(next(messages)[1], type=Start)
        own = {k: v for k, v in os.environ.items() if k not in _SET_BY_THE_RUNNER}
        try:
            agent = subprocess.Popen(
                start.command,
                cwd=start.folder,
                env=start.variables | own | {"SWEEP_STEP_RANK": str(self._rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        threading.Thread(target=_pass_on_output, args=[agent, step, runner], daemon=True).start()
        assert agent.stdin
        with suppress(OSError), agent.stdin:  # An agent kills its script when its input ends.
            for word, content in messages:
                if word is Word.END_OF_INPUT:
                    break
                os.write(agent.stdin.fileno(), content)


def _pass_on_output(agent: "subprocess.Popen[bytes]", step: Link, runner: Link) -> None:
    """In whole lines, to one writer of the log, since appends from several nodes collide on NFS."""
    assert agent.stdout
    unsent = b""
    while chunk := os.read(agent.stdout.fileno(), _LONGEST_LINE):
        unsent += chunk
        end = max(unsent.rfind(b"\n"), unsent.rfind(b"\r")) + 1
        if end := end or (len(unsent) if len(unsent) > _LONGEST_LINE else 0):
            step.send(Word.OUTPUT, unsent[:end])
            unsent = unsent[end:]
    step.send(Word.OUTPUT, unsent + b"\n" if unsent else b"")
    code = str(agent.wait()).encode()
    runner.send(Word.EXIT, code)
    step.send(Word.EXIT, code)


if __name__ == "__main__":
    member = Member(Path(sys.argv[1]), int(os.environ["JOB_COMPLETION_INDEX"]))
    sys.exit(member.serve(float(sys.argv[2])))
