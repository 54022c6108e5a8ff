"""Telling that a script's training step failed, when the script went on to exit 0.

Real scripts let `mkdir` or `module` fail, so not every failure counts.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from orchestrator.logs.signatures import EXCEPTION
from orchestrator.records.progress import Fault, Reason

_WRAPPER = r"(?:time|env|exec|nohup|nice|timeout|stdbuf|numactl|taskset)(?: +(?:-\S+|\d\S*))* "
_TRAINS = (
    rf"""(?:^|[|;&]|\b{_WRAPPER})\s*(?:\w+=\S* +)*["']?(?:\$|\./|(?:\S*/)?"""
    r"(?:srun|mpirun|mpiexec|torchrun|accelerate|deepspeed|apptainer|singularity|eval|bash|sh|uv"
    r"|python[\d.]*(?! +-c| +-m +pip| +-V| +--version))\b)"
)
_HOUSEKEEPING = (
    r"(?:\S*/)?(?:module|ml|spack|source|\.|conda|mamba|pip3?|git|wandb|\w+-smi|nvcc|scontrol"
    r"|mkdir|rm|cp|mv|ln|ls|rsync|tar|grep|curl|wget|python[\d.]* +-\S+)(?: |$)"
)
_GIVEN_SETTINGS = r" (?:--\w|[\w.]+=|\S+\.(?:ya?ml|json|toml)\b)"
_PIPELINE = r"""(?:"[^"]*"|'[^']*'|(?!&&|\|\|)[^;])+"""

# Bash tells nobody of a failure in these places: under a bare `wait`, before `&&`, or past a trap.
_PROGRAM = r"\b(?:python[\d.]*|torchrun|accelerate|deepspeed) (?:.|(?<=\\)\n)*"
_IN_BACKGROUND = rf"{_PROGRAM} &\s*(?:\n|wait)"
_UNHEARD = rf"{_PROGRAM}&&.*[;\n]\s*\S|trap (?!'echo \"sweep: ).* ERR\b"


class Failure(Struct, frozen=True):
    """A command of the user's own script that did not exit 0."""

    command: str
    line: int
    code: int

    @property
    def fault(self) -> Fault:
        return Fault(Reason.ERROR, f"line {self.line} of the script exited with {self.code}")

    def is_of_training(self, script: str) -> bool:
        """Of a pipeline that failed, bash names only the end. The statement holds the rest."""
        piped_into = rf"\|&?\s*{re.escape(self.command.partition(' ')[0])}"
        parts = re.findall(_PIPELINE, _statement(script, self.line))
        commands = [self.command, *(part for part in parts if re.search(piped_into, part))]
        return any(re.search(_TRAINS, command) for command in commands)


def failed_in_background(script: str, logged: Fault | None) -> Fault | None:
    return logged if logged and re.search(_IN_BACKGROUND, script) else None


def likely_failure(script: str, failures: Sequence[Failure], logged: Fault | None) -> Fault | None:
    """Weaker signs, which count against a run that has not shown that it reached a target."""
    if logged and (complaint := re.match(r"line (\d+): ", logged.message)):
        _, _, skipped = _statement(script, int(complaint[1])).partition("&&")
        if re.search(_TRAINS, skipped):
            return logged
    elif logged and (
        re.search(_UNHEARD, script) or (failures and re.match(EXCEPTION, logged.message))
    ):
        return logged
    for failure in failures:
        command = failure.command
        if re.search(_GIVEN_SETTINGS, command) and not re.match(_HOUSEKEEPING, command):
            return failure.fault
    return None


def _statement(script: str, line: int) -> str:
    """A line of the script, with those that it continues or is continued by."""
    for statement in re.findall(r"(?:.*(?:\\|\|&?[ \t]*)\n)*.*\n", script + "\n"):
        line -= statement.count("\n")
        if line <= 0:
            return str(statement).replace("\\\n", " ")
    return ""
