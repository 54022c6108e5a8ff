"""Timing whole processes, and printing each figure beside its peer's."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SWEEP = str(Path(sys.executable).with_name("sweep"))
STAND_IN = f"{sys.executable} -S {Path(__file__).parents[1] / 'tests' / 'stand_in.py'}"


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    cpu_seconds: float = 0  # Of the process and of the children that it waited for.


def cost(command: Sequence[str], folder: Path, env: Mapping[str, str] | None = None) -> Cost:
    """GNU time measures the memory, since a child of this process would inherit our own peak."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile("r") as peak:
        measured = ["/usr/bin/time", "--format=%M", f"--output={peak.name}", *command]
        process = subprocess.Popen(
            measured, cwd=folder, env={**os.environ, **(env or {})}, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{command} failed:\n{output.read().decode()[-2000:]}")
        return Cost(seconds, int(peak.read()) / 1024, usage.ru_utime + usage.ru_stime)


def traced(command: Sequence[str], folder: Path, env: Mapping[str, str]) -> list[str]:
    """The name of each system call that the command makes on a path within its folder."""
    with tempfile.NamedTemporaryFile("r") as trace:
        cost(["strace", "-f", "-y", "-s", "0", "-o", trace.name, *command], folder, env)
        # strace prints the working folder beside AT_FDCWD, whatever path the call is about.
        lines = (re.sub("AT_FDCWD<.*?>", "", line) for line in trace)
        return [
            call[1]
            for line in lines
            if str(folder) in line and (call := re.match(r"\d+ +(\w+)\(", line))
        ]


def medians(rounds: int, **contenders: Callable[[], Cost]) -> dict[str, Cost]:
    """Contenders take turns, so that a change in the machine's load falls on all alike."""
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            costs[name].append(contender())
    return {
        name: Cost(statistics.median(c.seconds for c in each), max(c.megabytes for c in each))
        for name, each in costs.items()
    }


def compare(what: str, ours: float, peer: str, theirs: float, most: float) -> None:
    ratio = ours / theirs
    figures = f"{ours:.3f} s / {theirs:.3f} s ({peer}) = {ratio:.3g}"
    print(f"{what:30} {figures:54} at most {most:<5.3g} {_mark(ratio <= most)}", flush=True)


def bound(what: str, value: float, unit: str, most: float) -> None:
    print(
        f"{what:30} {f'{value:.3g} {unit}':54} at most {most:<5g} {_mark(value <= most)}",
        flush=True,
    )


def _mark(met: bool) -> str:
    return "met" if met else "MISSED"


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sweep-bench-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
