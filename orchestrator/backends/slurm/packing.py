"""Which rows share a node, and what their workers ask of Slurm."""

import math
import re
import shlex
import zlib
from collections.abc import Collection, Iterator
from functools import cache
from typing import Literal

from msgspec.structs import replace

from orchestrator.backends.slurm.options import (
    Options,
    gpu_entry,
    gpu_type,
    gres_entries,
    parse_options,
    spell_options,
)
from orchestrator.model.errors import RowError
from orchestrator.model.script import Request, Script
from orchestrator.model.site import Site
from orchestrator.model.units import clock_time
from orchestrator.policy.packs import Hire, node_for, share_of

# These size one run. Any other option places the job, so runs that share a job have it in common.
_SIZES = (
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "cpus-per-task", "cpus-per-gpu"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "nodes", "ntasks", "ntasks-per-node", "time"),
)
_OF_A_JOB_ALONE = {
    "exclusive",
    "chdir",
    "dependency",
    "ntasks-per-gpu",
    "tres-per-task",
    "time-min",
}
# A script that starts steps, or names things after its job, has to have that job to itself.
_NEEDS_ITS_JOB = re.compile(r"(?m)^[^#\n]*(?:\bsrun\b|\bmpirun\b|\bmpiexec\b|\bSLURM_JOB_?ID\b)")
_HAND_OVER = 60  # Seconds between one wave of runs and the next, at most.


class Packing:
    def __init__(self, site: Site, pack: Literal["auto"] | bool) -> None:
        self._site, self._pack = site, pack
        self._of_request = cache(self._both_ways)

    def placed(self, request: Request, script: Script) -> Request:
        """The request with its pool, or else with the GPUs that would stand idle beside it."""
        alone, packed = self._of_request(request)
        if packed and not script.enters_by_step:
            is_asked_for = self._pack is True or request.gpu_share < 1
            if is_asked_for or not _NEEDS_ITS_JOB.search(script.text):
                return packed
        if request.gpu_share < 1:
            why = "pack is false" if self._pack is False else "this row needs a job of its own"
            raise RowError(f"gpus {request.gpu_share:g} needs a shared job, but {why}. Use gpus 1.")
        return alone

    def _both_ways(self, request: Request) -> tuple[Request, Request | None]:
        """The request for a job of its own, and that for a shared job if it may be packed."""
        node = node_for(request, self._site)
        options = parse_options(map(shlex.quote, request.native))
        idle = max(0, node.gpus * request.nodes - request.gpus) if node.whole_nodes else 0
        alone = replace(request, idle_gpus=idle)
        is_wanted = self._pack is True or (
            self._pack and (node.whole_nodes or request.gpu_share < 1)
        )
        tasks = (options.get(name) for name in ("ntasks", "ntasks-per-node"))
        has_other_gres = any(not gpu_entry(each) for each in gres_entries(options, "gres"))
        is_plain = not (
            has_other_gres or _OF_A_JOB_ALONE & options.keys() or {*tasks} - {None, "1"}
        )
        is_small = request.nodes == 1 and (share_of(request, node) < 1 or request.gpu_share < 1)
        if not (is_wanted and is_plain and is_small):
            return alone, None
        shared = repr([spell_options(_placing(options)), gpu_type(options)])
        return alone, replace(request, pool=f"{zlib.crc32(shared.encode()):08x}")


def worker_options(
    hire: Hire, site: Site, walls: Collection[float] | None
) -> Iterator[tuple[str, ...]]:
    """The best request for the pool's workers, then plainer ones for a site that refuses it.

    Slurm's backfill often grants only `--time-min`, and a node stands partly idle at the end of
    each job. So that is half of the time wanted, unless one of the `walls` might then bar the job.
    """
    requests = [run.resources for run in hire.runs]
    node, options = node_for(requests[0], site), parse_options(map(shlex.quote, requests[0].native))
    gpu = ":".join(filter(None, ["gpu", gpu_type(options)]))
    best: Options = {"nodes": "1", "ntasks": "1"}
    if node.whole_nodes or sum(share_of(each, node) for each in requests) >= 1:
        gpus = max(each.gpus for each in requests)  # The job gets the whole node anyway.
        best |= {"exclusive": None, "mem": "0"}
    else:
        gpus = math.ceil(sum(each.gpus_used for each in requests) - 1e-9)
        best["cpus-per-task"] = str(sum(each.cpus or 1 for each in requests))
        if all(each.mem_mb for each in requests):
            best["mem"] = f"{math.ceil(1.03 * sum(each.mem_mb or 0 for each in requests))}M"
    best |= {"gres": f"{gpu}:{gpus}"} if gpus else {}
    plain = {name: value for name, value in best.items() if (name, value) != ("mem", "0")}
    if limit := max(each.seconds or 0 for each in requests):
        wanted = min((limit + _HAND_OVER) * hire.waves, max(limit, node.max_seconds or math.inf))
        least = limit if walls is None else min([wanted / 2, *(w for w in walls if w >= limit)])
        best |= {"time": clock_time(wanted), "time-min": clock_time(max(limit, least))}
        plain["time"] = clock_time(limit)
    less_memory = {name: value for name, value in best.items() if (name, value) != ("mem", "0")}
    yield from dict.fromkeys(
        spell_options(_placing(options) | each) for each in (best, less_memory, plain)
    )


def _placing(options: Options) -> Options:
    return {name: value for name, value in sorted(options.items()) if name not in _SIZES}
