"""A real two-node Kubernetes cluster, for tests and benchmarks."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from tests.testbed import free_ports, users

SCRIPT = Path(__file__).with_name("kube-testbed")
TOOLS = Path("/var/cache/sweep-testbed/kubernetes")  # `install-packages` installs them.
PROGRAMS = ("containerd", "runc", "socat", "ip", "ss", "pgrep", "openssl", "jq", "catatonit")
IMAGE = "localhost/host:1"
NODES = ("node1", "node2")
# What pods need of this machine. A virtual environment may hold links to another's packages.
MOUNTS = {
    SCRIPT.parents[2],
    Path(sys.prefix),
    Path(sys.base_prefix),
    Path(msgspec.__file__).resolve().parents[1],
}


def obstacle() -> str | None:
    """Why the testbed cannot run here, if it cannot."""
    if os.geteuid() != 0:
        return "the Kubernetes testbed needs root"
    path = f"{os.environ['PATH']}:/usr/sbin"
    missing = [name for name in PROGRAMS if not shutil.which(name, path=path)]
    if missing or not (TOOLS / "installed").exists():
        return f"the Kubernetes testbed needs {', '.join(missing) or TOOLS}; see install-packages"
    return users.obstacle()


class Cluster:
    """All its state is in `folder`, so several processes can share one. `env` is its user's."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.shared = folder, folder / "shared"
        path = os.environ["PATH"].split(":")
        # With a closed folder on the PATH, a missing program is "Permission denied".
        path = [entry for entry in path if not users.closed_above(Path(entry).resolve() / "x")]
        self.env = {
            "TESTBED_USER": users.USER,
            "USER": users.USER,
            "LOGNAME": users.USER,
            "HOME": str(folder / "home"),
            "KUBECONFIG": str(folder / "home/user.conf"),
            "PATH": ":".join([*path, str(TOOLS / "bin")]),
        }

    @property
    def has_started(self) -> bool:
        return (self.folder / "home").exists()

    def start(self) -> None:
        """With the service account `sweep`, as the guide has an administrator set it up."""
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o755)
        self.up()
        guide = (SCRIPT.parents[2] / "docs/guides/run-on-kubernetes.md").read_text()
        rights = guide.partition("```yaml\n")[2].partition("```")[0]
        self.kubectl("apply", "-f", "-", given=rights.replace("ml}", "default}"))
        (home := self.folder / "home").mkdir()
        shutil.copy(self.folder / "user.conf", home)
        users.hand_over(home)

    def stop(self) -> None:
        if (self.folder / "run").exists():
            self.halt()
        shutil.rmtree(self.folder, ignore_errors=True)

    def halt(self) -> None:
        """As `stop`, but its logs are kept."""
        self._script("down")

    def up(self) -> None:
        """Start whatever is not running, such as a failed node."""
        self._script("up")

    def preempt(self, pod: str) -> None:
        """Preempt every pod with GPUs on this pod's node, and wait until the node was taken."""
        self._script("preempt", pod)

    def fail(self, node: str) -> None:
        self._script("fail", node)

    def mend(self) -> None:
        """Bring back the nodes that have failed, and wait for those that were frozen."""
        tainted = self.kubectl("get", "nodes", "-o=jsonpath={.items[*].spec.taints}")
        if tainted or not all((self.folder / "run" / node).exists() for node in NODES):
            self.up()

    @contextmanager
    def frozen(self, daemon: str, *programs: str) -> Iterator[None]:
        """Suspend those processes of a node, or of `control`, that have one of these words."""
        leader = psutil.Process(int((self.folder / "run" / daemon).read_text()))
        chosen = []
        for process in leader.children(recursive=True):
            with suppress(psutil.Error):
                if set(programs) & set(process.cmdline()):
                    process.suspend()
                    chosen.append(process)
        try:
            yield
        finally:
            for process in chosen:
                with suppress(psutil.Error):
                    process.resume()

    def occupy(self, gpus: int) -> None:
        """Start the pod `occupant`, which holds these GPUs."""
        container = {
            "name": "main",
            "image": IMAGE,
            "resources": {"limits": {"nvidia.com/gpu": gpus}},
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "occupant"}}
        self.kubectl(
            "create", "-f", "-", given=json.dumps(pod | {"spec": {"containers": [container]}})
        )

    def evict(self, pod: str) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        address = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        self.kubectl("create", "--raw", address, "-f", "-", given=json.dumps(eviction))

    def suspend(self, job: str, suspended: bool = True) -> None:
        """As Kueue does."""
        self.kubectl("patch", "job", job, "-p", json.dumps({"spec": {"suspend": suspended}}))

    def new_folder(self) -> Path:
        """On the claim."""
        return Path(tempfile.mkdtemp(dir=self.shared))

    def table(self, **keys: object) -> str:
        """The config's table for this cluster. Further keys are given as TOML."""
        named = {
            "image": IMAGE,
            "claim": "shared",
            "mount": self.shared,
            "service_account": "sweep",
        }
        lines = {key: f'"{value}"' for key, value in named.items()} | keys
        return "[kubernetes]\n" + "".join(f"{key} = {value}\n" for key, value in lines.items())

    def kubectl(self, *arguments: str, given: str = "") -> str:
        """As the administrator."""
        admin = [f"--kubeconfig={self.folder}/admin.conf", f"--cache-dir={self.folder}/state/cache"]
        return _run([str(TOOLS / "bin/kubectl"), *admin, *arguments], given)

    def names(self, kind: str, *filters: str) -> list[str]:
        return self.kubectl("get", kind, *filters, "-o=jsonpath={.items[*].metadata.name}").split()

    def pods(self, idx: int = 0) -> list[str]:
        """The running pods of a row, by rank."""
        return self.names("pods", f"-l=sweep-row={idx}", "--field-selector=status.phase=Running")

    def clear(self) -> None:
        """Remove what a test has made. A keeper may create a Job meanwhile."""
        deadline = time.monotonic() + 60
        kinds = "jobs,pods,resourcequotas,secrets"
        while self.names(kinds):
            if time.monotonic() > deadline:
                raise RuntimeError("the cluster will not empty")
            self.kubectl("delete", kinds, "--all", "--force", "--grace-period=0", "--wait=false")

    def _script(self, verb: str, *arguments: str) -> None:
        port = self.folder / "port"
        if not port.exists():
            port.write_text(str(free_ports(1)))
        mounts = sorted(str(each) for each in MOUNTS if not each.is_relative_to("/usr"))
        options = [f"TESTBED_PORT={port.read_text()}", f"TESTBED_MOUNTS={' '.join(mounts)}"]
        _run(["env", *options, str(SCRIPT), verb, str(self.folder), *arguments])


def _run(command: list[str], given: str = "") -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, umask=0o022)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}: {done.stdout}{done.stderr}")
    return done.stdout.strip()
