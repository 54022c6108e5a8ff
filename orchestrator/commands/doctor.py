"""`doctor`: whether sweeps will work at this site, and what to change if not."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import asdict

from orchestrator.backends.interface import BackendError
from orchestrator.backends.probes import Finding, Verdict
from orchestrator.backends.slurm import doctor as trial
from orchestrator.backends.slurm.commands import slurm
from orchestrator.backends.survey import Survey
from orchestrator.commands.show import script_of
from orchestrator.commands.status import overview
from orchestrator.config.file import SHARED_CONFIG, Config, load_config, settings_of
from orchestrator.model.script import Resources
from orchestrator.model.site import Site
from orchestrator.model.units import brief_time, count
from orchestrator.render.resources import Requests
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

# What the trial job shares with the rows. It leaves out their size.
_PLACING = ("partition", "account", "qos", "constraint", "reservation")


class Examination(Struct, frozen=True):
    sweep: str | None
    backend: str
    site: str | None
    findings: list[Finding]

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict is Verdict.FAILED]

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"ok": not self.failed}


def examine(
    sheet: Path | None = None, *, wait: float = 120, tell: Callable[[str], None] = lambda _: None
) -> Examination:
    """For a sheet, or else for this folder. `wait` is the time that the trial job has to start."""
    sheet = sheet and sheet.expanduser().resolve()
    name = sheet.stem if sheet else None
    config = load_config(sheet or Path.cwd() / SHARED_CONFIG)
    try:
        site = Survey(config.backend).capped_site(config.resources.qos)
    except BackendError as error:
        said = str(error).splitlines()[0].removesuffix(" Nothing was submitted.")
        cure = 'Try again later, or set backend = "local" to run on this machine.'
        return Examination(name, "slurm", None, [Finding("slurm", Verdict.FAILED, said, cure)])
    options = _options_of_a_row(sheet) if sheet else _options_of_the_config(config, site)
    with ExitStack() as stack:
        marked, findings = _mark_folders(_folders(sheet, config), stack)
        probes = [*map(trial.folder_probe, marked, marked.values()), trial.python_probe()]
        probes += trial.container_probes(config)
        if site.backend == "local":
            findings += [_machine(site, config), *trial.run_here(probes)]
            return Examination(name, site.backend, site.name, findings)
        rows = Resources(options=options)
        keeper = settings_of(config, rows.option("account")).keeper_options
        findings += _cluster(site, config, rows, keeper)
        if marked:
            job = stack.enter_context(trial.SlurmTrial(next(iter(marked.values())), tell))
            probes.append(trial.srun_probe())
            probes += [trial.sbatch_probe(job.name, keeper)] * config.slurm.keeper
            placing = [each for each in options if each[2:].partition("=")[0] in _PLACING]
            findings += job.run(probes, placing, wait)
    return Examination(name, site.backend, site.name, findings)


def _options_of_a_row(sheet: Path) -> tuple[str, ...]:
    paths = Paths.of_sheet(sheet)
    rows = [entry for entry in overview(paths, sheet).entries if entry.row]
    return script_of(paths, sheet, rows[0]).options if rows else ()


def _options_of_the_config(config: Config, site: Site) -> tuple[str, ...]:
    named = {name: str(v) for name, v in asdict(config.resources).items() if v is not None}
    constant = {name: text for name, text in named.items() if "{" not in text}
    return Requests(config.slurm, site).resolve(constant).options


def _folders(sheet: Path | None, config: Config) -> list[Path]:
    """Those that hold the logs, the state and the runs, or in which they would be made."""
    paths = Paths.of_sheet(sheet) if sheet else None
    state = paths and load_state(paths)
    workdir = paths.located(state.workdir) if paths and state else Path.cwd()
    runs = workdir / Path(os.path.expandvars(config.run_root)).expanduser()
    existing = next(folder for folder in (runs, *runs.parents) if folder.is_dir())
    return list(dict.fromkeys([workdir, sheet.parent if sheet else workdir, existing]))


def _mark_folders(folders: list[Path], stack: ExitStack) -> tuple[dict[Path, Path], list[Finding]]:
    marked, findings = {}, []
    for folder in folders:
        try:
            mark = TemporaryDirectory(None, ".sweep-doctor-", folder, ignore_cleanup_errors=True)
            marked[folder] = Path(stack.enter_context(mark))
        except OSError as error:
            cure = "Work in a folder of your own, and point run_root at one."
            findings.append(Finding("folder", Verdict.FAILED, f"{folder}: {error.strerror}.", cure))
    return marked, findings


def _machine(site: Site, config: Config) -> Finding:
    machine = site.partitions[site.name]
    why = "There is no sbatch on PATH" if config.backend == "auto" else "The backend is local"
    has = f"{count(machine.cpus, 'CPU')} and {count(machine.gpus, 'GPU')}"
    return Finding("machine", Verdict.OK, f"{why}, so rows run here, on {has}.")


def _cluster(
    site: Site, config: Config, rows: Resources, keeper: Sequence[str]
) -> Iterator[Finding]:
    partition = (rows.option("partition") or site.default_partition or "").partition(",")[0]
    yield _limits(site, config)
    yield _accounting(site)
    if partition in site.partitions:
        yield from _partition(site, partition)
    yield _accepted("rows", rows.options, "Mend [resources], or options under [slurm].")
    if config.slurm.keeper:
        cure = (
            "It needs one CPU for ten minutes. Set keeper_partition, keeper_account or keeper_qos "
            "under [slurm]; or keeper = false, and leave `sweep watch` running."
        )
        yield _accepted("keeper", keeper, cure)


def _limits(site: Site, config: Config) -> Finding:
    asked, cap = config.slurm.max_queued, site.max_jobs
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
