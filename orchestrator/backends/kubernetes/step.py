"""`python -m orchestrator.backends.kubernetes.step FOLDER COMMAND…`: a command on each pod.

It does what srun does on Slurm. Its input is copied to each pod, their output is its own, and it
exits with the highest of their exit codes. If a pod is lost, the input of all the others ends.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestrator.backends.kubernetes.links import Link, Start, Word, announced

_LOST = 128 + signal.SIGKILL


class Step:
    def __init__(self, links: list[Link], command: list[str]) -> None:
        self._links = links
        start = msgspec.json.encode(Start(command, str(Path.cwd()), _sendable_variables()))
        for link in links:
            link.send(Word.START, start)
        env = os.environ | {"SWEEP_STEP_RANK": "0"}
        self._own = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, bufsize=0)

    def run(self) -> int:
        """Ctrl-C reaches only the first pod's command. If that then ends, so does the step."""
        interrupts: list[int] = []
        signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
        threading.Thread(target=self._copy_input, daemon=True).start()
        codes: list[int] = []
        for link in self._links:
            threading.Thread(target=self._follow, args=(link, codes), daemon=True).start()
        codes.append(self._own.wait())
        while len(codes) <= len(self._links) and not interrupts:
            time.sleep(0.05)
        return max(code if code >= 0 else 128 - code for code in codes)

    def _copy_input(self) -> None:
        assert self._own.stdin
        while orders := os.read(0, 4096):
            with suppress(OSError, ValueError):  # The command has ended here, but not everywhere.
                self._own.stdin.write(orders)
            for link in self._links:
                link.send(Word.INPUT, orders)
        self._end_input()

    def _end_input(self) -> None:
        assert self._own.stdin
        self._own.stdin.close()
        for link in self._links:
            link.send(Word.END_OF_INPUT)

    def _follow(self, link: Link, codes: list[int]) -> None:
        for word, content in link.messages():
            if word is Word.EXIT:
                codes.append(int(content))
                return
            with suppress(OSError):  # The runner notices a disk that is full.
                os.write(1, content)
        self._end_input()
        codes.append(_LOST)


def _sendable_variables() -> dict[str, str]:
    """JSON cannot hold bytes that are not UTF-8. A member has those of the image anyway."""
    return {k: v for k, v in os.environ.items() if v.encode(errors="ignore").decode() == v}


def main(folder: str, *command: str) -> int:
    try:
        links = [Link.to(member) for _, member in sorted(announced(Path(folder)).items())]
    except OSError as error:
        print(f"sweep: a pod of the job cannot be reached: {error}", file=sys.stderr)
        return _LOST
    return Step(links, list(command)).run()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
