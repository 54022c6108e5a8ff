"""Requests that a site can never grant. Slurm accepts some of them, and they pend for ever."""

from orchestrator.plan.faults import nearest
from orchestrator.records.durations import clock_time
from orchestrator.records.ranges import count
from orchestrator.records.script import Resources
from orchestrator.records.site import Partition, Site


def beyond_limits(resources: Resources, site: Site) -> list[str]:
    if site.backend == "local":
        return _beyond_machine(resources, site.partitions[site.name])
    names = resources.partition.split(",") if resources.partition else []
    if unknown := [name for name in names if name not in site.partitions]:
        cure = nearest(unknown[0], site.partitions, "partition")
        return [f"there is no partition {unknown[0]!r}. {cure}"]
    # A site may route a job that names no partition, so then any partition will do.
    names = names or sorted(site.partitions, key=lambda name: name != site.default_partition)
    faults = [_beyond_partition(resources, name, site.partitions[name]) for name in names]
    return faults[0] if faults and all(faults) else []


def _beyond_partition(asked: Resources, name: str, offer: Partition) -> list[str]:
    faults, overcommits = [], {"--overcommit", "-O"} & set(asked.options)
    if asked.gpus_per_node > offer.gpus:
        cure = f"Set slurm.gpus_per_node = {offer.gpus}." if offer.gpus else "Name one with GPUs."
        faults.append(
            f"{count(asked.gpus_per_node, 'GPU')} a node is more than the {offer.gpus} "
            f"in partition {name}. {cure}"
        )
    if asked.nodes > len(offer.nodes):
        most = len(offer.nodes)
        cure = f"gpus {most * asked.gpus_per_node}" if asked.gpus else f"nodes {most}"
        faults.append(
            f"{asked.nodes} nodes is more than the {most} in partition {name}. Use {cure} or fewer."
        )
    if (asked.cpus or 0) > offer.cpus:
        faults.append(
            f"cpus {asked.cpus} is more than a node of partition {name} has. Use cpus {offer.cpus}."
        )
    elif (tasks := asked.option("ntasks-per-node") or "").isdecimal() and not overcommits:
        faults += _beyond_cpus(int(tasks), asked.cpus or 1, name, offer)
    if (asked.mem_mb or 0) > offer.mem_mb > 1:  # 1 is what Slurm shows for memory left unset.
        faults.append(f"mem is more than a node of partition {name} has. Use mem {offer.mem_mb}M.")
    # A QOS can lift the partition's time limit.
    if offer.max_seconds and (asked.seconds or 0) > offer.max_seconds and not asked.option("qos"):
        faults.append(
            f"time {clock_time(asked.seconds or 0)} is more than partition {name} allows. "
            f"Use time {clock_time(offer.max_seconds)}: a row that needs longer is continued."
        )
    return faults


def _beyond_cpus(tasks: int, cpus: int, name: str, offer: Partition) -> list[str]:
    if tasks * cpus <= offer.cpus:
        return []
    most = offer.cpus // tasks
    cure = f"Use cpus {most}." if most else f"Use --ntasks-per-node={offer.cpus // cpus}."
    return [f"{tasks} tasks need {tasks * cpus} CPUs, more than a node of {name} has. {cure}"]


def _beyond_machine(asked: Resources, machine: Partition) -> list[str]:
    if asked.nodes > 1:
        return [f"nodes is {asked.nodes}, but the local backend has one machine. Use nodes 1."]
    if asked.gpus > machine.gpus:
        return [
            f"gpus is {asked.gpus}, but this machine has {machine.gpus}. "
            f"Use gpus {machine.gpus}, or submit where there is Slurm."
        ]
    return []
