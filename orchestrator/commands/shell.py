"""`shell`: reaching into the jobs that are running."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from orchestrator.backends.api import RunInside
from orchestrator.backends.choice import scheduler_of
from orchestrator.commands.ownership import submitted_state
from orchestrator.commands.status import overview
from orchestrator.model.attempt import Attempt
from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.state import Run, State, Status
from orchestrator.results.selection import Selection
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths


class LiveJob(Struct, frozen=True):
    run: Run
    attempt: Attempt
    run_inside: RunInside


class ShellCommand(Struct, frozen=True):
    words: list[str]  # For `subprocess.run` or `os.execvp`.
    job_id: str
    node: str


def shell_command(
    paths: Paths,
    sheet: Path,
    idx: int,
    command: Sequence[str] = (),
    *,
    node: int = 0,
    terminal: bool = False,
) -> ShellCommand:
    """The words that run `command`, or else bash, inside the row's job. `node` is a node's rank."""
    state, (job, *_) = live_jobs(paths, sheet, idx)
    nodes = job.attempt.nodes
    if node >= len(nodes):
        raise InputError(f"Row {idx} has no node {node}. Its last is --node {len(nodes) - 1}.")
    script = load_script(paths, job.run.script)
    # Pyxis is entered as the job entered it: by an srun on the first node.
    rank, enter = node, script.enter
    if script.enters_by_step:
        step = f"--nodes=1 --ntasks=1 --nodelist={nodes[node]}"
        if terminal:
            step += " --pty"
        rank, enter = 0, f"step=({step}); SWEEP_NODE_RANK={node}; {enter}"
    words = [
        *(state.python, "-P", "-m", "orchestrator.runner.shell"),
        *(job.attempt.job_id, str(rank), enter, *(command or ["bash"])),
    ]
    words = [*job.run_inside([nodes[rank]], terminal), *words]
    return ShellCommand(words, job.attempt.job_id, nodes[node])


def live_jobs(paths: Paths, sheet: Path, idx: int | None) -> tuple[State, list[LiveJob]]:
    """The jobs of every running row, or of the one named, which must be running."""
    state = submitted_state(paths)
    if state.uid != os.getuid():
        raise InputError(f"{paths.name} belongs to {state.owner}, who alone can enter its jobs.")
    entries = Selection(idx).apply(overview(paths, sheet).entries)
    runs = [run for entry in entries for each in entry.with_stages for run in each.runs]
    runs = [run for run in runs if not (run.job and run.job.sent_by and idx is None)]
    if senders := [run.job.sent_by for run in runs if run.job and run.job.sent_by]:
        raise InputError(f"Row {idx} is in a job of {senders[0]}, who alone can enter it.")
    running = (run for run in runs if run.status is Status.RUNNING and run.attempts)
    started = [(run, run.attempts[-1]) for run in running if not run.attempts[-1].ended]
    ways_in = scheduler_of(paths, state).ways_in([a for _, a in started]) if started else {}
    jobs = [LiveJob(run, a, ways_in[a.job_id]) for run, a in started if a.job_id in ways_in]
    if not jobs and (unknown := next((r for r in runs if r.status is Status.UNKNOWN), None)):
        raise SweepError(f"Row {unknown.idx} cannot be reached: {unknown.note}.")
    if idx is not None and not jobs:
        status = entries[0].report.status
        phase = "starting or ending" if status is Status.RUNNING else status
        raise InputError(
            f"Row {idx} is {phase}, so it has no job to enter. `sweep show {idx}` says more."
        )
    return state, jobs
