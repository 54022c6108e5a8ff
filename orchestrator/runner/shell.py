"""`python -m orchestrator.runner.shell JOB_ID NODE_RANK ENTER COMMAND…`: `sweep shell` on the node.

The environment is taken from the job's processes, since running `setup` again could do harm.
"""

import os
import signal
import sys
from pathlib import Path

import psutil

from orchestrator.runner import marks

# $TMPDIR/environment is written by templates/_container.sh.j2.
_THROUGH_CONTAINER = '. "$TMPDIR/environment"; TERM=$0; {enter} "$@"'


def main(job_id: str, rank: str, enter: str, *command: str) -> str:
    """Replace this process with the command, or return why that cannot be done."""
    processes = _processes_of(job_id, rank)
    if not processes:
        return "The job's script is not running on this node just now. Try again."
    script = processes[0]
    # What a script exports shows only in the programs that it starts.
    programs = (each for each in processes if each.info["cmdline"] != script.info["cmdline"])
    source = script if enter else next(programs, script)
    terminal = os.environ.get("TERM", "dumb")
    env = source.info["environ"] | {"TERM": terminal}
    if env.get("SWEEP_SHARED_JOB"):  # This step sees all of the job's GPUs, under other numbers.
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    for name in (marks.VARIABLE, marks.EVENTS_VARIABLE):  # What fails here is not the row's fault.
        env.pop(name, None)
    if enter:
        if not Path(env["TMPDIR"], "environment").exists():
            return "The job has not reached its container yet. Try again."
        command = ("bash", "-c", _THROUGH_CONTAINER.format(enter=enter), terminal, *command)
    os.chdir(source.info["cwd"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        return f"{command[0]}: {error.strerror}."


def _processes_of(job_id: str, rank: str) -> list[psutil.Process]:
    """The job's processes on this node, oldest first, so that the script comes first."""
    wanted = {"SWEEP_JOB_ID": job_id, "SWEEP_NODE_RANK": rank}.items()
    found = [
        process
        for process in psutil.process_iter(["environ", "cmdline", "cwd", "create_time"])
        if wanted <= (process.info["environ"] or {}).items() and process.info["cwd"]
    ]
    return sorted(found, key=lambda process: (process.info["create_time"], process.pid))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
