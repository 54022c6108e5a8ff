"""`python -m orchestrator.runner.rehearsal FOLDER [--user-signal]`: doctor's trial of a preemption.

Inside doctor's trial job, it puts two small trainers under the real runner: one in the batch step,
and one under a shell in a step of its own. It then signals the job as the site's notice would.
"""

import shlex
import sys
import threading
import time
from pathlib import Path

from orchestrator.backends.choice import trial_allocation
from orchestrator.backends.probes import WARNING_EXIT_CODE
from orchestrator.model.script import Request, Script
from orchestrator.model.settings import Settings
from orchestrator.model.state import Task, Ticket
from orchestrator.runner.claim import claim
from orchestrator.runner.stopping import Signals
from orchestrator.runner.supervisor import supervise
from orchestrator.store.attempts import ScriptFile
from orchestrator.store.paths import Paths
from orchestrator.store.readers import OWNER

PLACES = ("batch", "step")
# It writes how many signals it got, and whether its helper was still alive when it saved.
_TRAINER = """
import pathlib, signal, subprocess, sys, time
report, signals = pathlib.Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
helper = subprocess.Popen(["sleep", "600"])
report.touch()
for _ in range(150):
    time.sleep(0 if signals else 0.1)
time.sleep(1.5)
report.write_text(f"{len(signals)} {helper.poll() is None}")
helper.kill()
"""


def main(folder: Path, *, by_user_signal: bool) -> tuple[int, str]:
    """The probe's exit code, and what it found."""
    reports = [folder / place for place in PLACES]
    batch, step = (shlex.join([sys.executable, "-S", "-c", _TRAINER, str(r)]) for r in reports)
    text = f"{batch} &\nsrun --overlap -N1 -n1 bash -c {shlex.quote(f'{step}; true')}\nwait\n"
    paths, scripts = Paths(folder / ".sweep" / "rehearsal"), ScriptFile()
    task = Task(0, 1, "run", scripts.add(Script(text, own=True)), 0)
    scripts.save(paths, OWNER)
    job, signals = trial_allocation(paths), Signals()
    claimed = claim(paths, Ticket("trial", "trial", ".", Request(), Settings(), {0: task}), job)
    assert claimed

    def give_notice() -> None:
        while not all(map(Path.exists, reports)):
            time.sleep(0.1)
        job.give_notice(by_user_signal=by_user_signal)

    threading.Thread(target=give_notice, daemon=True).start()
    supervise(claimed, job, signals)
    return _finding([report.read_text() if report.exists() else "" for report in reports])


def _finding(reports: list[str]) -> tuple[int, str]:
    for place, report in zip(("the batch step", "a step"), reports, strict=True):
        if not report:
            return 1, f"A trainer in {place} did not start, or was killed before it had saved."
        if (number := report.split()[0]) != "1":
            return 1, f"A trainer in {place} got the signal to save {number} times."
    if any(report.endswith("False") for report in reports):
        return WARNING_EXIT_CODE, "Trainers save, but Slurm also signals their helpers in a step."
    return 0, ""


if __name__ == "__main__":
    code, found = main(Path(sys.argv[1]), by_user_signal="--user-signal" in sys.argv)
    print(found)
    sys.exit(code)
