"""A cluster's partitions, limits and cap on jobs, and the requests that it can never grant."""

import getpass
import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.backends.slurm.commands import SlurmCall, slurm, table
from orchestrator.backends.slurm.options import gpu_entry, option
from orchestrator.model.errors import BackendError, SweepError, nearest
from orchestrator.model.script import Request
from orchestrator.model.site import Partition, Site
from orchestrator.model.units import clock_time, count, parse_duration

_NAMES: dict[str | None, str] = {}  # By slurm.conf, so that not every pass has to ask.


def cluster_name() -> str:
    known = os.environ.get("SLURM_CLUSTER_NAME") or _NAMES.get(os.environ.get("SLURM_CONF"))
    return known or _config(slurm("scontrol", "show", "config")).get("ClusterName", "")


class SiteInquiry:
    """The controller is asked as soon as this is made."""

    def __init__(self) -> None:
        self._config = SlurmCall("scontrol", "show", "config")
        self._nodes = SlurmCall("sinfo", "--all", "-hN", "-o", "%N|%P|%c|%m|%l|%G")
        self._sharing = SlurmCall("scontrol", "--all", "--oneliner", "show", "partition")

    def site(self) -> Site:
        """All but the cap on jobs."""
        config = _config(self._config.answer())
        try:
            nodes = self._nodes.answer()
        except BackendError:
            if not _private(config) & {"nodes", "partitions"}:
                raise
            nodes = ""  # With no partitions, no request is checked against their limits.
        site, sharing = _site(config, nodes), ""
        with suppress(BackendError):
            sharing = self._sharing.answer()
        # Slurm 22.05 says it in the first way, and 26.05 in the second.
        whole = re.findall(
            r"PartitionName=(\S+) .*\b(?:OverSubscribe=EXCLUSIVE|Exclusive=(?:NODE|TOPO))", sharing
        )
        is_linear = "linear" in config.get("SelectType", "")
        partitions = {
            name: replace(each, whole_nodes=is_linear or name in whole)
            for name, each in site.partitions.items()
        }
        return replace(site, partitions=partitions)


def private_data() -> set[str]:
    """What the site hides from ordinary users, such as `jobs` and `nodes`."""
    return _private(_config(slurm("scontrol", "show", "config")))


def _private(config: dict[str, str]) -> set[str]:
    return set(config.get("PrivateData", "").lower().split(","))


def _site(config: dict[str, str], nodes: str) -> Site:
    partitions, default = _partitions(nodes)
    max_array = int(config.get("MaxArraySize", "1001"))
    if max_array < 1:
        raise SweepError("This cluster has job arrays turned off (MaxArraySize is 0).")
    if tasks := re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")):
        max_array = min(max_array, int(tasks[1]))
    return Site(
        backend="slurm",
        name=config.get("ClusterName", ""),
        partitions=partitions,
        default_partition=default,
        largest_batch=min(max_array, 10_001),  # A longer list of tasks may not fit a command line.
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
    )


def _config(shown: str) -> dict[str, str]:
    config = dict(re.findall(r"^(\w+) += (.*)$", shown, re.MULTILINE))
    _NAMES[os.environ.get("SLURM_CONF")] = config.get("ClusterName", "")
    return config


def _partitions(sinfo: str) -> tuple[dict[str, Partition], str | None]:
    members: dict[str, list[list[str]]] = {}
    for line in table(sinfo, 6):
        members.setdefault(line[1], []).append(line)
    partitions = {}
    for name, lines in members.items():
        nodes, _, cpus, memory, limits, gres = zip(*lines, strict=True)
        partitions[name.removesuffix("*")] = Partition(
            nodes=nodes,
            cpus=max(int(each.rstrip("+")) for each in cpus),
            gpus=max(map(gpus_in, gres)),
            mem_mb=max(int(each.rstrip("+")) for each in memory),
            max_seconds=parse_duration(limits[0]),
        )
    return partitions, next((name[:-1] for name in members if name.endswith("*")), None)


