"""`doctor`: whether sweeps will work at this site, and what to change if not."""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import asdict

from orchestrator.backends.choice import scheduler_for
from orchestrator.backends.probes import Finding, Probe, TrialSpec, Verdict
from orchestrator.backends.survey import Survey
from orchestrator.commands.show import script_of
from orchestrator.commands.status import overview
from orchestrator.config.file import SHARED_CONFIG, Config, load_config, settings_of
from orchestrator.model.script import Request, Script
from orchestrator.model.site import Site
from orchestrator.store.mounts import UnsafeMount, refuse_unsafe_mount
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state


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
    """Check a sheet, or else this folder. The trial job has `wait` seconds to start."""
    sheet = sheet and sheet.expanduser().resolve()
    name = sheet.stem if sheet else None
    config = load_config(sheet or Path.cwd() / SHARED_CONFIG)
    survey = Survey(config.backend, config)
    site = survey.capped_site(config.resources.qos)
    if survey.unreachable:
        cure = 'Try again later, or set backend = "local" to run on this machine.'
        finding = Finding(site.backend, Verdict.FAILED, f"{survey.unreachable}.", cure)
        return Examination(name, site.backend, None, [finding])
    request = _request_of_a_row(sheet) if sheet else _request_of_the_config(config, site)
    with ExitStack() as stack:
        marked, findings = _mark_folders(_folders(sheet, config), stack)
        probes = [*map(_folder_probe, marked, marked.values()), _python_probe()]
        home = sheet.parent if sheet else Path.cwd()
        findings += _unsafe_mount(home)
        probes.append(_mount_probe(home))
        spec = TrialSpec(
            request=request,
            settings=settings_of(config, site, request),
            probes=probes + _container_probes(config),
            folder=next(iter(marked.values()), None),
            backend_was_named=config.backend != "auto",
            wait=wait,
            tell=tell,
        )
        findings += scheduler_for(site).examine(site, spec)
    return Examination(name, site.backend, site.name, findings)


def _request_of_a_row(sheet: Path) -> Request:
    paths = Paths.of_sheet(sheet)
    found = overview(paths, sheet)
    rows = [entry.idx for entry in found.entries if entry.row]
    return script_of(paths, found, rows[0], None).request if rows else Request()


def _request_of_the_config(config: Config, site: Site) -> Request:
    named = {name: str(v) for name, v in asdict(config.resources).items() if v is not None}
    constant = {name: text for name, text in named.items() if "{" not in text}
    return scheduler_for(site).requests(site, config, None).resolve(constant, Script(""))


def _folders(sheet: Path | None, config: Config) -> list[Path]:
    """The folders that hold the logs, the state and the runs, or in which those will be made."""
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


def _folder_probe(folder: Path, marked: Path) -> Probe:
    """`marked` was made in `folder` just now. A node that has a folder of its own will lack it."""
    return Probe(
        "folder",
        f"cd {shlex.quote(str(marked))} && touch a && ln a b && ln -s a c && mv b d",
        f"Jobs can write to {folder}.",
        f"Jobs must see {folder} under that path, write to it and make links in it. "
        "Work in a shared folder, and point run_root at one.",
    )


def _unsafe_mount(folder: Path) -> list[Finding]:
    try:
        refuse_unsafe_mount(folder)
    except UnsafeMount as error:
        return [Finding("mount", Verdict.FAILED, f"{error}.")]
    return []


def _mount_probe(folder: Path) -> Probe:
    check = "import orchestrator.store.mounts as m, sys; m.refuse_unsafe_mount(m.Path(sys.argv[1]))"
    return Probe(
        "mount",
        _in_python(check, str(folder)),
        "Jobs see each other's writes there.",
        "No job will start in this folder.",
    )


def _python_probe() -> Probe:
    imports = "import orchestrator.keeper, orchestrator.runner.supervisor"
    return Probe(
        "python",
        _in_python(imports),
        f"Jobs can run {sys.executable}.",
        "Install sweep with a Python that lies in a shared folder and runs on the nodes.",
    )


def _in_python(code: str, *arguments: str) -> str:
    """A backend whose jobs may have another Python than ours names it in SWEEP_PYTHON."""
    words = shlex.join(["-P", "-c", code, *arguments])
    return f'python={shlex.quote(sys.executable)}; "${{SWEEP_PYTHON:-$python}}" {words}'


def _container_probes(config: Config) -> list[Probe]:
    """There is no probe if `setup` may load the runtime, since `setup` is not safe to run here."""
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
