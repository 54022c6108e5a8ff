"""The one door for Slurm's commands: each gets a clean environment and a time limit."""

import os
import subprocess
from collections.abc import Mapping

from orchestrator.backends.protocol import BackendError, Unanswered

TIMEOUT = float(os.environ.get("SWEEP_SLURM_TIMEOUT", "45"))

# These say how to reach Slurm. Every other SLURM_* inside a job describes that job.
_OF_THE_SITE = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_OF_THE_JOB = ("SLURM_", "SLURMD_", "SRUN_", "TMPDIR", *_GPU_LISTS)
# A user's defaults for these would filter or reshape the answers.
_PREFERENCES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SBATCH_WAIT", "SLURM_TIME_FORMAT")


def cleaned(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a Slurm command may see."""
    unwanted = _PREFERENCES + (_OF_THE_JOB if "SLURM_JOB_ID" in env else ())
    return {
        k: v for k, v in env.items() if k.startswith(_OF_THE_SITE) or not k.startswith(unwanted)
    }


def env_command(env: Mapping[str, str]) -> list[str]:
    """Words that give a Slurm command these variables. Only what differs from ours is spelt out."""
    wanted = cleaned(env)
    unset = (f"--unset={name}" for name in os.environ if name not in wanted)
    return ["env", *unset, *(f"{k}={v}" for k, v in wanted.items() if os.environ.get(k) != v)]


def slurm(*command: str, timeout: float = TIMEOUT) -> str:
    """The command's output. Raises BackendError."""
    env = cleaned(os.environ)
    env["SLURM_BITSTR_LEN"] = "0"  # Or long lists of array tasks are cut.
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{command[0]} gave no answer in {timeout:.0f} s") from None
    except OSError as error:
        raise BackendError(f"{command[0]} cannot be run here: {error.strerror}") from None
    if done.returncode:
        said = last_line(done.stderr) or last_line(done.stdout) or f"exit code {done.returncode}"
        kind = Unanswered if "timed out" in said else BackendError
        raise kind(said if said.startswith(command[0]) else f"{command[0]}: {said}")
    return done.stdout


def slurm_again(*command: str) -> str:
    """For a command that is safe to repeat: try again while a busy controller lets it time out."""
    try:
        return slurm(*command)
    except Unanswered:
        import tenacity  # Too slow to import for the calls that go well.

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unanswered),
            wait=tenacity.wait_random_exponential(max=8),
            stop=tenacity.stop_after_attempt(3) | tenacity.stop_after_delay(TIMEOUT),
            reraise=True,
        )(slurm, *command)


def hasten(job_id: str, delay: float) -> None:
    """Move a pending job's begin time."""
    slurm("scontrol", "update", f"JobId={job_id}", f"StartTime=now+{round(delay)}", timeout=10)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def table(output: str, fields: int) -> list[list[str]]:
    """The lines of `a|b|c` output, without a site's banners. The last field may hold a `|`."""
    lines = (line.strip().split("|", fields - 1) for line in output.splitlines())
    return [line for line in lines if len(line) == fields]
