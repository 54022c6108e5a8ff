import fcntl
import functools
import os
import signal
import sys
import warnings
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from orchestrator import Sweep
from orchestrator.backends.local.scheduler import LocalScheduler
from orchestrator.model.units import count
from tests import public_data, testbed
from tests.project import KubernetesProject, Project, await_idle_keepers
from tests.render.rendering import FILES
from tests.testbed import kubernetes as kubernetes_testbed
from tests.testbed import users

# A test that uses one of these fixtures gets the marker, by which `make test-fast` leaves it out.
MARKER_OF_FIXTURE = {
    "slurm": "slurm",
    "cluster": "slurm",
    "own_cluster": "slurm",
    "kubernetes": "kubernetes",
    "browser": "browser",
    "local": "processes",
    "wheel": "processes",
}


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("main_flow"):
        metafunc.parametrize("slurm_release", ["current", "debian"], indirect=True)


def pytest_collection_modifyitems(items):
    for item in items:
        # A test of both backends names its fixture in the parameter `backend`.
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        for fixture in MARKER_OF_FIXTURE.keys() & {*item.fixturenames, backend}:
            item.add_marker(MARKER_OF_FIXTURE[fixture])
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(1800))
    # These go first and together, so that their cluster lives briefly and they wait for no other.
    items.sort(key=lambda item: not item.get_closest_marker("kubernetes"))


def pytest_sessionfinish(session):
    """The run's first process stops the cluster, if the last of its tests has not."""
    if not hasattr(session.config, "workerinput"):
        kubernetes_testbed.Cluster(_kubernetes_folder(session.config)).stop()


def _kubernetes_folder(config):
    """The same for all the workers of a run."""
    first_process = os.getppid() if hasattr(config, "workerinput") else os.getpid()
    return Path(f"/tmp/sweep-kubernetes-{first_process}")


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
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NO_GCE_CHECK", "true")  # Google's library would ask a metadata server.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def _do_without(why, instead=pytest.skip):
    """Skip or warn for want of something, unless CI requires that nothing is wanting."""
    (pytest.fail if os.environ.get("SWEEP_REQUIRE_SLURM") else instead)(why)


@pytest.fixture(scope="session")
def _open_to_users(tmp_path_factory, pytestconfig):
    """Lets the ordinary users reach Python, the checkout and the tests' folders."""
    temporary = tmp_path_factory.getbasetemp()
    temporary.chmod(0o755)
    python = map(Path, [sys.prefix, sys.base_prefix, sys._base_executable])
    with users.reachable([temporary, *python, *pytestconfig.rootpath.glob("[!.]*")]):
        yield


@pytest.fixture(scope="session")
def slurm_user(request):
    """The name of the user who runs `sweep` and its jobs on a testbed."""
    if why := testbed.obstacle():
        _do_without(why)
    if why := users.obstacle():
        _do_without(f"the Slurm tests can run only as root: {why}", warnings.warn)
        return "root"
    request.getfixturevalue("_open_to_users")
    return users.USER


@pytest.fixture
def slurm_release(request, slurm_user):
    """The folder of the current Slurm (or of $TESTBED_SLURM), or None for Debian's own."""
    if getattr(request, "param", "current") == "debian":
        return None
    folder = Path(os.environ.get("TESTBED_SLURM") or testbed.CURRENT_SLURM)
    if (folder / "plugins").exists():
        return folder
    _do_without(f"there is no current Slurm in {folder}; `make test` unpacks it", warnings.warn)
    return None


@pytest.fixture(scope="session")
def _shared_testbed(slurm_user):
    """Gives the one testbed of a Slurm release, which is started at its first use."""
    with ExitStack() as stack:
        yield functools.cache(lambda slurm: stack.enter_context(testbed.Testbed(slurm, slurm_user)))


