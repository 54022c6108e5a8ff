"""What a site that gives whole nodes will bill for some requests, with packing and without."""

import math
from collections.abc import Collection

from msgspec import Struct

from orchestrator.model.script import Request
from orchestrator.model.site import Site
from orchestrator.policy.packs import node_for, share_of


class Bill(Struct, frozen=True):
    """In GPU-hours, if each first attempt takes its whole time limit."""

    gpu_hours: float
    with_packing: float  # If every request that is smaller than a node shared one.
    without_packing: float
    per_hour: bool  # A request has no time limit, so each is taken to last an hour.


def bill_for(requests: Collection[Request], site: Site) -> Bill | None:
    """None if the site bills just what they ask for."""
    if not any(
        each.idle_gpus or (each.pool and _gets_whole_nodes(each, site)) for each in requests
    ):
        return None
    per_hour = not all(each.seconds for each in requests)

    def hours(request: Request) -> float:
        return 1 if per_hour else (request.seconds or 0) / 3600

    def billed(packed: Collection[Request]) -> float:
        pools: dict[tuple[str | None, str], list[Request]] = {}
        total = 0.0
        for each in requests:
            if not _gets_whole_nodes(each, site):
                total += each.gpus_used * hours(each)
            elif each in packed:
                pools.setdefault((each.queue, each.pool), []).append(each)
            else:
                total += node_for(each, site).gpus * each.nodes * hours(each)
        for members in pools.values():
            node, longest = node_for(members[0], site), max(map(hours, members))
            work = sum(share_of(each, node) * hours(each) for each in members)
            total += node.gpus * longest * math.ceil(work / longest - 1e-9)
        return total

    kinds = set(requests)
    small = {each for each in kinds if each.nodes == 1 and share_of(each, node_for(each, site)) < 1}
    return Bill(billed({each for each in kinds if each.pool}), billed(small), billed(()), per_hour)


def _gets_whole_nodes(request: Request, site: Site) -> bool:
    return node_for(request, site).whole_nodes
