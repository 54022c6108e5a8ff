"""Starting the script under its agents, with the variables that `sweep` gives every job."""

import os
import random
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress

from orchestrator.backends.interface import Allocation
from orchestrator.runner import marks
from orchestrator.runner.claim import Claim
from orchestrator.runner.marks import Order
from orchestrator.runner.submissions import guard_variables

PORTS = range(20000, 32000)  # For MASTER_PORT. Below the kernel's range for outgoing connections.

# srun runs this before each task of a user's own script, and exports what it prints.
_TASK_PROLOG = """#!/bin/sh
mkdir -p "$TMPDIR"
echo "export SWEEP_NODE_RANK=$SLURM_NODEID"
"""


class Launch:
    """The agents of one attempt."""

    def __init__(self, claim: Claim, allocation: Allocation) -> None:
        script, number = claim.script, claim.attempt.number
        file = claim.files.file(number, "sh")
        file.write_text(script.text)
        self._port = reserve_port(random.Random(claim.attempt.job_id).choice(PORTS))
        env = {"PYTHONUNBUFFERED": "1"} | os.environ | self._variables(claim, allocation)
        claim.marks.touch()
        env |= marks.variables(str(claim.marks))
        if allocation.has_sbatch:
            env |= guard_variables(claim)
        agent = [sys.executable, "-P", "-m", "orchestrator.runner.agent"]
        # Under Pyxis a task's prolog runs in the container, which would not have the file.
        if script.own and allocation.on_each_node() and "--container-" not in script.text:
            prolog = claim.files.file(number, "prolog")
            prolog.write_text(_TASK_PROLOG)
            prolog.chmod(0o755)
            env.setdefault("SLURM_TASK_PROLOG", str(prolog))
        spread = [] if script.makes_its_steps else allocation.on_each_node()
        with claim.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*spread, *agent, "bash", *_shell_flags(script.text), file],
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def order(self, order: Order, *details: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{' '.join([order, *details])}\n".encode())

    def wait(self, seconds: float) -> int | None:
        """The exit code, as a shell gives it, or None while it runs."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return code if code >= 0 else 128 - code

    def abandon(self) -> None:
        self._process.kill()

    def _variables(self, claim: Claim, allocation: Allocation) -> dict[str, str]:
        variables = {
            "SWEEP_IDX": claim.task.idx,
            "SWEEP_RUN_DIR": claim.run_dir,
            "SWEEP_RUN_ID": f"{claim.ticket.sweep_id}-{claim.task.key}",
            "SWEEP_ATTEMPT": claim.attempt.number,
            "SWEEP_JOB_ID": claim.attempt.job_id,
            "SWEEP_LOG": claim.log,
            "SWEEP_NODES": len(allocation.nodes),
            "SWEEP_HOSTS": ",".join(allocation.nodes),
            "SWEEP_GPUS_PER_NODE": claim.ticket.resources.gpus_per_node,
            "MASTER_ADDR": allocation.master_addr,
            "MASTER_PORT": self._port.getsockname()[1],
            "WANDB_RUN_ID": f"{claim.ticket.sweep_id}-{claim.task.key}",
            "WANDB_RESUME": "allow",
        }
        return {name: str(value) for name, value in variables.items()}


def reserve_port(first: int) -> socket.socket:
    """A UDP socket bound to a port number that is free for TCP.

    The trainer binds the TCP port much later. Until then, the UDP socket keeps other runners on
    this machine from choosing the same number.
    """
    for port in (*range(first, PORTS.stop), *range(PORTS.start, first)):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            reservation.close()
        else:
            return reservation
    raise OSError(f"no port from {PORTS.start} to {PORTS.stop} is free")


def _shell_flags(script: str) -> list[str]:
    """The flags in the script's first line, such as the `-l` of `#!/bin/bash -l`."""
    flags = re.match(r"#!.*?sh +(-.*)", script)
    return shlex.split(flags[1]) if flags else []
