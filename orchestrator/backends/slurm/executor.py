"""Every sbatch goes through submitit, here. A contract test pins the private methods used."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.backends.slurm.commands import TIMEOUT, env_command
from orchestrator.model.errors import BackendError, Full, Refused, Unanswered

# Unless told not to, submitit configures logging on import, which closes the caller's log files.
_THEIR_LEVEL = os.environ.get("SUBMITIT_LOG_LEVEL")
os.environ["SUBMITIT_LOG_LEVEL"] = _THEIR_LEVEL or "NOCONFIG"
try:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError
finally:
    if _THEIR_LEVEL is None:
        del os.environ["SUBMITIT_LOG_LEVEL"]

# What sbatch's complaint means, by the first match. One that is not here, such as a drained
# partition or a site plugin's own words, is tried again, and may or may not have queued the job.
_COMPLAINTS: dict[type[BackendError], str] = {
    Full: r"MaxSubmitJob|GrpSubmitJob|job queue full|Resource temporarily unavailable",
    Unanswered: r"timed out|Zero Bytes|send failure|receive failure|Unexpected message",
    BackendError: r"connect(ion)? failure|uthentication|standby|inactive or drain|disabled",
    Refused: r"[Ii]nvalid|unrecognized option|requires an argument|ission denied|not permitted"
    r"|configuration is not available|specification|violates|exceeds|More processors requested",
}

# submitit would run sbatch in our own folder, and print its complaints as well as raise them.
# This is for bash, since dash drops exported functions such as `module`.
_ELSEWHERE = 'exec 2>"$0" && cd "$1" && shift && exec "$@"'


class ScriptExecutor(SlurmExecutor):
    """Submits a script as it is: none of submitit's flags, pickles or srun line."""

    def __init__(
        self, folder: Path, options: Sequence[str], workdir: Path, env: Mapping[str, str]
    ) -> None:
        super().__init__(folder)
        self._env = env
        self._options, self._workdir, self._said = options, workdir, folder / "stderr"

    def submit_script(self, script: str) -> str:
        try:
            return self._submit_command(script).job_id
        except FailedJobError as error:
            raise _complaint(error, self._said.read_text(errors="replace").strip()) from None

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return command

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # Options go on the command line, where they outrank the user's SBATCH_* variables.
        timeout, program = (shutil.which(name) or name for name in ("timeout", "sbatch"))
        return [
            *("bash", "-c", _ELSEWHERE, str(self._said), str(self._workdir)),
            *env_command(self._env),
            *(timeout, "--kill-after=5", str(TIMEOUT)),
            *(program, "--parsable", *self._options, str(submission_file_path)),
        ]

    @staticmethod
    def _get_job_id_from_submission_command(string: bytes | str) -> str:
        reply = string if isinstance(string, str) else string.decode()
        found = re.findall(
            r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", reply, re.M
        )
        if len(found) != 1:
            raise FailedSubmissionError(f"no single job id in {reply[-200:]!r}")
        return str(found[0])


def sbatch(
    script: str, options: Sequence[str], workdir: Path, env: Mapping[str, str] = os.environ
) -> str:
    """Submit from `workdir`, and return the job's id."""
    try:
        with tempfile.TemporaryDirectory() as folder:  # Slurm keeps its own copy of the script.
            return ScriptExecutor(Path(folder), options, workdir, env).submit_script(script)
    # A full disk may strike after sbatch too.
    except (FailedSubmissionError, OSError, RuntimeError) as error:
        raise Unanswered(f"sbatch: {error}") from None


def _complaint(error: FailedJobError, said: str) -> BackendError:
    cause = error.__cause__
    if not isinstance(cause, subprocess.CalledProcessError) or cause.returncode not in (1, 255):
        return Unanswered(f"sbatch gave no answer. {said or error}".strip())
    kind = next((k for k, words in _COMPLAINTS.items() if re.search(words, said)), Unanswered)
    lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in said.splitlines()]
    return kind("sbatch: " + "; ".join(filter(None, lines[-3:])))