def gpus_in(gres: str) -> int:
    """The count in `gpu:8` or `gpu:a100:4(S:0-1),gpu:v100:2`."""
    entries = map(gpu_entry, re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(count for _, count in filter(None, entries))


class Association(NamedTuple):
    """What accounting allows a user in one account."""

    account: str
    cap: str
    default_qos: str
    allowed_qos: str


class CapInquiry:
    """Accounting is slow to answer, so it is asked as soon as this is made."""

    def __init__(self, user: str | None = None) -> None:
        self._of_qos = _ask("qos", "format=Name,MaxSubmitPU")
        fields = "format=Cluster,Account,MaxSubmit,DefaultQOS,QOS"
        self._of_user = _ask("assoc", f"user={user or getpass.getuser()}", fields)

    def cap(self, cluster: str, qos: str | None) -> int | None:
        """That of the rows' QOS, or else the user's. Any other is found out by being refused."""
        caps, associations = self._qos_caps(), self._associations(cluster)
        if cap := caps.get(qos or _default_qos(associations)):
            return cap
        by_account = [each.cap for each in associations]
        capped = by_account and all(map(str.isdigit, by_account))
        return max(map(int, by_account)) if capped else None

    def counted(
        self, cluster: str, jobs: Counter[tuple[str, str]], requests: Collection[Request]
    ) -> int:
        """How many of these jobs, by QOS and account, count against the cap on such requests.

        A QOS counts only its own jobs, and so does an account. Where the requests leave open
        which applies, this is the least, since Slurm refuses what does not fit.
        """
        caps, associations = self._qos_caps(), self._associations(cluster)
        by_qos: Counter[str] = Counter()
        by_account: Counter[str] = Counter()
        for (qos, account), number in jobs.items():
            by_qos[qos] += number
            by_account[account] += number
        named = {option(each, "qos") or _default_qos(associations) for each in requests}
        allowed = {qos for each in associations for qos in each.allowed_qos.split(",")}
        accounts = {option(each, "account") for each in requests}
        counts = [
            by_qos[qos] if qos in caps else by_account[each.account]
            for qos in named or allowed
            for each in associations
            if each.account in accounts or None in accounts or not accounts
        ]
        return min(counts, default=jobs.total())

    def _qos_caps(self) -> dict[str, int]:
        return {name: int(cap) for name, cap in _lines(self._of_qos, 2) if cap.isdigit()}

    def _associations(self, cluster: str) -> list[Association]:
        return [Association(*rest) for name, *rest in _lines(self._of_user, 5) if name == cluster]


def _default_qos(associations: list[Association]) -> str:
    sole = (each.allowed_qos for each in associations if "," not in each.allowed_qos)
    defaults = [os.environ.get("SBATCH_QOS"), *(each.default_qos for each in associations), *sole]
    return next(filter(None, defaults), "normal")


def wall_limits(owner: str) -> list[float] | None:
    """Each limit that a QOS or association may put on a job's time. None if Slurm does not say."""
    questions = (
        _ask("qos", "format=Name,MaxWall"),
        _ask("assoc", f"user={owner}", "format=User,MaxWall"),
    )
    lines = [line for question in questions for line in _lines(question, 2)]
    return list(filter(None, (parse_duration(wall) for _, wall in lines))) if lines else None


def _ask(*query: str) -> SlurmCall:
    return SlurmCall("sacctmgr", "-nP", "show", *query)


def _lines(question: SlurmCall, fields: int) -> list[list[str]]:
    try:
        return table(question.answer(timeout=10), fields)
    except BackendError:
        return []


def beyond_limits(asked: Request, site: Site) -> list[str]:
    if not site.partitions:
        return []
    names = asked.queue.split(",") if asked.queue else []
    if unknown := [name for name in names if name not in site.partitions]:
        cure = nearest(unknown[0], site.partitions, "partition")
        return [f"there is no partition {unknown[0]!r}. {cure}"]
    # A site may route a job that names no partition, so then any partition will do.
    names = names or sorted(site.partitions, key=lambda name: name != site.default_partition)
    faults = [_beyond_partition(asked, name, site.partitions[name]) for name in names]
    return faults[0] if faults and all(faults) else []


def _beyond_partition(asked: Request, name: str, offer: Partition) -> list[str]:
    faults, overcommits = [], {"--overcommit", "-O"} & set(asked.native)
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
    elif (tasks := option(asked, "ntasks-per-node") or "").isdecimal() and not overcommits:
        faults += _beyond_cpus(int(tasks), asked.cpus or 1, name, offer)
    if (asked.mem_mb or 0) > offer.mem_mb > 1:  # 1 is what Slurm shows for memory left unset.
        faults.append(f"mem is more than a node of partition {name} has. Use mem {offer.mem_mb}M.")
    # A QOS can lift the partition's time limit.
    if offer.max_seconds and (asked.seconds or 0) > offer.max_seconds and not option(asked, "qos"):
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
