"""An interactive job: `salloc`, with the command in its interactive step."""

import os
import shutil

from orchestrator.backends.api import InteractiveJob
from orchestrator.backends.foreground import run_in_foreground
from orchestrator.backends.slurm.commands import cleaned
from orchestrator.model.errors import BackendError

# salloc lacks these options of sbatch, or they would keep the user waiting or send mail.
_FOR_BATCH_JOBS = {
    *("--export", "--export-file", "--get-user-env", "--propagate", "--batch", "--input", "-i"),
    *("--ignore-pbs", "--kill-on-invalid-dep", "--hold", "-H", "--begin", "--mail-type"),
}


def run_with_salloc(job: InteractiveJob) -> int:
    """Like a batch step, the interactive step holds no resources, so the script can start steps."""
    if not shutil.which("salloc"):
        raise BackendError("There is no salloc on PATH. On a compute node, use --backend local.")
    options = [each for each in job.request.native if each.partition("=")[0] not in _FOR_BATCH_JOBS]
    env = cleaned(os.environ | job.variables)
    defaults = {f"SALLOC_{k[7:]}": v for k, v in env.items() if k.startswith("SBATCH_")}
    # A debugger's prompt ends no line, and srun would hold it back.
    env = defaults | env | {"SLURM_UNBUFFEREDIO": "1"}
    step = ["srun", "--interactive", "--preserve-env", "--export=ALL"]
    if job.terminal:
        step.append("--pty")
    salloc = ["salloc", *options, f"--job-name={job.name}"]
    return run_in_foreground([*salloc, *step, *job.command], env, job.workdir)
