"""Keeping away from nodes that fail one row after another."""

import re
from collections.abc import Sequence

from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.script import Request
from orchestrator.model.site import Site
from orchestrator.model.state import State
from orchestrator.policy.attempts import RULES

ROWS_TO_EXCLUDE = 2  # A node is excluded once this many different rows have failed on it.
EXCLUDED_FOR = 6 * 3600  # Seconds.

_NO_GPU = r"No (?:CUDA|HIP) GPUs are available|no \w+-capable device|no GPUs found|no NVIDIA driver"

# A faulty GPU gives these errors, but so does a bug in one of the row's kernels, or in its setup.
_KERNEL_ERROR = (
    r"(?i)illegal (?:memory access|address|instruction)|misaligned address|invalid program counter"
    r"|launch (?:failure|failed|timed out)|hardware stack error|unhandled ?cuda ?error"
    r"|_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)|Invalid access of peer GPU memory"
    rf"|Possible transient error|{_NO_GPU}|driver initialization failed|busy or unavailable"
    r"|unsupported display driver|forward compatibility was attempted|Error (?:101|304): "
)


def bad_nodes(state: State, now: float) -> list[str]:
    """The nodes that failed several rows lately, the worst first."""
    failed: dict[str, set[int]] = {}
    for run in state.runs.values():
        faults = [attempt for attempt in run.attempts if _blames_node(attempt)]
        for node in _suspects(faults, now) if faults else ():
            failed.setdefault(node, set()).add(run.idx)
    ranked = sorted(failed, key=lambda node: (-len(failed[node]), node))
    return [node for node in ranked if len(failed[node]) >= ROWS_TO_EXCLUDE]


def _blames_node(attempt: Attempt) -> bool:
    """A row that asked for no GPU cannot hold it against a node that it found none."""
    fault = attempt.fault
    if not fault or not RULES[fault.reason].blames_node:
        return False
    return bool(attempt.gpus) or not re.search(_NO_GPU, fault.message)


def _suspects(attempts: list[Attempt], now: float) -> set[str]:
    """The nodes that one row's faults count against.

    A kernel error counts only against nodes that took part in all of the row's kernel errors.
    If the error also happened without a node, that node is not its cause.
    """
    kernel_errors = [set(attempt.nodes) for attempt in attempts if _is_kernel_error(attempt)]
    always_there = set.intersection(*kernel_errors) if kernel_errors else set()
    return {
        node
        for attempt in attempts
        if now - attempt.updated < EXCLUDED_FOR
        for node in (always_there if _is_kernel_error(attempt) else attempt.nodes)
    }


def _is_kernel_error(attempt: Attempt) -> bool:
    fault = attempt.fault
    return bool(
        fault and fault.reason is Reason.GPU_FAULT and re.search(_KERNEL_ERROR, fault.message)
    )


def excluded_for(resources: Request, bad: Sequence[str], site: Site) -> tuple[str, ...]:
    """The bad nodes to exclude for this request: at most half of its partition's nodes."""
    if not bad or resources.names_its_nodes:
        return ()
    if not site.partitions:  # A site that does not list its nodes avoids these where it can.
        return tuple(sorted(bad))
    usable = {node for part in site.partitions_for(resources.queue) for node in part.nodes}
    spare = max(0, min(len(usable) // 2, len(usable) - resources.nodes))
    return tuple(sorted([node for node in bad if node in usable][:spare]))
