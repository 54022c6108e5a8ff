"""A real four-node Slurm cluster on loopback, for tests and benchmarks."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.testbed import users

SCRIPT = Path(__file__).with_name("slurm-testbed")
PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "ss", "pgrep")
NODES = [f"127.0.0.{n}" for n in range(11, 15)]
CURRENT_SLURM = Path("/var/cache/sweep-testbed/forky")  # `install-packages` unpacks it.
USERS_COMMANDS = ("sbatch", "srun", "scancel")


def obstacle() -> str | None:
    """Why the testbed cannot run here, if it cannot."""
    if os.geteuid() != 0:
        return "the Slurm testbed needs root"
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        return f"the Slurm testbed needs {', '.join(missing)}, which `make test` installs on Debian"
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "the Slurm testbed needs a host name that resolves to loopback"
    return None


class Testbed:
    """Options are the script's, in lower case: `accounting=0`, `max_submit_jobs=10`.

    `slurm` is a folder made by `newer-slurm`, or None for the machine's own Slurm. `user` owns the
    jobs, and `env` holds the variables that this user's commands need.
    """

    __test__ = False

    def __init__(self, slurm: Path | None = None, user: str = "root", **options: object) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sweep-testbed-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.user = user
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        path = os.environ["PATH"].split(":")
        if user != "root":
            home = self.folder / "home"
            home.mkdir()
            users.hand_over(home, user)
            self.env |= {"TESTBED_USER": user, "USER": user, "LOGNAME": user, "HOME": str(home)}
            # With a closed folder on the PATH, a missing program is "Permission denied".
            path = [entry for entry in path if not users.closed_above(Path(entry).resolve() / "x")]
            options["users"] = f"{user} {users.COLLEAGUE}"
        self.env["PATH"] = ":".join([str(slurm / "bin"), *path] if slurm else path)
        options["slurm"] = slurm or ""
        self._options = {f"TESTBED_{name.upper()}": str(value) for name, value in options.items()}
        self._options["TESTBED_PORT"] = str(free_ports(6))

    def __enter__(self) -> "Testbed":
        try:
            with suppress(RuntimeError):  # On a busy machine a daemon may not be ready in time.
                self.up()
                return self
            self.up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._script("down")
        shutil.rmtree(self.folder, ignore_errors=True)

    def up(self) -> None:
        """Start whatever is not running, such as a failed node or a stopped daemon."""
        self._script("up")

    def preempt(self, job_id: str) -> None:
        """Preempt every job on this job's first node, and wait until the node has been taken."""
        self._script("preempt", job_id)

    def fail(self, node: str) -> None:
        self._script("fail", node)

    def stop(self, daemon: str) -> None:
        self._script("stop", daemon)

    def pid(self, daemon: str) -> int:
        return int((self.folder / "run" / daemon).read_text())

    def run(self, *command: str, check: bool = True, user: str | None = None) -> str:
        """Unless a user is given, ours runs `USERS_COMMANDS`, and the administrator all others."""
        user = user or (self.user if command[0] in USERS_COMMANDS else "root")
        done = subprocess.run(
            command,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            check=False,
            **users.as_user(user),
        )
        if check and done.returncode:
            raise RuntimeError(f"{' '.join(command)}: {done.stdout}{done.stderr}")
        return done.stdout.strip()

    def jobs(self, *filters: str) -> list[tuple[str, str, str]]:
        """The id, state and name of each live job."""
        lines = self.run("squeue", "-hr", "-o", "%i %T %j", *filters).splitlines()
        return [(id_, state, name) for id_, state, name in (line.split(" ", 2) for line in lines)]

    def clear(self) -> None:
        """Cancel every job and wait until none is left. A keeper may queue one more meanwhile."""
        deadline = time.monotonic() + 60
        while ids := {job[0].partition("_")[0] for job in self.jobs()}:
            if time.monotonic() > deadline:
                raise RuntimeError(f"jobs {ids} will not end")
            self.run("scancel", *ids, check=False, user="root")
            time.sleep(0.3)

    def _script(self, verb: str, *arguments: str) -> None:
        options = (f"{name}={value}" for name, value in self._options.items())
        self.run("env", *options, str(SCRIPT), verb, str(self.folder), *arguments)


def free_ports(count: int) -> int:
    """The first of some free ports in a row, below those that jobs are given."""
    while True:
        first = random.SystemRandom().randrange(10000, 19990, 10)
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
