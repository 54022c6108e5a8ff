"""Every sbatch goes through submitit, here. A contract test pins the private methods used."""

import marshal
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.backends.slurm.commands import TIMEOUT, cleaned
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

_AT_THE_CAP = (
    r"MaxSubmitJob|GrpSubmitJob|job queue full|MaxJobCount|Resource temporarily unavailable"
)
# What sbatch's last line means, by the first match. The lines before it may be a site's own words.
# A line that is not here, such as a wrapper's, may or may not have followed a submission.
_LAST_WORDS: dict[type[BackendError], str] = {
    Unanswered: r"timed out|Zero Bytes|(send|receive|shutdown) failure|Unexpected message|[Ss]ocket"
    r"|Connection (?!refused)|Broken pipe|Insane message|Header lengths|file descriptor|would block"
    r"|Interrupted system call|Transport endpoint|shutting down",
    BackendError: r"connect(ion)? failure|Connection refused|uthentication|standby|disabled"
    r"|inactive or drain|Rate limit|try again|I/O error|are busy|not available (now|\(down)"
    r"|DOWN state|Incompatible versions|internal error|to database|No route|is unreachable",
    Refused: r"submission failed|allocation failure|cli_filter|[Ii]nvalid|unrecognized option"
    r"|requires an argument|ission denied|not permitted|configuration is not available"
    r"|specification|violates|exceeds|More processors requested|mutually exclusive",
}
_HOST_MAY_NOT_SUBMIT = (
    "Slurm takes no jobs for this partition from {host}, as when AllocNodes leaves it out. "
    "Leave `sweep watch` running on a login node, or name another partition."
)

# submitit would run sbatch in our own folder with our own variables, and print its complaints as
# well as raise them. The variables come from a file, since every user can read a command line.
_ELSEWHERE = """import marshal, os, sys
said, workdir, variables, *command = sys.argv[1:]
os.dup2(os.open(said, os.O_WRONLY | os.O_CREAT), 2)
os.chdir(workdir)
os.execvpe(command[0], command, marshal.load(open(variables, "rb")))
"""


class ScriptExecutor(SlurmExecutor):
    """Submits a script as it is: none of submitit's flags, pickles or srun line."""

    def __init__(
        self, folder: Path, options: Sequence[str], workdir: Path, env: Mapping[str, str]
    ) -> None:
        super().__init__(folder)
        self._variables = folder / "variables"
        self._variables.write_bytes(marshal.dumps(cleaned(env)))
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
            *(sys.executable, "-ISc", _ELSEWHERE),
            *map(str, (self._said, self._workdir, self._variables)),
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
    return meaning_of(said)


def meaning_of(said: str) -> BackendError:
    """The error that sbatch's standard error stands for."""
    lines = [re.sub(r"^(sbatch: )?(error: )?", "", line).strip() for line in said.splitlines()]
    *before, last = [line for line in lines if line][-12:] or [""]
    # Slurm adds "Unspecified error" to the words in which a site's plugin refuses a job.
    vague = before and last.endswith("Unspecified error")
    message = "sbatch: " + "; ".join(before if vague else [*before, last])
    if re.search(_AT_THE_CAP, said):
        return Full(message)
    if last.endswith("Access/permission denied") and (not before or "SLURM_JOB_ID" in os.environ):
        cure = _HOST_MAY_NOT_SUBMIT.format(host=os.uname().nodename)
        return BackendError(f"{message}. {cure}")
    kind = next((k for k, words in _LAST_WORDS.items() if re.search(words, last)), Unanswered)
    return kind(message)
