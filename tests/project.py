"""A user's folder, driven through the real `sweep` command."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.model.errors import SweepError
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state
from tests.testbed import users

STAND_IN = f"{sys.executable} -S {Path(__file__).with_name('stand_in.py')}"
ENDED = {"done", "failed", "cancelled"}
# For a test that every backend must pass. It gets the name of the backend's fixture.
on_every_backend = pytest.mark.parametrize(
    "backend", ["local", "slurm", pytest.param("kubernetes", marks=pytest.mark.slow)]
)


def until(condition, timeout=90, every=0.3):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(every)
    return value


def processes_of(home, module=""):
    """The keepers and runners of the sweeps in or below a folder of state."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if (words := process.info["cmdline"])
        and any(word.startswith(f"orchestrator.{module}") for word in words)
        and any(f"{word}/".startswith(f"{home}/") for word in words)
    ]


def await_idle_keepers(folder):
    """A keeper goes on writing for a moment after the last row has ended."""

    def is_ending(home):
        with suppress(OSError, SweepError):
            if (state := load_state(Paths(home))) and not state.sheet_note:
                has_ended = (run.status in ENDED or run.blocked for run in state.runs.values())
                return all(has_ended) and processes_of(home, "keeper")
        return False

    until(lambda: not any(map(is_ending, folder.glob(".sweep/*/"))), every=0.05)


def _finish(process, code, timeout):
    with process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert code in (None, process.returncode), out + err
    assert "Traceback (most recent call last):\n  File" not in err, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


class Project:
    """The sheet is `s.csv`. `env` is what every command is run with.

    With a testbed's `env`, commands run as the testbed's user, who is first given whatever the test
    has written in the folder. `user=users.COLLEAGUE` runs a command as somebody else.
    """

    def __init__(self, folder, backend, env=()):
        self.folder, self.backend = folder, backend
        self.sheet = folder / "s.csv"
        self.env = os.environ | {"COLUMNS": "80", "LINES": "24"} | dict(env)
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        self.user = self.env.get("TESTBED_USER")
        (folder / "sweep.toml").write_text(f'backend = "{backend}"\n')

    def write(self, sheet, config=None):
        self.sheet.write_text(sheet)
        if config is not None:
            (self.folder / "s.toml").write_text(config)

    def trains(self, rows=1, flags="", config=""):
        """A sheet of stand-in trainers, with a column `n` that numbers them."""
        sheet = "n\n" + "".join(f"{n}\n" for n in range(rows))
        self.write(sheet, f"command = '{STAND_IN} --n {{{{ n }}}} {flags}'\n{config}")

    def shim(self, name, script):
        """Put a bash script on the PATH, in front of the real command, which is `$REAL` in it."""
        path = self.folder / "bin" / name
        if not path.parent.exists():
            path.parent.mkdir()
            self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"
        others = [entry for entry in self.env["PATH"].split(":") if entry != str(path.parent)]
        real = shutil.which(name, path=":".join(others)) or ""
        path.write_text(f"#!/bin/bash\nREAL='{real}'\n{script}\n")
        path.chmod(0o755)

    def spawn(self, *command, cwd=None, user=None, **options):
        """Start any program in the folder, as the project's user unless another is given."""
        if self.user and self.folder.exists():
            users.hand_over(self.folder, self.user)
        env = self.env | ({"USER": user, "LOGNAME": user} if user else {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = pipes | users.as_user(user or self.user) | options
        return subprocess.Popen(
            list(map(str, command)), cwd=cwd or self.folder, env=env, text=True, **options
        )

    def run(self, *command, code=0, timeout=240, **options):
        """Run any program and check its exit code. The result has `stdout` and `stderr`."""
        return _finish(self.spawn(*command, **options), code, timeout)

    def start(self, *arguments, **options):
        return self.spawn(sys.executable, "-m", "orchestrator", *arguments, **options)

    def sweep(self, *arguments, code=0, timeout=240, **options):
        """Like `run`, for a command of `sweep`."""
        ended = _finish(self.start(*arguments, **options), code, timeout)
        if {"--wait", "watch"} & set(arguments):
            await_idle_keepers(self.folder)
        return ended

    def submit(self, *arguments, code=0):
        return self.sweep("submit", self.sheet.name, *arguments, code=code)

    def rows(self):
        return json.loads(self.sweep("status", "--json").stdout)["rows"]

    def row(self, idx=0):
        return next(row for row in self.rows() if row["idx"] == idx)

    def history(self, idx=0):
        return json.loads(self.sweep("show", idx, "--json").stdout)["history"]

    def wait_for(self, idx=0, timeout=90, **wanted):
        """The row, once it has these values. It only looks: no pass is made."""
        seen = {}

        def matches():
            seen.update(self.row(idx))
            return wanted.items() <= seen.items()

        try:
            until(matches, timeout, every=0.7)
        except AssertionError:
            raise AssertionError(f"wanted {wanted}, but the row is {seen}") from None
        return seen

    def cells(self):
        with self.sheet.open(newline="") as file:
            return list(csv.DictReader(file))

    def wait_for_sheet(self, timeout=120):
        """The sheet's lines, once the keeper has written that every row has ended."""
        until(lambda: all(line.get("status") in ENDED for line in self.cells()), timeout)
        await_idle_keepers(self.folder)
        return self.cells()

    def log(self, idx=0):
        """Every attempt's output."""
        logs = sorted(self.folder.glob(f"logs/s/idx_{idx}-*.out"))
        return "".join(log.read_text(errors="replace") for log in logs)

    def starts(self, idx=0, run=1):
        """The attempt and process id of each start of the stand-in trainer."""
        path = self.folder / f"runs/s/idx_{idx}-run{run}/starts"
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def processes(self, module=""):
        """The keepers and runners that this project's commands started."""
        return processes_of(self.folder / ".sweep", module)

    def close(self):
        """End what is left. An agent ends its script when its runner is gone."""
        for module in ("keeper", "runner"):
            for process in self.processes(module):
                if "orchestrator.runner.agent" not in process.info["cmdline"]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


class KubernetesProject(Project):
    """Its folder is on the claim of the Kubernetes testbed."""

    def __init__(self, cluster):
        self.cluster = cluster
        super().__init__(cluster.new_folder(), "kubernetes", cluster.env)
        self.configure()

    def configure(self, **keys):
        """Set further keys of `[kubernetes]`, whose values are given as TOML."""
        table = self.cluster.table(**keys)
        (self.folder / "sweep.toml").write_text(f'backend = "kubernetes"\n{table}')
