"""The one door for Slurm's commands: each gets a clean environment and a time limit."""

import os
import subprocess
import weakref
from collections.abc import Mapping

from orchestrator.model.errors import BackendError, Unanswered

TIMEOUT = float(os.environ.get("SWEEP_SLURM_TIMEOUT", "45"))

# These say how to reach Slurm. Every other SLURM_* inside a job describes that job.
_OF_THE_SITE = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_OF_THE_JOB = ("SLURM_", "SLURMD_", "SRUN_", "TMPDIR", *_GPU_LISTS)
# A user's defaults for these would filter or reshape the answers.
_PREFERENCES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SBATCH_WAIT", "SLURM_TIME_FORMAT")
# Unless these begin with ALL, they keep the submit's variables from a job or from its steps.
_EXPORTS = ("SBATCH_EXPORT", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV")


def cleaned(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a Slurm command may see."""
    unwanted = _PREFERENCES + (_OF_THE_JOB if "SLURM_JOB_ID" in env else ())
    unwanted += tuple(name for name in _EXPORTS if not env.get(name, "").upper().startswith("ALL"))
    return {
        k: v for k, v in env.items() if k.startswith(_OF_THE_SITE) or not k.startswith(unwanted)
    }


def env_command() -> list[str]:
    """Words that keep from a Slurm command those of our variables which it may not see."""
    return ["env", *(f"--unset={name}" for name in os.environ.keys() - cleaned(os.environ).keys())]


class SlurmCall:
    """A Slurm command that runs while we do something else. One that is dropped is ended."""

    def __init__(self, *command: str) -> None:
        self._name = command[0]
        self.complaint = ""  # Its whole standard error, once it has answered.
        self._obstacle: OSError | None = None
        try:
            self._process = subprocess.Popen(
                command,
                env=cleaned(os.environ) | {"SLURM_BITSTR_LEN": "0"},  # Or lists of tasks are cut.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            self._obstacle = error
        else:
            self._withdraw = weakref.finalize(self, _end, self._process)

    def answer(self, timeout: float = TIMEOUT) -> str:
        """The command's output. Raises BackendError."""
        if self._obstacle:
            raise BackendError(f"{self._name} cannot be run here: {self._obstacle.strerror}")
        try:
            output, self.complaint = self._process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise Unanswered(f"{self._name} gave no answer in {timeout:.0f} s") from None
        finally:
            self._withdraw()
        if code := self._process.returncode:
            said = last_line(self.complaint) or last_line(output) or f"exit code {code}"
            kind = Unanswered if "timed out" in said else BackendError
            raise kind(said if said.startswith(self._name) else f"{self._name}: {said}")
        return output


def _end(process: "subprocess.Popen[str]") -> None:
    with process:
        process.kill()


def slurm(*command: str, timeout: float = TIMEOUT) -> str:
    """The command's output. Raises BackendError."""
    return SlurmCall(*command).answer(timeout)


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
