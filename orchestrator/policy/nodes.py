"""Keeping away from nodes that fail one row after another."""

import re

from orchestrator.model.attempt import Attempt, Reason
from orchestrator.model.script import Resources
from orchestrator.model.site import Site
from orchestrator.model.state import State
from orchestrator.policy.attempts import BLAMES_NODE

ROWS_TO_CONDEMN = 2
EXCLUDED_FOR = 6 * 3600

# A faulty GPU gives these errors, but more often a bug in one of the row's kernels does.
_KERNEL_ERROR = (
    r"(?i)illegal (?:memory access|address|instruction)|misaligned address|invalid program counter"
    r"|launch (?:failure|failed|timed out)|hardware stack error|unhandled ?cuda ?error"
    r"|_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)"
)


def bad_nodes(state: State, now: float) -> list[str]:
    """The nodes that failed several rows lately, the worst first."""
    faults: dict[int, list[Attempt]] = {}
    for run in state.runs.values():
        for attempt in run.attempts:
            if attempt.fault and attempt.fault.reason in BLAMES_NODE:
                faults.setdefault(run.idx, []).append(attempt)
    failed: dict[str, set[int]] = {}
    for idx, attempts in faults.items():
        for node in _suspects(attempts, now):
            failed.setdefault(node, set()).add(idx)
    ranked = sorted(failed, key=lambda node: (-len(failed[node]), node))
    return [node for node in ranked if len(failed[node]) >= ROWS_TO_CONDEMN]


def _suspects(attempts: list[Attempt], now: float) -> set[str]:
    """The nodes that one row's faults count against.

    A kernel error that the row also had without a node followed the row, and clears that node.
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


def excluded_for(resources: Resources, bad: list[str], site: Site) -> tuple[str, ...]:
    """The bad nodes that this request can do without: at most half of its partition."""
    if not bad or resources.option("nodelist"):
        return ()
    usable = {node for part in site.partitions_for(resources.partition) for node in part.nodes}
    spare = max(0, min(len(usable) // 2, len(usable) - resources.nodes))
    return tuple(sorted([node for node in bad if node in usable][:spare]))
