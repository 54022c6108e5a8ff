"""Running a command inside a pod. That is left to kubectl, since lightkube has no terminals."""

import shlex
import shutil
from collections.abc import Mapping, Sequence

from orchestrator.backends.kubernetes.objects import CONTAINER
from orchestrator.model.errors import InputError

# As in the pod's own command, the image's Python stands in for one that the pod lacks.
_OR_PYTHON = 'command -v "$0" >/dev/null && exec "$0" "$@"; exec python3 "$@"'


def require() -> None:
    if not shutil.which("kubectl"):
        raise InputError("Entering a pod needs kubectl, which is not on the PATH.")


def exec_in(namespace: str, pod: str, *, terminal: bool) -> list[str]:
    flags = ["-it" if terminal else "-i", f"--namespace={namespace}", f"--container={CONTAINER}"]
    return ["kubectl", "exec", *flags, pod, "--"]


def run_inside(
    namespace: str, pods: Mapping[str, str], nodes: Sequence[str], terminal: bool
) -> list[str]:
    """The words that run a command in the pods of these nodes."""

    def words(node: str) -> list[str]:
        entering = exec_in(namespace, pods[node], terminal=terminal)
        return [*entering, "env", f"SWEEP_NODE_NAME={node}", "sh", "-c", _OR_PYTHON]

    if len(nodes) == 1:
        return words(nodes[0])
    each = "".join(f'{shlex.join(words(node))} "$@" &\n' for node in nodes)
    return ["sh", "-c", f"{each}wait", "sh"]
