"""`sweep doctor` on Slurm: what the cluster says of its rules, and what a trial job finds."""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator.backends.probes import (
    PATIENCE,
    Finding,
    Probe,
    TrialSpec,
    Verdict,
    config_lines,
    findings_in,
    script_of,
)
from orchestrator.backends.slurm.commands import SlurmCall, slurm, table
from orchestrator.backends.slurm.executor import meaning_of, sbatch
from orchestrator.backends.slurm.job_scripts import keeper_variables
from orchestrator.backends.slurm.options import parse_options, spell_options
from orchestrator.backends.slurm.site import private_data
from orchestrator.backends.slurm.states import listing
from orchestrator.model.errors import BackendError, Refused
from orchestrator.model.holds import CannotStart
from orchestrator.model.script import Request
from orchestrator.model.settings import Settings
from orchestrator.model.site import Listing, Phase, Site
from orchestrator.model.units import brief_time, count
from orchestrator.policy.packs import node_for

NFS_LAG = 10  # Seconds for which a file that a node wrote may stay unseen here.
KEEPER_WAIT = 60  # The most seconds to wait for a job like the keeper's to start.

# What the trial job shares with the rows. It leaves out their size.
_PLACING = ("partition", "account", "qos", "constraint", "reservation", "wckey", "comment")
_A_GPU = "--gres=gpu:1"
# Options that sites often demand, with the keys under [resources] that give them.
_DEMANDED: list[tuple[list[str], dict[str, object]]] = [
    (["--time=1:00:00"], {"time": "1:00:00"}),
    ([_A_GPU], {"gpus": 1}),
    (["--time=1:00:00", _A_GPU], {"time": "1:00:00", "gpus": 1}),
]
_NO_KEEPER = config_lines("slurm", keeper=False)


def examine(site: Site, spec: TrialSpec) -> Iterator[Finding]:
    rows, settings = spec.request, spec.settings
    partition = (rows.queue or site.default_partition or "").partition(",")[0]
    yield _limits(site, settings)
    yield _accounting(site)
    yield from _privacy(site)
    if partition in site.partitions:
        yield from _partition(site, partition)
    yield from _billing(site, rows, settings)
    yield _rows(rows.native)
    if spec.folder:
        placing = [each for each in rows.native if each[2:].partition("=")[0] in _PLACING]
        with SlurmTrial(spec.folder, spec.tell) as trial:
            if settings.keeper:
                yield _keeper(trial, settings, placing, min(spec.wait, KEEPER_WAIT))
            yield from _nodes(trial, spec, placing)


def _limits(site: Site, settings: Settings) -> Finding:
    asked, cap = settings.max_queued, site.max_jobs
    if asked and cap and asked > cap:
        detail = f"max_queued is {asked}, but you may have {count(cap, 'job')} at once."
        return Finding("limits", Verdict.WARNING, detail, "Remove it from [slurm].")
    jobs = f"You may have {count(cap, 'job')} at once" if cap else "No cap on jobs was found"
    return Finding("limits", Verdict.OK, f"{jobs}. An array holds {site.largest_batch:,}.")


def _accounting(site: Site) -> Finding:
    loss = "Rows still run and resume, but a job killed without notice may get a vaguer reason."
    if not site.accounting:
        return Finding("accounting", Verdict.WARNING, "This cluster keeps none.", loss)
    try:
        slurm("sacct", "-XnP", "-S", "now-60", "-o", "JobID")
    except BackendError as error:
        return Finding("accounting", Verdict.WARNING, str(error), loss)
    return Finding("accounting", Verdict.OK, "sacct answers.")


def _privacy(site: Site) -> Iterator[Finding]:
    if not site.partitions:
        detail = "This cluster hides its nodes, so no request is checked before it is sent."
        cure = "To spread a row over several nodes, say how many GPUs a node has:"
        yield Finding(
            "partition", Verdict.WARNING, detail, cure + config_lines("slurm", gpus_per_node=8)
        )
    with suppress(BackendError):
        if "jobs" in private_data():
            detail = "Your jobs are hidden from colleagues, who see what the sweep's files say."
            yield Finding("privacy", Verdict.OK, detail)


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


