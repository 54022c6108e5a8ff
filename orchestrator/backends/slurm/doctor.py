"""`sweep doctor` on Slurm: what the cluster says of its rules, and what a trial job finds."""

import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.probes import (
    PATIENCE,
    Checkup,
    Finding,
    Probe,
    Verdict,
    findings_in,
    script_of,
)
from orchestrator.backends.slurm.commands import slurm, table
from orchestrator.backends.slurm.states import STATES
from orchestrator.model.errors import BackendError, Refused
from orchestrator.model.settings import Settings
from orchestrator.model.site import Phase, Site
from orchestrator.model.units import brief_time, count

NFS_LAG = 10  # Seconds for which a file that a node wrote may stay unseen here.

# What the trial job shares with the rows. It leaves out their size.
_PLACING = ("partition", "account", "qos", "constraint", "reservation")


def examine(site: Site, checkup: Checkup) -> Iterator[Finding]:
    rows, settings = checkup.request, checkup.settings
    partition = (rows.option("partition") or site.default_partition or "").partition(",")[0]
    yield _limits(site, settings)
    yield _accounting(site)
    if partition in site.partitions:
        yield from _partition(site, partition)
    yield _accepted("rows", rows.options, "Mend [resources], or options under [slurm].")
    if settings.keeper:
        cure = (
            "It needs one CPU for ten minutes. Set keeper_partition, keeper_account or keeper_qos "
            "under [slurm]; or keeper = false, and leave `sweep watch` running."
        )
        yield _accepted("keeper", settings.keeper_options, cure)
    if checkup.folder:
        with SlurmTrial(checkup.folder, checkup.tell) as job:
            probes = [*checkup.probes, srun_probe()]
            probes += [sbatch_probe(job.name, settings.keeper_options)] * settings.keeper
            placing = [each for each in rows.options if each[2:].partition("=")[0] in _PLACING]
            yield from job.run(probes, placing, checkup.wait)


def _limits(site: Site, settings: Settings) -> Finding:
    asked, cap = settings.max_queued, site.max_jobs
    if asked and cap and asked > cap:
        detail = f"max_queued is {asked}, but you may have {count(cap, 'job')} at once."
        return Finding("limits", Verdict.WARNING, detail, "Remove it from [slurm].")
    jobs = f"You may have {count(cap, 'job')} at once" if cap else "No cap on jobs was found"
    return Finding("limits", Verdict.OK, f"{jobs}. An array holds {site.max_array:,}.")


def _accounting(site: Site) -> Finding:
    loss = "Rows still run and resume, but a job killed without notice may get a vaguer reason."
    if not site.accounting:
        return Finding("accounting", Verdict.WARNING, "This cluster keeps none.", loss)
    try:
        slurm("sacct", "-XnP", "-S", "now-60", "-o", "JobID")
    except BackendError as error:
        return Finding("accounting", Verdict.WARNING, str(error), loss)
    return Finding("accounting", Verdict.OK, "sacct answers.")


def _partition(site: Site, name: str) -> Iterator[Finding]:
    offer = site.partitions[name]
    longest = f"up to {brief_time(offer.max_seconds)}" if offer.max_seconds else "no time limit"
    size = f"{count(len(offer.nodes), 'node')} of up to {count(offer.gpus, 'GPU')}"
    yield Finding("partition", Verdict.OK, f"{name}: {size}, {longest}.")
    try:
        said = dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "partition", name)))
    except BackendError:
        return
    if re.search("REQUEUE|CANCEL", said.get("PreemptMode", "")):
        grace = int(said.get("GraceTime", "0"))
        detail = f"{name} preempts jobs, with {grace} s of notice unless the QOS gives more."
        if grace >= 60:
            yield Finding("preemption", Verdict.OK, detail)
        else:
            cure = "That may be too short to save in, so have the trainer save at intervals too."
            yield Finding("preemption", Verdict.WARNING, detail, cure)


def _accepted(check: str, options: Sequence[str], cure: str) -> Finding:
    request = " ".join(options) or "a job with no options"
    try:
        slurm("sbatch", "--test-only", *options, "--wrap=true")
    except BackendError as error:
        return Finding(check, Verdict.FAILED, f"Slurm refuses {request} ({error}).", cure)
    return Finding(check, Verdict.OK, f"Slurm would accept {request}.")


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
            job_id = self._submit(script_of(probes), options)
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
            found = findings_in(probes, said)
            if len(found) == len(probes) or time.monotonic() > deadline:
                return found
            time.sleep(0.5)


def _phase(state: str) -> Phase:
    return STATES.get(state, (Phase.UNFAMILIAR, None))[0]