@pytest.fixture
def _use_testbed(tmp_path_factory, monkeypatch):
    """Puts a testbed's Slurm on the test's PATH, and gives its user the test's new folders."""
    mktemp = tmp_path_factory.mktemp

    def use(bed):
        def users_mktemp(*arguments, **options):
            folder = mktemp(*arguments, **options)
            users.hand_over(folder, bed.user)
            return folder

        monkeypatch.setattr(tmp_path_factory, "mktemp", users_mktemp)
        monkeypatch.setenv("PATH", bed.env["PATH"])
        return bed

    return use


@pytest.fixture
def cluster(_shared_testbed, _use_testbed, slurm_release):
    return _use_testbed(_shared_testbed(slurm_release))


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


@contextmanager
def _turn_on_the_cluster(request):
    """The run has one Kubernetes cluster, which one test uses at a time, and the last one stops."""
    folder = _kubernetes_folder(request.config)
    folder.mkdir(exist_ok=True)
    tests = sum(bool(each.get_closest_marker("kubernetes")) for each in request.session.items)
    with (folder / "turns").open("ab", buffering=0) as turns:
        fcntl.flock(turns, fcntl.LOCK_EX)
        cluster = kubernetes_testbed.Cluster(folder)
        try:
            yield cluster
        finally:
            turns.write(b".")
            if turns.tell() == tests:
                cluster.stop()


@pytest.fixture
def kubernetes(request):
    """A project on the claim of an empty cluster, which is its `cluster`.

    Not every machine lets a kubelet run, so these tests skip unless they are required.
    """
    do_without = pytest.fail if os.environ.get("SWEEP_REQUIRE_KUBERNETES") else pytest.skip
    if why := kubernetes_testbed.obstacle():
        do_without(why)
    request.getfixturevalue("_open_to_users")
    with _turn_on_the_cluster(request) as cluster:
        failure = cluster.folder / "failure"
        if not (cluster.has_started or failure.exists()):
            try:
                cluster.start()
            except RuntimeError as error:
                cluster.halt()
                failure.write_text(f"the Kubernetes testbed does not start here: {error}")
        if failure.exists():
            do_without(failure.read_text())
        yield KubernetesProject(cluster)
        cluster.mend()
        cluster.clear()


@pytest.fixture
def own_cluster(tmp_path, slurm_release, slurm_user, _use_testbed):
    """Gives a project and a testbed of its own, started with the options given."""
    with ExitStack() as stack:

        def start(**options):
            bed = stack.enter_context(testbed.Testbed(slurm_release, slurm_user, **options))
            return Project(tmp_path, "slurm", bed.env), _use_testbed(bed)

        yield start


@pytest.fixture
def colleague(slurm_user):
    """A second user's name, as in `slurm.sweep("status", user=colleague)`."""
    if slurm_user == "root":
        _do_without(users.obstacle())
    return users.COLLEAGUE


@pytest.fixture
def small_disk():
    """Mounts a disk that can be filled, as in `small_disk(slurm.folder / "logs").fill()`."""
    if why := users.mount_obstacle():
        _do_without(why)
    with ExitStack() as stack:
        yield lambda folder, **size: stack.enter_context(closing(users.SmallDisk(folder, **size)))


class QuietSweep(Sweep):
    def wait(self, *arguments, **options):
        overview = super().wait(*arguments, **options)
        await_idle_keepers(self.paths.base)
        return overview


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Writes `s.csv` and its config, for the local backend."""
    monkeypatch.chdir(tmp_path)

    def make(sheet, config):
        (tmp_path / "s.csv").write_text(sheet)
        (tmp_path / "s.toml").write_text(config)
        return QuietSweep("s.csv")

    (tmp_path / "sweep.toml").write_text('backend = "local"')
    return make


@pytest.fixture
def no_keeper(monkeypatch):
    """Rows that are submitted to the local backend stay queued."""
    monkeypatch.setattr(LocalScheduler, "start_keeper", lambda *_: "0")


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
