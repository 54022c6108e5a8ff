"""Recording stand-ins for programs that cannot run here."""

import shutil

# As strict as a runtime can be: no variable and no working folder gets in by itself, and the
# image has variables of its own. It stays the command's parent, and notes a SIGTERM.
_CONTAINER = """
printf '%s\\0' "$@" >"{folder}/{name}.call"
until [[ $1 == *.sif ]]; do shift; done; shift
cd /
trap 'touch "{folder}/wrapper.signalled"' TERM
env -i PATH=/usr/bin:/bin IMAGE=yes TMPDIR=/nowhere COLOUR=grey "$@"
exit
"""

_PYXIS = """
rest=()
for word; do [[ $word == --container-* ]] && image=yes || rest+=("$word"); done
[[ $image ]] && printf '%s\\0' "$@" >"{folder}/srun.call"
IMAGE=$image exec {srun} "${{rest[@]}}"
"""


def container_runtime(project, name="apptainer"):
    (project.folder / "image.sif").touch()
    project.shim(name, _CONTAINER.format(folder=project.folder, name=name))


def pyxis(project):
    """The real srun, which is spared the options that Pyxis adds to it."""
    project.shim("srun", _PYXIS.format(folder=project.folder, srun=shutil.which("srun")))


def last_call(project, name):
    return (project.folder / f"{name}.call").read_text().split("\0")[:-1]


def nvidia_smi(project, *lines):
    """Answers the query of `sweep gpus` with these lines."""
    answer = "\n".join(lines)
    project.shim(
        "nvidia-smi",
        f"""[[ $* == *utilization* ]] || exit 1
printf '%s\\0' "$@" >"{project.folder}/nvidia-smi.call"
echo '{answer}'""",
    )
