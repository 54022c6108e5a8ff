import os
import signal
from contextlib import ExitStack

import pytest

from orchestrator import Sweep
from orchestrator.model.units import count
from tests import public_data, testbed
from tests.project import Project
from tests.render.rendering import FILES

# A test that uses one of these fixtures gets the marker, by which `make test-fast` leaves it out.
MARKER_OF_FIXTURE = {
    "slurm": "slurm",
    "cluster": "slurm",
    "own_cluster": "slurm",
    "browser": "browser",
    "local": "processes",
    "wheel": "processes",
}


def pytest_collection_modifyitems(items):
    for item in items:
        # A test of both backends names its fixture in the parameter `backend`.
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        for fixture in MARKER_OF_FIXTURE.keys() & {*item.fixturenames, backend}:
            item.add_marker(MARKER_OF_FIXTURE[fixture])
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(1800))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    number = sum(public_data.ABSENT in str(report.longrepr) for report in skipped)
    terminalreporter.write_line(
        f"{count(number, 'test')} skipped for want of the public data in ../shared/data.",
        yellow=number > 0,
    )


def pytest_configure():
    """Undo the ignoring of signals by `nohup` or `&`, which each tested process would inherit."""
    for number, default in [
        (signal.SIGHUP, lambda *_: None),  # Unlike SIG_IGN, a handler is not inherited.
        (signal.SIGQUIT, lambda *_: None),
        (signal.SIGINT, signal.default_int_handler),
    ]:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, default)


@pytest.fixture(autouse=True)
def _no_other_cluster(monkeypatch):
    """Whatever the machine has, a test reaches only a testbed and sees no GPU."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH_", "SWEEP_JOB")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def _needs_testbed():
    if why := testbed.obstacle():
        (pytest.fail if os.environ.get("SWEEP_REQUIRE_SLURM") else pytest.skip)(why)


@pytest.fixture(scope="session")
def cluster():
    _needs_testbed()
    with testbed.Testbed() as bed:
        yield bed


@pytest.fixture
def local(tmp_path):
    """A project on the local backend."""
    project = Project(tmp_path, "local")
    yield project
    project.close()


@pytest.fixture
def slurm(tmp_path, cluster):
    """A project on the shared testbed, which is empty and whole at the start of each test."""
    yield Project(tmp_path, "slurm", cluster.env)
    cluster.up()
    cluster.clear()


@pytest.fixture
def own_cluster(tmp_path):
    """Gives a project and a testbed of its own, started with the options given."""
    _needs_testbed()
    with ExitStack() as stack:

        def start(**options):
            bed = stack.enter_context(testbed.Testbed(**options))
            return Project(tmp_path, "slurm", bed.env), bed

        yield start


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Writes `s.csv` and its config, for the local backend."""
    monkeypatch.chdir(tmp_path)

    def make(sheet, config):
        (tmp_path / "s.csv").write_text(sheet)
        (tmp_path / "s.toml").write_text(config)
        return Sweep("s.csv")

    (tmp_path / "sweep.toml").write_text('backend = "local"')
    return make


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    """Renders row 0 of a sheet, for a cluster of 8-GPU nodes that is not there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "/nonexistent")
    (tmp_path / "sweep.toml").write_text('backend = "slurm"\n[slurm]\ngpus_per_node = 8\n')
    for name in FILES:
        (tmp_path / name).touch()

    def render(config, sheet="n\n1\n", idx=0):
        (tmp_path / "s.csv").write_text(sheet)
        if config is not None:
            (tmp_path / "s.toml").write_text(config)
        return Sweep(tmp_path / "s.csv").script(idx)

    return render
