"""The `[container]` table, as the shell words that run a command inside the container."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from orchestrator.config.file import ContainerTable
from orchestrator.render.quoting import Raw

_FILE = re.compile(r"[/.~].*|[^:#]*\.(?:sif|simg|img|sqsh|squashfs)")
_GPU_SWITCHES = {"--nv", "--nvccli", "--rocm"}
_JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_MODE",
    "WANDB_NAME",
    "WANDB_RUN_GROUP",
    "TMPDIR",
    "PYTHONUNBUFFERED",
)


class ContainerLaunch(Struct, frozen=True):
    """`sweep.container` in a template. `words` use the variables of `_container.sh.j2`."""

    words: Raw
    variables: tuple[str, ...]  # Environment variables that override the image's.
    pyxis: bool


class Container:
    def __init__(
        self, table: ContainerTable, workdir: Path, env: Iterable[str], shared: Iterable[Path]
    ) -> None:
        """`shared` are the folders that the job needs, besides its run folder and TMPDIR."""
        self._table = table
        self._variables = tuple(dict.fromkeys([*_JOB_VARIABLES, *env]))
        self._shared = _outermost(shared)
        self._image = os.path.expanduser(table.image)  # noqa: PTH111 (Path would fold docker://)
        # An image that goes to a wrapper, or has a $VARIABLE in it, cannot be checked as a file.
        self._is_file = bool(_FILE.fullmatch(table.image)) and not (
            table.wrapper or "$" in table.image
        )
        if self._is_file:
            self._image = str(workdir / self._image)

    def faults(self) -> list[str]:
        table, faults = self._table, []
        if self._is_file and not os.access(self._image, os.F_OK):
            faults.append(f"there is no image {self._image}. Mend image under [container].")
        if table.wrapper and (table.runtime or table.mounts):
            faults.append(
                "a wrapper takes the place of runtime and mounts under [container]. "
                "Remove those, and give the wrapper its own options."
            )
        if not table.wrapper:
            faults += [
                f"{folder} cannot be mounted, as it has a comma or a colon in it. Rename it."
                for folder in self._shared
                if re.search("[,:]", str(folder))
            ]
        return faults

    def launch(self, gpus: int) -> ContainerLaunch:
        pyxis = self._table.runtime == "pyxis"
        words = self._pyxis() if pyxis else [*self._runtime(gpus), 'bash "$SWEEP_VARIABLES"']
        return ContainerLaunch(Raw(" \\\n    ".join(words)), self._variables, pyxis)

    def _runtime(self, gpus: int) -> list[str]:
        table = self._table
        rest = list(map(_double_quoted, table.options))
        if self._image:
            rest.append(_double_quoted(self._image))
        if table.wrapper:
            return [table.wrapper, *rest]
        nvidia = " --nv" if gpus and not _GPU_SWITCHES & set(table.options) else ""
        mounts = ",".join(self._mounts()) + "${SWEEP_LINKED:+,$SWEEP_LINKED}"
        mounts += "${SWEEP_COPY_OF:+,$SWEEP_COPY_OF}"
        return [
            f'{table.runtime or "apptainer"} exec{nvidia} --pwd "$PWD"',
            f"--bind {_double_quoted(mounts)}",
            *rest,
        ]

    def _pyxis(self) -> list[str]:
        pairs = (mount if ":" in mount else f"{mount}:{mount}" for mount in self._mounts())
        mounts = ",".join(pairs) + "${SWEEP_COPY_OF:+,$SWEEP_COPY_OF:$SWEEP_COPY_OF}"
        return [
            'srun "${step[@]}" --overlap --export=ALL',
            f'--container-image={_double_quoted(self._image)} --container-workdir="$PWD"',
            f"--container-mounts={_double_quoted(mounts)}",
            f"--container-env={','.join(self._variables)}",
            *map(_double_quoted, self._table.options),
        ]

    def _mounts(self) -> list[str]:
        folders = (re.sub(r"([$`\\])", r"\\\1", str(folder)) for folder in self._shared)
        theirs = (re.sub("^~(?=/|:|$)", "$HOME", mount) for mount in self._table.mounts)
        return [*folders, "$SWEEP_RUN_DIR", "$TMPDIR", *theirs]


def _outermost(folders: Iterable[Path]) -> list[Path]:
    known = set(folders)
    return sorted(folder for folder in known if not known & set(folder.parents))


def _double_quoted(text: str) -> str:
    """One shell word, in which variables such as $SCRATCH are still expanded in the job."""
    return text if shlex.quote(text) == text else '"' + text.replace('"', r"\"") + '"'
