"""The processes of a script on one node, and the part that each plays."""

import os
import re
import signal
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

SHELLS = ("bash", "sh", "dash", "zsh")
# Programs that start the trainer and handle SIGTERM themselves. They pass it on to whole process
# groups, or kill their workers soon after, and either would cut a save short.
_LAUNCHER = (
    r"(?:\S*/)?(?:python[\d.]*(?: -\w)* (?:\S*/)?)?"
    r"(?:torchrun|accelerate|deepspeed|torch\.distributed\.\w+|accelerate\.commands\.\w+"
    r"|deepspeed\.launcher\.\w+|composer|mpirun|mpiexec(?:\.hydra)?|orterun|orted|prterun|prted"
    r"|hydra_pmi_proxy|timeout|nsys|(?:uv|pixi|poetry|conda|mamba|micromamba) run"
    r"|[Aa]pptainer|[Ss]ingularity|appinit|sinit)(?: |$)"
    # Whatever starts the script a second time, in its container: a runtime, or a site's wrapper.
    r"|(?s:.+) bash .+\.sh inside$"
)
_IMAGE_DRIVER = r"(?:\S*/)?(?:squashfuse(?:_ll)?|fuse-overlayfs|fuse2fs) "


class ProcessTree:
    """Some processes with all that descend from them, as they were when this was made."""

    def __init__(self, roots: Iterable[psutil.Process]) -> None:
        self.roots = list(roots)
        self._children: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter(["ppid", "status"]):
            if process.info["status"] != psutil.STATUS_ZOMBIE:
                self._children.setdefault(process.info["ppid"], []).append(process)
        self.processes = [each for root in self.roots for each in (root, *self.beneath(root))]
        self._pipes = {process: _pipes(process) for process in self.processes}

    def children(self, process: psutil.Process) -> list[psutil.Process]:
        return self._children.get(process.pid, [])

    def beneath(self, process: psutil.Process) -> list[psutil.Process]:
        return [each for child in self.children(process) for each in (child, *self.beneath(child))]

    def writers_to(self, process: psutil.Process) -> set[psutil.Process]:
        """The other processes whose output this one reads through a pipe."""
        read = self._pipes[process][0]
        return {each for each in self.processes if read & self._pipes[each][1]} - {process}

    def is_filter(self, process: psutil.Process, *numbers: signal.Signals) -> bool:
        """Whether it is like `tee` in `trainer | tee`, without which the trainer gets SIGPIPE.

        A trainer may read a pipe too, as in `zcat data | trainer`. So a reader is no filter if it
        handles one of the signals and nothing that feeds it does.
        """
        own = {process, *self.beneath(process)}
        upstream, readers = set[psutil.Process](), [process]
        while readers:
            found = self.writers_to(readers.pop()) - upstream - own
            upstream |= found
            readers += found
        return bool(upstream) and (
            not handles(process, *numbers) or any(handles(each, *numbers) for each in upstream)
        )


def is_shell(process: psutil.Process) -> bool:
    """Judged by the command line, since a script with a `#!` line gives the shell its name."""
    return command_line(process).partition(" ")[0].rpartition("/")[2] in SHELLS


def is_srun(process: psutil.Process) -> bool:
    return command_line(process).partition(" ")[0].rpartition("/")[2] == "srun"


def is_launcher(process: psutil.Process) -> bool:
    return bool(re.match(_LAUNCHER, command_line(process)))


def is_image_driver(process: psutil.Process) -> bool:
    """Whether it is a FUSE driver, whose end would unmount a container's image."""
    return bool(re.match(_IMAGE_DRIVER, command_line(process)))


def handles(process: psutil.Process, *numbers: signal.Signals) -> bool:
    """Whether it has a handler for one of the signals, or blocks it in order to look later."""
    wanted = sum(1 << (number - 1) for number in set(numbers))
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
        masks = re.findall(r"^Sig(?:Cgt|Blk):\s*(\w+)", status, re.MULTILINE)
        return any(int(mask, 16) & wanted for mask in masks)
    return False


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send(processes: Iterable[psutil.Process], *numbers: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)


def command_line(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _pipes(process: psutil.Process) -> tuple[set[int], set[int]]:
    """The inodes of the pipes that it reads, and of those that it prints to."""
    read, written = set(), set()
    with suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if not stat.S_ISFIFO((pipe := descriptor.stat()).st_mode):
                    continue
                if descriptor.name in ("1", "2"):
                    written.add(pipe.st_ino)
                elif descriptor.stat(follow_symlinks=False).st_mode & stat.S_IRUSR:
                    read.add(pipe.st_ino)
    return read, written