def _billing(site: Site, rows: Request, settings: Settings) -> Iterator[Finding]:
    if (node := node_for(rows, site)).whole_nodes:
        whole = f"A job is billed for all {count(node.gpus, 'GPU')} of each of its nodes."
        if rows.idle_gpus:
            cure = "Let rows that are smaller than a node share one:"
            detail = f"{whole} A row leaves {rows.idle_gpus} of them idle."
            yield Finding(
                "billing", Verdict.WARNING, detail, cure + config_lines("slurm", pack=True)
            )
        else:
            yield Finding("billing", Verdict.OK, f"{whole} Smaller rows share a node.")
    asked = parse_options(map(shlex.quote, settings.keeper_options))
    node = node_for(Request(queue=asked.get("partition")), site)
    if settings.keeper and node.whole_nodes and node.gpus:
        detail = f"Each pass of the keeper would be billed for {count(node.gpus, 'GPU')}."
        cure = "Do without it, and leave `sweep watch` running on a login node:" + _NO_KEEPER
        offers = sorted(site.partitions.items(), key=lambda p: p[0] != site.default_partition)
        by_size = sorted(offers, key=lambda each: (each[1].gpus, each[1].cpus))
        for name in (name for name, offer in by_size if not (offer.whole_nodes and offer.gpus)):
            if not _refusal(spell_options(asked | {"partition": name})):
                cure = "This takes no GPU:" + config_lines("slurm", keeper_partition=name)
                break
        yield Finding("keeper's bill", Verdict.WARNING, detail, cure)


def _rows(options: Sequence[str]) -> Finding:
    request = " ".join(options) or "a job with no options"
    if not (refusal := _refusal(options)):
        return Finding("rows", Verdict.OK, f"Slurm would accept {request}.")
    keys = next((keys for added, keys in _DEMANDED if not _refusal([*options, *added])), None)
    cure = "It accepts this:" + config_lines("resources", **keys) if keys else _cure(refusal)
    return Finding("rows", Verdict.FAILED, f"Slurm refuses {request} ({refusal}).", cure)


def _refusal(options: Sequence[str]) -> str | None:
    question = SlurmCall("sbatch", "--test-only", *options, "--wrap=true")
    try:
        question.answer()
    except BackendError as error:
        return str(meaning_of(question.complaint) if question.complaint else error)
    return None


def _cure(objection: str) -> str:
    if allowed := re.search(r"Job's (account|QOS) not permitted.* allows ([^, ]+)", objection):
        keys = {allowed[1].lower(): allowed[2]}
        return "Name one that the partition allows:" + config_lines("resources", **keys)
    return "Mend partition, account, qos or the size under [resources], or options under [slurm]."


def _keeper(trial: "SlurmTrial", settings: Settings, placing: list[str], wait: float) -> Finding:
    """Only a real job shows a limit that leaves it pending, which `--test-only` accepts."""

    def attempt(options: Sequence[str]) -> Listing:
        return trial.start("#!/bin/bash\n", options, wait, keeper_variables())

    asked = settings.keeper_options
    try:
        job = attempt(asked)
    except BackendError as error:
        objection = str(error)
    else:
        if job.phase is Phase.PENDING:
            detail = f"A job like the keeper's did not start in {wait:.0f} s ({job.detail})."
            return Finding("keeper", Verdict.UNKNOWN, detail, "Try again when there is room.")
        return Finding("keeper", Verdict.OK, f"A job with {' '.join(asked)} started.")
    cure = "Set keeper_partition, keeper_account or keeper_qos under [slurm]."
    for added in dict.fromkeys(filter(None, [tuple(placing), (_A_GPU,), (*placing, _A_GPU)])):
        options = spell_options(parse_options(map(shlex.quote, [*asked, *added])))
        with suppress(BackendError):
            attempt(options)
            cure = "Slurm takes it with this:" + config_lines("slurm", keeper_options=options)
            break
    cure += "\nOr do without a keeper:" + _NO_KEEPER
    return Finding("keeper", Verdict.FAILED, f"The keeper could not run: {objection}.", cure)


def _nodes(trial: "SlurmTrial", spec: TrialSpec, placing: list[str]) -> list[Finding]:
    """What a job finds where the rows would run."""

    def attempt(*added: str) -> list[Finding]:
        options = [*placing, "--time=5", *added]
        submits = sbatch_probe(trial.name, options)
        probes = [*spec.probes, srun_probe(), saving_probe(trial.folder), submits]
        return trial.run(probes, options, spec.wait)

    try:
        found = attempt()
    except Refused as refusal:
        try:
            found = attempt(_A_GPU)
        except BackendError as error:
            said = str(error if "GRES" in str(refusal) else refusal)
            return [Finding("job", Verdict.FAILED, said, _cure(said))]
        if not any("gpu" in each for each in spec.request.native):
            cure = "Give every row one:" + config_lines("resources", gpus=1)
            found.append(Finding("gpu", Verdict.FAILED, f"A job needs a GPU: {refusal}.", cure))
    except BackendError as error:
        return [Finding("job", Verdict.FAILED, str(error), "Try again.")]
    if spec.settings.keeper:
        return found
    watch = "Leave `sweep watch` running on a login node, to send the rows that wait."
    return [
        replace(each, verdict=Verdict.WARNING, cure=watch)
        if (each.check, each.verdict) == ("sbatch", Verdict.FAILED)
        else each
        for each in found
    ]


