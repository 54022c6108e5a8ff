"""`python -m orchestrator.runner.listener`: a Slurm step that runs beside a script, on each node.

Slurm gives notice of a preemption to every step but the batch step, in which the runner and most
scripts run. So a listener hears the notice for them, and tells the runner in a line of output. On
the runner's order it signals the trainers in the steps that the script has started on its node.
"""

import os
import signal

import psutil

from orchestrator.runner import marks
from orchestrator.runner.canaries import Canaries
from orchestrator.runner.orders import Inbox, Order, asked_signal
from orchestrator.runner.save_signal import Trainers

TASK_NAME = "sweep-task"  # In the command line of each task that `guards/srun` starts.


def main() -> None:
    # A script may send these to all of its job's steps, with `scancel --signal`.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        signal.signal(number, signal.SIG_IGN)
    inbox = Inbox()
    canaries, reported = Canaries(inbox), False
    saving: Trainers | None = None
    while inbox.is_open:
        orders = inbox.wait(0.1 if saving else 3600)
        if Order.WARN in orders:
            saving = _trainers(canaries)
            saving.tell_to_save()
        if Order.SIGTERM_THE_REST in orders:
            _trainers(canaries).tell_those_that_need_sigterm()
        if inbox.had_sigterm and not reported:
            reported = True
            os.write(1, b"notice\n")
        if saving and saving.end_wrappers_once_saved():
            saving = None


def _trainers(canaries: Canaries) -> Trainers:
    reach = canaries.reach()
    return Trainers(_tasks(), asked_signal()[0], reach, are_tasks=True)


def _tasks() -> list[psutil.Process]:
    """The tasks of the script's steps on this node, less those of `sweep shell` and the like."""

    def is_in_a_step(process: psutil.Process) -> bool:
        theirs = process.info["environ"] or {}
        is_here = all(theirs.get(n) == os.environ[n] for n in ("SLURM_JOB_ID", "SLURMD_NODENAME"))
        step = theirs.get("SLURM_STEP_ID", "")  # The batch step has none, or a negative one.
        # `srun --export=NONE` drops our variable, so the guard's name counts too.
        is_ours = marks.VARIABLE in theirs or TASK_NAME in (process.info["cmdline"] or ())
        return is_here and is_ours and step.isdecimal() and step != os.environ["SLURM_STEP_ID"]

    found = list(filter(is_in_a_step, psutil.process_iter(["environ", "cmdline", "ppid"])))
    pids = {process.pid for process in found}
    return [process for process in found if process.info["ppid"] not in pids]


if __name__ == "__main__":
    main()
