"""Signalling the processes below this one."""

from __future__ import annotations

import re
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

# These would cut a save short: a launcher kills its workers soon after SIGTERM, and a filter that
# dies takes the trainer's output with it, as a container's FUSE driver takes the image.
_LAUNCHER = (
    r"(?:\S*/)?(?:python[\d.]*(?: -\w)* (?:\S*/)?)?"
    r"(?:torchrun|accelerate|deepspeed|torch\.distributed\.\w+|accelerate\.commands\.\w+"
    r"|deepspeed\.launcher\.\w+|srun|mpirun|mpiexec|apptainer|singularity|Apptainer|Singularity"
    r"|squashfuse(?:_ll)?|fuse-overlayfs|fuse2fs|tee|grep|sed|awk|cat|ts|tr)(?: |$)"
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
    """SIGTERM to all but a container's FUSE drivers, which its runtime stops when it is empty."""
    for process in [each for each in _descendants() if not _serves_an_image(each)]:
        _send(process, signal.SIGTERM)


def warn_trainers() -> None:
    """SIGTERM as a preemption notice sends it, less the processes that would spoil the save."""
    import psutil

    targets = []
    for process in _descendants():
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            if not (re.match(_LAUNCHER, words) or re.match(_WRAPPER, words) or _is_helper(process)):
                targets.append(process)
    for process in targets:
        _send(process, signal.SIGTERM)


def _is_helper(process: psutil.Process) -> bool:
    """A trainer's forked data loader, whose death would make the trainer raise."""
    parent = process.parent()
    forked = parent is not None and parent.cmdline() == process.cmdline()
    return forked and process.name() not in _SHELLS


def _serves_an_image(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.Error):
        if re.match(_DRIVER, " ".join(process.cmdline())) and (parent := process.parent()):
            return bool(re.match(_RUNTIME, " ".join(parent.cmdline())))
    return False


def _descendants() -> list[psutil.Process]:
    import psutil  # Most attempts end without a signal from us, and should not wait for this.

    return psutil.Process().children(recursive=True)


def _send(process: psutil.Process, number: signal.Signals) -> None:
    import psutil

    with suppress(psutil.Error):
        process.send_signal(number)
