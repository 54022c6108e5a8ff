"""Starting the script under its agents, with the variables that `sweep` gives every job."""

import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.api import Allocation
from orchestrator.model.script import Request, StopSignal
from orchestrator.runner import marks
from orchestrator.runner.claim import Claim
from orchestrator.runner.orders import SIGNAL_VARIABLE, Order
from orchestrator.runner.workplace import Workplace
from orchestrator.store.readers import readers_of, written_for

PORTS = range(20000, 32000)  # For MASTER_PORT. Below the kernel's range for outgoing connections.
LISTEN_AGAIN_AFTER = 30.0  # Seconds, doubled each time that Slurm does not start the listeners.
_PYTHON = (sys.executable, "-P", "-m")
WATCH = Path(__file__).with_name("watch.bash")


class Launch:
    """The agents of one attempt, and its listeners if it needs any.

    A script for one node runs in the batch step, as the user's own script always does. No site
    sends its notice of a preemption there, so the trainer gets only the signal that we send it.
    """

    def __init__(self, claim: Claim, allocation: Allocation, workplace: Workplace) -> None:
        script, number = claim.script, claim.attempt.number
        self._installed = _installed_at()
        file = claim.files.file(number, "sh")
        readers = readers_of(claim.paths.scripts / claim.task.script.file)
        with written_for(file, readers), written_for(claim.marks, readers):  # Marks quote commands.
            file.write_text(workplace.redirected(script.text), encoding="utf-8")
            claim.marks.touch()
        if len(allocation.nodes) > 1:
            claim.files.flag_as_quiet(number)
        self._port = reserve_port(random.Random(claim.attempt.job_id).choice(PORTS))
        env = _defaults(claim) | os.environ | self._variables(claim, allocation)
        env |= {marks.VARIABLE: str(claim.marks), "SWEEP_WATCH": str(WATCH)}
        env.pop("SWEEP_DEPTH", None)  # The sweep may itself have been submitted by a row's script.
        step = allocation.on_each_node()
        is_spread = len(allocation.nodes) > 1 and not script.makes_its_steps
        self.listeners = Listeners(step, dict(env)) if step and not is_spread else None
        env |= allocation.script_variables(script, file, is_spread=is_spread)
        env |= workplace.variables(env)
        shell = ["bash", *shell_flags(script.text), str(file)]
        agent = [*_PYTHON, "orchestrator.runner.agent", *shell]
        with claim.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*step, *agent] if is_spread else agent,
                cwd=workplace.folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def order(self, order: Order) -> None:
        _send(order, self._process)

    def wait(self, seconds: float) -> int | None:
        """The exit code, as a shell gives it, or None while it runs."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if self.listeners:
            self.listeners.dismiss()
        return code if code >= 0 else 128 - code

    def may_have_lacked_sweep(self) -> bool:
        """Whether sweep's files are away, or were installed since the launch."""
        return self._installed is None or self._installed != _installed_at()

    def abandon(self) -> None:
        self._process.kill()

    def _variables(self, claim: Claim, allocation: Allocation) -> dict[str, str]:
        asked, port = claim.ticket.resources.signal or StopSignal("TERM"), self._port
        resources, run_id = claim.ticket.resources, claim.run_id
        return run_variables(claim.task.idx, claim.run_dir, run_id, resources, allocation, port) | {
            "SWEEP_ATTEMPT": str(claim.attempt.number),
            "SWEEP_LOG": str(claim.log),
            SIGNAL_VARIABLE: f"B:{asked.name}" if asked.is_for_the_shell else asked.name,
        }


def run_variables(
    idx: int, run_dir: Path, run_id: str, request: Request, job: Allocation, port: socket.socket
) -> dict[str, str]:
    variables = {
        "SWEEP_IDX": idx,
        "SWEEP_RUN_DIR": run_dir,
        "SWEEP_RUN_ID": run_id,
        "SWEEP_JOB_ID": job.job_id,
        "SWEEP_NODES": len(job.nodes),
        "SWEEP_HOSTS": ",".join(job.nodes),
        "SWEEP_GPUS_PER_NODE": request.gpus_per_node,
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": port.getsockname()[1],
        "WANDB_RUN_ID": run_id,
        "WANDB_RESUME": "allow",
    }
    return {name: str(value) for name, value in variables.items()}


def _defaults(claim: Claim) -> dict[str, str]:
    """Variables that the script gets unless the user has set them."""
    sweep, task = claim.paths.name, claim.task
    name = [sweep, str(task.idx), task.stage, f"run{task.number}" if task.number > 1 else ""]
    wandb = {"WANDB_NAME": "-".join(filter(None, name)), "WANDB_RUN_GROUP": sweep}
    return {"PYTHONUNBUFFERED": "1"} | wandb


class Listeners:
    """The step of `listener.py`. The script does not wait for it, nor fail with it."""

    def __init__(self, step: list[str], env: dict[str, str]) -> None:
        self._command, self._env = [*step, *_PYTHON, "orchestrator.runner.listener"], env
        self._patience = LISTEN_AGAIN_AFTER
        self._start()

    def heard_notice(self) -> bool:
        """Whether Slurm has sent the job's steps SIGTERM since the last call."""
        assert self._process.stdout
        if self._process.stdout.read():
            return True
        if self._process.poll() == 128 + signal.SIGTERM:  # SIGTERM killed them as they started.
            self._start()
            return True
        if self._process.poll() is not None and time.monotonic() > self._started + self._patience:
            self._patience *= 2
            self._start()
        return False

    def order(self, order: Order) -> None:
        _send(order, self._process)

    def dismiss(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def await_exit(self) -> None:
        """Slurm would record a step that outlives its job as cancelled."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _start(self) -> None:
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            self._command,
            env=self._env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)


def _send(order: Order, process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), f"{order}\n".encode())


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


def shell_flags(script: str) -> list[str]:
    """The flags in the script's first line, such as the `-l` of `#!/bin/bash -l`."""
    flags = re.match(r"#!.*?sh +(-.*)", script)
    return shlex.split(flags[1]) if flags else []


def _installed_at() -> int | None:
    with suppress(OSError):
        return WATCH.stat().st_ctime_ns
    return None
