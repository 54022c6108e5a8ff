"""sbatch options as users write them, in the config or in a script's #SBATCH lines."""

import re
import shlex
import signal
from collections.abc import Iterable, Mapping

from orchestrator.model.errors import RowError
from orchestrator.model.script import Request, StopSignal, split_header

Options = dict[str, str | None]
"""Values by long name; None for a switch."""

_LONG_NAMES = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "t": "time",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task")  # Each lists `[TYPE:]COUNT`.
RESOURCE_LISTS = ("gres", "tres-per-task")  # Each may list GPUs among other resources.
_MEGABYTES = {"K": 1 / 1024, "M": 1, "": 1, "G": 1024, "T": 1024**2}

# sweep sets these itself, since recovery depends on them or they change what sbatch answers.
_OURS = {"job-name", "array", "output", "error", "open-mode", "signal", "requeue", "no-requeue"}
_OURS |= {"parsable", "quiet", "wait", "wrap", "test-only"}


def option(request: Request, name: str) -> str | None:
    prefix = f"--{name}="
    return next((o.removeprefix(prefix) for o in request.native if o.startswith(prefix)), None)


def directives(script: str) -> tuple[str, ...]:
    return tuple(re.findall(r"^#SBATCH[ \t](.*)", split_header(script)[0], re.MULTILINE))


def parse_options(lines: Iterable[str]) -> Options:
    """The options in lines such as `-N 2` or `--mem=64G`, less those that are sweep's to set."""
    return {name: value for name, value in _all_options(lines).items() if name not in _OURS}


def signal_in(lines: Iterable[str]) -> StopSignal | None:
    asked = _all_options(lines).get("signal")
    return parse_signal(asked) if asked else None


def parse_signal(text: str) -> StopSignal:
    """A value of --signal, such as `SIGUSR1@90`, `B:usr1` or `10@60`."""
    names = {str(each.value): each.name[3:] for each in signal.Signals}
    found = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?(\w+)(?:@(\d{1,5}))?", text.upper())
    name = names.get(found[2], found[2]) if found else None
    if not found or name is None or name not in set(names.values()) - {"KILL", "STOP"}:
        raise RowError(
            f"signal {text!r} is not one that a trainer can save on. Write USR1 or TERM."
        )
    return StopSignal(name, "B" in (found[1] or ""), int(found[3] or 0))


def _all_options(lines: Iterable[str]) -> Options:
    options: Options = {}
    for line in lines:
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise RowError(f"cannot read the sbatch option {line!r}: {error}.") from None
        name = None
        for word in words:
            if word.startswith("--"):
                name, equals, value = word[2:].partition("=")
                options[name] = value if equals else None
            elif re.match(r"-[A-Za-z]", word):
                name = _LONG_NAMES.get(word[1], word[1])
                options[name] = word[2:] or None
            elif name and options[name] is None:
                options[name] = word
            else:
                raise RowError(f"{word!r} in {line!r} is no sbatch option. Write --name=value.")
    if options.keys() & {"clusters", "cluster"}:
        raise RowError("--clusters would send jobs out of sight. Submit from that cluster.")
    # These are Pyxis's options, and Slurm's own for OCI containers.
    if name := next((each for each in options if re.match(r"(no-)?container", each)), None):
        raise RowError(
            f"--{name} is for a container around the whole job, where sweep's runner cannot work. "
            'Name the image under [container], with runtime = "pyxis", or give the container '
            "options to the srun lines of your own script."
        )
    return options


def gpu_entry(entry: str) -> tuple[str | None, int] | None:
    """The type and count in an entry such as `gpu:2`, `gpu:a100` or `gres/gpu:1g.10gb=2`.

    The count is 1 unless the last field is a number. An entry of another resource gives None.
    """
    name, *fields = re.split("[:=]", re.sub(r"^gres[/:]", "", entry.strip()))
    if name != "gpu":
        return None
    count = int(fields.pop()) if fields and fields[-1].isdecimal() else 1
    return fields[0] if fields else None, count


def gres_entries(options: Options, name: str) -> list[str]:
    """What an option lists, spelt as in --gres."""
    prefix = "gpu:" if name in GPU_OPTIONS else ""
    return [prefix + entry for entry in (options.get(name) or "").split(",") if entry]


def gpu_type(options: Options) -> str | None:
    names = RESOURCE_LISTS + GPU_OPTIONS
    entries = (each for name in names for each in gres_entries(options, name))
    return next((kind for kind, _ in filter(None, map(gpu_entry, entries)) if kind), None)


def megabytes(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.upper())
    if not size:
        raise RowError(f"mem {text!r} is not an amount of memory. Write 64G or 500M.")
    return round(float(size[1]) * _MEGABYTES[size[2]])


def spell_options(options: Mapping[str, str | None]) -> tuple[str, ...]:
    return tuple(
        f"-{name}{value or ''}" if len(name) == 1 else f"--{name}" + (f"={value}" if value else "")
        for name, value in options.items()
    )
