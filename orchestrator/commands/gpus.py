"""`gpus`: asking nvidia-smi inside each running job."""

import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from msgspec import Struct

from orchestrator.commands.shell import LiveJob, live_jobs
from orchestrator.model.errors import BackendError
from orchestrator.store.paths import Paths

IDLE_BELOW = 5  # Per cent.
PATIENCE = 45  # Seconds. A GPU's driver can hang.
AT_ONCE = 16  # Each query is a job step, which loads a controller that others share.

_QUERY = (
    "nvidia-smi --query-gpu=index,uuid,utilization.gpu,memory.used,memory.total,name"
    " --format=csv,noheader,nounits"
)
# One reading covers a second at most, so a single 0 may be no more than a pause between steps.
# It always exits 0, or one node's broken driver would hide the others' answers.
_SAMPLES = f"""
{{ echo "visible $CUDA_VISIBLE_DEVICES"; for pause in 1 1 0; do {_QUERY} && sleep $pause; done; }} \
    2>&1 | sed "s/^/${{SWEEP_NODE_NAME:-${{SLURMD_NODENAME:-$0}}}} /"
"""
_READING = re.compile(r"(\d+), ([^,]+), ([^,]+), ([^,]+), ([^,]+), (.+)")


class Gpu(Struct, frozen=True):
    """A figure is None if the driver does not report it, as for a GPU that MIG has split."""

    idx: int  # The index of the row that holds it.
    node: str
    gpu: int
    name: str
    use: int | None  # Per cent of the time, as the mean of the samples.
    memory_mb: int | None
    total_memory_mb: int | None
    idle: bool


class GpuUse(Struct):
    sweep: str
    gpus: list[Gpu] = []
    errors: list[str] = []  # The nodes that gave no readings.


def gpu_use(paths: Paths, sheet: Path, idx: int | None = None) -> GpuUse:
    """Read the GPUs of every running row, or of the row `idx`."""
    jobs = [job for job in live_jobs(paths, sheet, idx)[1] if job.attempt.gpus]
    found = GpuUse(paths.name)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        answers = [pool.submit(_ask, job) for job in jobs]
    for job, answer in zip(jobs, answers, strict=True):
        try:
            _add_readings(found, job, answer.result())
        except BackendError as error:
            found.errors.append(f"Row {job.run.idx}: {error}")
    return found


def _ask(job: LiveJob) -> str:
    nodes = job.attempt.nodes
    command = [*job.run_inside(nodes, False), "sh", "-c", _SAMPLES, nodes[0]]
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)
    except OSError as error:
        raise BackendError(f"{command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise BackendError(f"its job gave no answer in {PATIENCE} s") from None
    if done.returncode:
        raise BackendError(
            done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        )
    return done.stdout


def _add_readings(found: GpuUse, job: LiveJob, answer: str) -> None:
    for node in job.attempt.nodes:
        lines = re.findall(rf"^{re.escape(node)} (.+)", answer, re.MULTILINE)
        gpus = list(_gpus(job, node, lines))
        found.gpus += gpus
        if not gpus:
            said = next((line for line in lines[1:] if not _READING.match(line)), None)
            why = said or "nvidia-smi lists none of the job's GPUs."
            found.errors.append(f"Row {job.run.idx} on {node}: {why}")


def _gpus(job: LiveJob, node: str, lines: list[str]) -> Iterator[Gpu]:
    visible = lines[0].removeprefix("visible ").split(",") if lines else []
    samples: dict[str, list[tuple[str, ...]]] = {}
    for reading in filter(None, map(_READING.match, lines)):
        samples.setdefault(reading[1], []).append(reading.groups())
    # nvidia-smi ignores CUDA_VISIBLE_DEVICES. So the GPUs that it lists are all the job's only
    # where cgroups hide the others.
    fenced = len(samples) <= job.run.resources.gpus_per_node and not job.attempt.shared_job
    for readings in samples.values():
        index, uuid, _, memory, total, name = readings[-1]
        if fenced or index in visible or uuid in visible:
            uses = [int(reading[2]) for reading in readings if reading[2].isdigit()]
            use = round(mean(uses)) if uses else None
            idle = bool(uses) and max(uses) < IDLE_BELOW
            yield Gpu(job.run.idx, node, int(index), name, use, _mb(memory), _mb(total), idle)


def _mb(text: str) -> int | None:
    return int(text) if text.isdigit() else None  # Or `[N/A]`, `[Not Supported]` and the like.
