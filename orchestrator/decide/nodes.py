"""Keeping away from nodes that fail one row after another."""

from orchestrator.decide.policy import BLAMES_NODE
from orchestrator.records.script import Resources
from orchestrator.records.site import Site
from orchestrator.records.state import State

ROWS_TO_CONDEMN = 2
EXCLUDED_FOR = 6 * 3600


def bad_nodes(state: State, now: float) -> list[str]:
    """The nodes that failed several rows lately, the worst first."""
    failed: dict[str, set[int]] = {}
    for run in state.runs.values():
        for attempt in run.attempts:
            blamed = attempt.fault and attempt.fault.reason in BLAMES_NODE
            if blamed and now - attempt.updated < EXCLUDED_FOR:
                for node in attempt.nodes:
                    failed.setdefault(node, set()).add(run.idx)
    ranked = sorted(failed, key=lambda node: (-len(failed[node]), node))
    return [node for node in ranked if len(failed[node]) >= ROWS_TO_CONDEMN]


def excluded_for(resources: Resources, bad: list[str], site: Site) -> tuple[str, ...]:
    """The bad nodes that this request can do without: at most half of its partition."""
    if not bad or resources.option("nodelist"):
        return ()
    usable = {node for part in site.partitions_for(resources.partition) for node in part.nodes}
    spare = max(0, min(len(usable) // 2, len(usable) - resources.nodes))
    return tuple(sorted([node for node in bad if node in usable][:spare]))
