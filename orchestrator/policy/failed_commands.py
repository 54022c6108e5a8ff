"""Whether a script's training command failed, though the script went on to exit 0.

Any command that fails counts against a run that has not shown that it reached a target, except
housekeeping such as `mkdir` or `module`, which real scripts let fail. A launcher or an interpreter
that fails counts even after the target.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.script import Script

_WRAPPER = r"(?:time|env|exec|nohup|nice|timeout|stdbuf|numactl|taskset)(?: +(?:-\S+|\d\S*))* "
_TRAINING_COMMAND = (
    rf"""(?:^|[|;&]|\b{_WRAPPER})\s*(?:\w+=\S* +)*["']?(?:\$|\./|(?:\S*/)?"""
    r"(?:srun|mpirun|mpiexec|torchrun|accelerate|deepspeed|apptainer|singularity|eval|bash|sh|uv"
    r"|python[\d.]*(?! +-c| +-m +pip| +-V| +--version))\b)"
)
# A harmless command that is missing here fails the run, with a message that suggests `|| true`.
_HOUSEKEEPING = (
    r"\s*(?:\w+=[^ ]*$|\w+=\"?(?:\$\(|`)|\(\(|(?:\S*/)?(?:"
    r"\[\[?|\.|source|cd|pushd|popd|echo|printf|export|unset|read|let|false|test|kill|ulimit|return"
    r"|type|which|command -v|module|ml|spack|pip3?|git|\w+-smi|nvcc|scontrol|squeue|sinfo|sacct"
    r"|(?:conda|mamba|micromamba) (?!run)\S+|wandb (?!agent|launch)\S+"
    r"|mkdir|rmdir|rm|cp|mv|ln|ls|chmod|touch|cat|du|df|find|rsync|tar|curl|wget|hostname"
    r"|grep|head|tail|cut|sort|wc|sed|awk|tee|python[\d.]* +-(?:c|m +pip|V|-version)"
    r")(?: |$))"
)
_NOT_FOUND = 127
_ONLY_ECHOES = r"(?:[\s;]+(?:(?:echo|exit|#)[^;\n]*+|fi\b|esac\b))*+[\s;]*"
_CURE = "If that command may fail, end it with `|| true`"
_PIPELINE = r"""(?:"[^"]*"|'[^']*'|(?!&&|\|\|)[^;])+"""
_PIPELINE_STAGE = r"""(?!&)(?:"[^"]*"|'[^']*'|[^|])+"""

# Our ERR trap misses a command that fails in the background or before `&&`, and every failure once
# the script has set an ERR trap of its own.
_PROGRAM = r"\b(?:python[\d.]*|torchrun|accelerate|deepspeed) (?:.|(?<=\\)\n)*"
_IN_BACKGROUND = rf"{_PROGRAM} &\s*(?:\n|wait)"
_ESCAPES_THE_TRAP = rf"{_PROGRAM}&&.*[;\n]\s*\S|trap .* ERR\b"


class Failure(Struct, frozen=True):
    """A command that did not exit 0: one of the user's own script, or a job in the background."""

    command: str
    line: int  # 0 if it is not in the script itself.
    code: int
    offset: int  # The length of the log when it failed.

    @property
    def fault(self) -> Fault:
        if self.command == "wait":
            return Fault(Reason.ERROR, f"a job in the background exited with {self.code}")
        place = f"line {self.line} of the script" if self.line else "a file that the script sources"
        said = f"`{self.command[:80]}` in {place} exited with {self.code}"
        return Fault(Reason.ERROR, f"{said}. {_CURE}")

    def is_of_training(self, script: str) -> bool:
        pipeline = "|".join(self._pipeline(script))
        return self.command == "wait" or bool(re.search(_TRAINING_COMMAND, pipeline))

    def is_tolerated(self, script: str) -> bool:
        if not self.line:  # Profiles and environment modules are full of commands that may fail.
            return True
        # A missing command with no arguments, such as a site's banner, is harmless unless it is
        # the script's last real command.
        if self.code == _NOT_FOUND and " " not in self.command:
            return not re.fullmatch(_ONLY_ECHOES, script.rpartition(self.command)[2])
        return all(re.match(_HOUSEKEEPING, command) for command in self._pipeline(script))

    def _pipeline(self, script: str) -> list[str]:
        """All commands of the failed pipeline, read from the script: bash names only the last."""
        piped_into = rf"\|&?\s*{re.escape(self.command.partition(' ')[0])}"
        parts = re.findall(_PIPELINE, _statement(script, self.line)) if self.line else []
        pipelines = (part for part in parts if re.search(piped_into, part))
        return [
            *(each for part in pipelines for each in re.findall(_PIPELINE_STAGE, part)),
            self.command,
        ]


def failed_training(
    script: Script, failures: Sequence[Failure], logged: Fault | None
) -> Fault | None:
    """A failure that counts even if the run has reached its target."""
    found = next((each.fault for each in failures if each.is_of_training(script.text)), None)
    return found or (logged if script.own and re.search(_IN_BACKGROUND, script.text) else None)


def likely_failure(
    script: str, failures: Sequence[Failure], logged: Fault | None, *, logged_exception: bool
) -> Fault | None:
    """A weaker sign, which counts only if the run has not shown that it reached a target.

    `logged` is the log's first error, and `logged_exception` whether that is a Python exception.
    """
    if logged and (complaint := re.match(r"line (\d+): ", logged.message)):
        _, _, skipped = _statement(script, int(complaint[1])).partition("&&")
        if re.search(_TRAINING_COMMAND, skipped):
            return logged
    elif logged and (re.search(_ESCAPES_THE_TRAP, script) or (failures and logged_exception)):
        return logged
    return next((each.fault for each in failures if not each.is_tolerated(script)), None)


def _statement(script: str, line: int) -> str:
    """A line of the script, with those that it continues or is continued by."""
    for statement in re.findall(r"(?:.*(?:\\|\|&?[ \t]*)\n)*.*\n", script + "\n"):
        line -= statement.count("\n")
        if line <= 0:
            return str(statement).replace("\\\n", " ")
    return ""
