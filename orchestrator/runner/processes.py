"""Signalling the script's processes, while sparing those that a trainer needs in order to save."""

from __future__ import annotations

import os
import re
import signal
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

# SIGTERM to one of these would cut a save short: a launcher kills its workers soon after, and a
# container's FUSE driver unmounts the image.
_LAUNCHER = (
    r"(?:\S*/)?(?:python[\d.]*(?: -\w)* (?:\S*/)?)?"
    r"(?:torchrun|accelerate|deepspeed|torch\.distributed\.\w+|accelerate\.commands\.\w+"
    r"|deepspeed\.launcher\.\w+|srun|mpirun|mpiexec|apptainer|singularity|Apptainer|Singularity"
    r"|squashfuse(?:_ll)?|fuse-overlayfs|fuse2fs)(?: |$)"
)
# Whatever starts the script a second time, in its container: a runtime, or a site's wrapper.
_WRAPPER = r"(?s).+ bash .+\.sh inside$"
_DRIVER = r"(?:\S*/)?(?:squashfuse(?:_ll)?|fuse-overlayfs|fuse2fs) "
_RUNTIME = r"(?:Apptainer|Singularity) runtime parent"
_SHELLS = ("bash", "sh", "dash", "zsh")


def kill_all() -> None:
    for process in _descendants():
        _send(process, signal.SIGKILL)


def terminate_all() -> None:
    """SIGTERM to all but filters and a container's FUSE drivers, which end when the rest has."""
    for process in [each for each in _all_but_filters() if not _is_image_driver(each)]:
        _send(process, signal.SIGTERM)


def warn_trainers() -> None:
    for process in _trainers():
        _send(process, signal.SIGTERM)


def signal_script(pid: int, number: signal.Signals) -> bool:
    """Send the signal to the script alone. False, with nothing sent, if it would die of it."""
    handlers = [each for each in _descendants() if each.pid == pid and _handles(each, number)]
    for process in handlers:
        _send(process, number)
    return bool(handlers)


def signal_trainers(number: signal.Signals, *, stop_shells: bool) -> bool:
    """Signal the programs that handle it. False if none does and no srun step might."""
    trainers = _trainers(number)
    shells = [each for each in trainers if _name(each) in _SHELLS]
    handlers = [each for each in trainers if each not in shells and _handles(each, number)]
    if stop_shells and handlers:  # SIGTERM makes sweep's shell skip the commands that follow.
        for process in filter(_handles, shells):
            _send(process, signal.SIGTERM)
    for process in handlers:
        _send(process, number)
    return bool(handlers) or (not stop_shells and "srun" in map(_name, _descendants()))


def _trainers(number: signal.Signals = signal.SIGTERM) -> list[psutil.Process]:
    """All but launchers, container wrappers, data loaders and filters."""
    import psutil

    targets = []
    for process in _all_but_filters(number):
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            launches = re.match(_LAUNCHER, words) or re.match(_WRAPPER, words)
            if not (launches or _is_data_loader(process)):
                targets.append(process)
    return targets


def _all_but_filters(number: signal.Signals = signal.SIGTERM) -> list[psutil.Process]:
    """The script's processes, less filters such as `tee`, without which a trainer gets SIGPIPE.

    A filter reads another process's output, but so may a trainer. A reader counts as a trainer if
    it handles the signal and nothing that feeds its standard input does.
    """
    processes = _descendants()
    pipes = {process: _pipes(process) for process in processes}
    writers: dict[int, set[psutil.Process]] = {}
    for process, (_, written) in pipes.items():
        for pipe in written:
            writers.setdefault(pipe, set()).add(process)

    def upstream(process: psutil.Process) -> set[psutil.Process]:
        found, readers = {process}, [process]
        while readers:
            sources = writers.get(pipes[readers.pop()][0].get("0", -1), set()) - found
            found |= sources
            readers += sources
        return found - {process}

    def is_filter(process: psutil.Process) -> bool:
        reads = any(writers.get(pipe, set()) - {process} for pipe in pipes[process][0].values())
        return reads and (
            not _handles(process, number)
            or any(_handles(each, number) for each in upstream(process))
        )

    return [process for process in processes if not is_filter(process)]


def _pipes(process: psutil.Process) -> tuple[dict[str, int], set[int]]:
    """The inodes of the pipes that it reads, by descriptor, and of those that it prints to."""
    read, written = {}, set()
    with suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if not stat.S_ISFIFO((pipe := descriptor.stat()).st_mode):
                    continue
                if descriptor.name in ("1", "2"):
                    written.add(pipe.st_ino)
                elif descriptor.stat(follow_symlinks=False).st_mode & stat.S_IRUSR:
                    read[descriptor.name] = pipe.st_ino
    return read, written


def _handles(process: psutil.Process, number: signal.Signals = signal.SIGTERM) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
        if caught := re.search(r"^SigCgt:\s*(\w+)", status, re.MULTILINE):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return False


def _name(process: psutil.Process) -> str:
    import psutil

    with suppress(psutil.Error):
        return process.name()
    return ""


def _is_data_loader(process: psutil.Process) -> bool:
    """A trainer's forked data loader, whose death would make the trainer raise."""
    parent = process.parent()
    forked = parent is not None and parent.cmdline() == process.cmdline()
    return forked and process.name() not in _SHELLS


def _is_image_driver(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.Error):
        if re.match(_DRIVER, " ".join(process.cmdline())) and (parent := process.parent()):
            return bool(re.match(_RUNTIME, " ".join(parent.cmdline())))
    return False


def _descendants() -> list[psutil.Process]:
    import psutil  # Imported late, since most attempts end without any signal being sent.

    return psutil.Process().children(recursive=True)


def _send(process: psutil.Process, number: signal.Signals) -> None:
    import psutil

    with suppress(psutil.Error):
        process.send_signal(number)