def srun_probe() -> Probe:
    return Probe(
        "srun",
        "srun --nodes=1 --ntasks=1 --overlap --export=ALL true",
        "A job can start a step.",
        "Every job needs srun --overlap. Show this error to the site's administrators.",
    )


def saving_probe(folder: Path) -> Probe:
    """A real preemption cannot be asked for, so the job is sent the signal that one would send."""
    rehearsal = [sys.executable, "-P", "-m", "orchestrator.runner.rehearsal", str(folder)]
    with suppress(BackendError):
        if "send_user_signal" in slurm("scontrol", "show", "config"):
            rehearsal.append("--user-signal")
    return Probe(
        "saving",
        shlex.join(rehearsal),
        "A trainer that was sent this site's notice of a preemption saved.",
        "A preempted row would lose its steps. Have the trainer save at intervals.",
        "Rows of one node are not affected, unless their own script calls srun. Have the others "
        "save at intervals too, or ask the administrators for proctrack/cgroup.",
    )


def sbatch_probe(name: str, options: Sequence[str]) -> Probe:
    held = ["sbatch", *options, "--hold", f"--job-name={name}", "--output=/dev/null"]
    outside_a_job = "unset $(compgen -e SLURM_ | grep -vE 'CONF|JWT|CLUSTERS')"
    return Probe(
        "sbatch",
        f"{outside_a_job}; {shlex.join(held)} --wrap=true",
        "A job can submit another, as a pass does.",
        "Leave `sweep watch` running on a login node, in the keeper's place:" + _NO_KEEPER,
    )


class SlurmTrial:
    """A context in which trial jobs, and any that they submit, may exist."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self.name = f"sweep-doctor-{os.urandom(4).hex()}"
        self.folder, self._tell = folder, tell

    def __enter__(self) -> "SlurmTrial":
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()

    def start(
        self, script: str, options: Sequence[str], wait: float, env: Mapping[str, str] = os.environ
    ) -> Listing:
        """The job, once it has started or the time is up. Raises Refused if it never would."""
        self._cancel()  # An earlier trial would count against the cap on jobs.
        output = str(self.folder).replace("%", "%%") + "/%j.out"
        options = [*options, f"--job-name={self.name}", f"--output={output}"]
        job_id = sbatch(script, options, self.folder, env)
        self._tell(f"Waiting up to {wait:.0f} s for trial job {job_id} to start.")
        job = self._await(job_id, Phase.PENDING, wait)
        if job.obstacle:
            raise Refused(str(CannotStart(job.detail, job.code)))
        return job

    def run(self, probes: Sequence[Probe], options: Sequence[str], wait: float) -> list[Finding]:
        job = self.start(script_of(probes), options, wait)
        name = f"Job {job.id}"
        if job.phase is Phase.PENDING:
            detail = f"{name} did not start in {wait:.0f} s ({job.detail}), so no node was tried."
            return [Finding("job", Verdict.UNKNOWN, detail, "Give it longer with --wait.")]
        job = self._await(job.id, Phase.RUNNING, PATIENCE * (len(probes) + 1))
        found = self._read(probes, self.folder / f"{job.id}.out")
        if len(found) == len(probes):
            return [Finding("job", Verdict.OK, f"{name} ran."), *found]
        detail = f"{name} is {job.detail}, and its output is not all here."
        cure = f"The nodes may not see {self.folder.parent}. Work in a shared folder."
        return [Finding("job", Verdict.FAILED, detail, cure), *found]

    def _cancel(self) -> None:
        try:
            slurm("scancel", f"--name={self.name}")
        except BackendError as error:
            self._tell(f"{error}. A job may be left: scancel --name={self.name}")

    def _await(self, job_id: str, phase: Phase, seconds: float) -> Listing:
        """The job, once it has left the phase or met an obstacle, or the time is up."""
        began = time.monotonic()
        while True:
            listed = slurm(
                "squeue", "--all", "-h", "-t", "all", f"--name={self.name}", "-o", "%i|%T|%r"
            )
            ours = (line[1:] for line in table(listed, 3) if line[0] == job_id)
            state, why = next(ours, ["COMPLETED", ""])
            job, waited = listing(job_id, state, why, os.getuid()), time.monotonic() - began
            if job.phase is not phase or job.obstacle or waited >= seconds:
                return job
            time.sleep(min(5, 0.5 + waited / 10))

    def _read(self, probes: Sequence[Probe], output: Path) -> list[Finding]:
        deadline = time.monotonic() + NFS_LAG
        while True:
            said = output.read_text(errors="replace") if output.exists() else ""
            found = findings_in(probes, said)
            if len(found) == len(probes) or time.monotonic() > deadline:
                return found
            time.sleep(0.5)
