"""Telling the trainers on one node to save: each of them once, and nothing else.

A trainer is the topmost program below the shells and launchers. What runs beneath it, such as a
data loader or the multiprocessing manager that writes its checkpoint, is the trainer's to stop.

The shells above are suspended until the trainers have exited, and only then get SIGTERM. So a
shell neither starts its next command, nor passes on a second signal, nor cleans up during the save.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals

import psutil

from orchestrator.runner.canaries import Reach
from orchestrator.runner.processes import (
    ProcessTree,
    command_line,
    handles,
    is_alive,
    is_image_driver,
    is_launcher,
    is_shell,
    is_srun,
    send,
)

Lineage = tuple[psutil.Process, ...]
"""A process, after all those through which it descends from a root."""


class Trainers:
    """The trainers below `roots`, which save on the signal `number` or else on SIGTERM.

    `reach` is that of any SIGTERM which Slurm has sent. The roots are the tasks of Slurm's steps if
    `are_tasks`, and otherwise the children of this process.
    """

    def __init__(
        self, roots: Sequence[psutil.Process], number: Signals, reach: Reach, *, are_tasks: bool
    ) -> None:
        self._tree, self._number, self._numbers = ProcessTree(roots), number, (number, SIGTERM)
        self._reach, self._are_tasks = reach, are_tasks
        lineages = [lineage for root in roots for lineage in self._topmost((root,))]
        self._programs = {each[-1]: each for each in lineages if not is_shell(each[-1])}
        above = {each for lineage in lineages for each in lineage} - self._programs.keys()
        self._wrappers = [each for each in above if not is_launcher(each)]
        self._able_to_save = [each for each in self._programs if handles(each, *self._numbers)]

    def tell_to_save(self) -> None:
        # A wrapper that reads the trainer's output must go on reading, or the trainer would block.
        send((each for each in self._wrappers if not self._tree.writers_to(each)), SIGSTOP)
        for program in self._programs:
            self._signal(program)

    def tell_those_that_need_sigterm(self) -> None:
        """For when the script's shell was to pass its signal on, and these cannot have got it."""
        for program in self._able_to_save:
            if not handles(program, self._number):
                self._signal(program)

    def end_wrappers_once_saved(self) -> bool:
        """False while a trainer is still running."""
        if any(map(is_alive, self._able_to_save)):
            return False
        send(self._wrappers, SIGTERM, SIGCONT)
        return True

    def _signal(self, program: psutil.Process) -> None:
        number = self._number if handles(program, self._number) else SIGTERM
        # srun answers SIGTERM by killing its tasks. They are signalled on their own nodes.
        if not (is_srun(program) or (number is SIGTERM and self._slurm_has_told(program))):
            send([program], number, SIGCONT)

    def _topmost(self, lineage: Lineage) -> Iterator[Lineage]:
        """The programs to signal at or below the lineage's last process, and any idle shells."""
        tree, process = self._tree, lineage[-1]
        if is_image_driver(process) or tree.is_filter(process, *self._numbers):
            return
        below = []
        if self._starts_the_trainer(process):
            children = tree.children(process)
            below = [each for child in children for each in self._topmost((*lineage, child))]
        yield from below or [lineage]

    def _starts_the_trainer(self, process: psutil.Process) -> bool:
        """A program that would die of the signal cannot save, but one that it started may."""
        if is_shell(process) or is_launcher(process):
            return True
        return not handles(process, *self._numbers) and any(
            handles(each, *self._numbers) for each in self._tree.beneath(process)
        )

    def _slurm_has_told(self, program: psutil.Process) -> bool:
        """Whether Slurm's SIGTERM reached the program, or a launcher that passes it on."""
        lineage = self._programs[program]
        task = lineage[0].pid if self._are_tasks else os.getpid()
        with suppress(ProcessLookupError):
            return any(
                self._reach.includes(each.pid, task)
                for each in (program, *filter(is_launcher, lineage))
            )
        return False


def children_except(pids: Sequence[int]) -> list[psutil.Process]:
    return [child for child in psutil.Process().children() if child.pid not in pids]


def signal_shell(pid: int, number: Signals) -> bool:
    """Send the signal to the script's shell alone. False, with nothing sent, if it has no trap."""
    trapping = [each for each in psutil.Process().children() if each.pid == pid]
    trapping = [each for each in trapping if handles(each, number)]
    send(trapping, number)
    return bool(trapping)


def terminate_all(roots: Sequence[psutil.Process]) -> list[str]:
    """SIGTERM to all but filters and a container's FUSE drivers, which end when the rest has.

    Gives the command lines of the programs that it signalled.
    """
    tree = ProcessTree(roots)
    spared = {p for p in tree.processes if tree.is_filter(p, SIGTERM) or is_image_driver(p)}
    ended = [each for each in tree.processes if each not in spared]
    commands = [" ".join(command_line(each).split()) for each in ended if not is_shell(each)]
    send(ended, SIGTERM, SIGCONT)
    return list(filter(None, commands))


def kill_all() -> None:
    send(psutil.Process().children(recursive=True), SIGKILL)
