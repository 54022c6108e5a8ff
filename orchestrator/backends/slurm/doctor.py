"""The doctor's tiny job. It is plain bash, since Python is one of the things in doubt."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.backends.interface import BackendError, Refused
from orchestrator.backends.probes import Finding, Verdict
from orchestrator.backends.slurm.commands import slurm, table
from orchestrator.backends.slurm.states import STATES
from orchestrator.config.file import Config
from orchestrator.model.site import Phase

PATIENCE = 30  # Seconds for each probe.
NFS_LAG = 10  # Seconds for which a file that a node wrote may stay unseen here.

# Each probe answers in one line: its number, its exit code and the last thing that it said.
_SCRIPT = f"""#!/bin/bash
probe() {{
    said=$(timeout --kill-after=2 {PATIENCE} bash -c "$2" 2>&1 </dev/null)
    echo "probe|$1|$?|$(tail -n 1 <<<"$said")"
}}
"""


class Probe(Struct, frozen=True):
    check: str
    code: str  # Passes by exiting 0.
    fine: str
    cure: str

    def finding(self, exit_code: str, said: str) -> Finding:
        if exit_code == "0":
            return Finding(self.check, Verdict.OK, self.fine)
        silent = f"no answer in {PATIENCE} s" if exit_code == "124" else f"exit code {exit_code}"
        return Finding(self.check, Verdict.FAILED, said or silent, self.cure)


def folder_probe(folder: Path, marked: Path) -> Probe:
    """`marked` was made in `folder` just now. A node that has a folder of its own will lack it."""
    return Probe(
        "folder",
        f"cd {shlex.quote(str(marked))} && touch a && ln a b && ln -s a c && mv b d",
        f"Jobs can write to {folder}.",
        f"Jobs must see {folder} under that path, write to it and make links in it. "
        "Work in a shared folder, and point run_root at one.",
    )


def python_probe() -> Probe:
    imports = "import orchestrator.keeper, orchestrator.runner.supervisor"
    return Probe(
        "python",
        shlex.join([sys.executable, "-P", "-c", imports]),
        f"Jobs can run {sys.executable}.",
        "Install sweep with a Python that lies in a shared folder and runs on the nodes.",
    )


def srun_probe() -> Probe:
    return Probe(
        "srun",
        "srun --nodes=1 --ntasks=1 --overlap true",
        "A job can start a step.",
        "Every row is started with srun --overlap, which needs Slurm 20.11 or later.",
    )


def sbatch_probe(name: str, keeper_options: Sequence[str]) -> Probe:
    held = ["sbatch", *keeper_options, "--hold", f"--job-name={name}", "--output=/dev/null"]
    outside_a_job = "unset $(compgen -e SLURM_ | grep -vE 'CONF|JWT|CLUSTERS')"
    return Probe(
        "sbatch",
        f"{outside_a_job}; {shlex.join(held)} --wrap=true",
        "A job can submit another, as the keeper does.",
        "Set keeper = false under [slurm], and leave `sweep watch` running in its place.",
    )


def container_probes(config: Config) -> list[Probe]:
    """`setup` may be what loads the runtime, and is not run here: it could do anything."""
    table = config.container
    runtime = table.runtime or "apptainer"
    if not table.image or table.wrapper or (config.setup and runtime != "pyxis"):
        return []
    code, cure = f"{runtime} --version", "Load its module in `setup`"
    if runtime == "pyxis":
        code = (
            "srun --help | grep -e --container-env || { echo srun lacks --container-env; false; }"
        )
        cure = "Ask for Pyxis 0.15 or later"
    cure += ", or name another runtime under [container]."
    return [Probe("container", code, f"Jobs have {runtime}.", cure)]


def run_here(probes: Sequence[Probe]) -> list[Finding]:
    done = subprocess.run(["bash"], input=_script(probes), capture_output=True, text=True)
    return _findings(probes, done.stdout)


class SlurmTrial:
    """A context in which the job, and any that it submits, may exist."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self.name = f"sweep-doctor-{os.urandom(4).hex()}"
        self._folder, self._tell = folder, tell
        self._output = folder / "trial.out"

    def __enter__(self) -> "SlurmTrial":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            slurm("scancel", f"--name={self.name}")
        except BackendError as error:
            self._tell(f"{error}. A job may be left: scancel --name={self.name}")

    def run(self, probes: Sequence[Probe], options: Sequence[str], wait: float) -> list[Finding]:
        try:
            job_id = self._submit(_script(probes), options)
            self._tell(f"Waiting up to {wait:.0f} s for trial job {job_id} to start.")
            state, why = self._await(job_id, Phase.PENDING, wait)
            if _phase(state) is Phase.PENDING:
                detail = (
                    f"Job {job_id} did not start in {wait:.0f} s ({why}), so no node was tried."
                )
                return [Finding("job", Verdict.UNKNOWN, detail, "Give it longer with --wait.")]
            state, _ = self._await(job_id, Phase.RUNNING, PATIENCE * (len(probes) + 1))
        except BackendError as error:
            refused = isinstance(error, Refused)
            cure = "Set partition, account and qos under [resources]." if refused else "Try again."
            return [Finding("job", Verdict.FAILED, str(error), cure)]
        found = self._read(probes)
        if len(found) == len(probes):
            return [Finding("job", Verdict.OK, f"Job {job_id} ran."), *found]
        detail = f"Job {job_id} is {state}, and its output is not all here."
        cure = f"The nodes may not see {self._folder.parent}. Work in a shared folder."
        return [Finding("job", Verdict.FAILED, detail, cure), *found]

    def _submit(self, script: str, options: Sequence[str]) -> str:
        from orchestrator.backends.slurm.executor import sbatch  # submitit is slow to import.

        output = str(self._output).replace("%", "%%")
        options = [*options, "--time=5", f"--job-name={self.name}", f"--output={output}"]
        try:
            return sbatch(script, options, self._folder)
        except Refused as refusal:
            with suppress(Refused):  # Some partitions take no job without a GPU.
                return sbatch(script, [*options, "--gres=gpu:1"], self._folder)
            raise refusal

    def _await(self, job_id: str, phase: Phase, seconds: float) -> tuple[str, str]:
        """The job's state and Slurm's reason, once it has left the phase or the time is up."""
        began = time.monotonic()
        while True:
            listed = slurm("squeue", "-h", "-t", "all", f"--name={self.name}", "-o", "%i|%T|%r")
            ours = (line[1:] for line in table(listed, 3) if line[0] == job_id)
            state, why = next(ours, ["COMPLETED", ""])
            waited = time.monotonic() - began
            if _phase(state) is not phase or waited >= seconds:
                return state, why
            time.sleep(min(5, 0.5 + waited / 10))

    def _read(self, probes: Sequence[Probe]) -> list[Finding]:
        deadline = time.monotonic() + NFS_LAG
        while True:
            said = self._output.read_text(errors="replace") if self._output.exists() else ""
            found = _findings(probes, said)
            if len(found) == len(probes) or time.monotonic() > deadline:
                return found
            time.sleep(0.5)


def _phase(state: str) -> Phase:
    return STATES.get(state, (Phase.UNFAMILIAR, None))[0]


def _script(probes: Sequence[Probe]) -> str:
    calls = (f"probe {number} {shlex.quote(probe.code)}\n" for number, probe in enumerate(probes))
    return _SCRIPT + "".join(calls)


def _findings(probes: Sequence[Probe], output: str) -> list[Finding]:
    answers = {int(line[1]): line[2:] for line in table(output, 4) if line[0] == "probe"}
    return [probes[number].finding(*answer) for number, answer in answers.items()]
