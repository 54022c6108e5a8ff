"""Reading a cluster's partitions and limits."""

import os
import re

from orchestrator.backends.protocol import BackendError, Unreachable
from orchestrator.backends.slurm.commands import Question, slurm, table
from orchestrator.records.durations import parse_duration
from orchestrator.records.site import Partition, Site

_NAMES: dict[str | None, str] = {}  # By slurm.conf, so that not every pass has to ask.


def cluster_name() -> str:
    known = os.environ.get("SLURM_CLUSTER_NAME") or _NAMES.get(os.environ.get("SLURM_CONF"))
    return known or _config(slurm("scontrol", "show", "config")).get("ClusterName", "")


class SiteInquiry:
    """The controller is asked as soon as this is made."""

    def __init__(self) -> None:
        self._config = Question("scontrol", "show", "config")
        self._nodes = Question("sinfo", "--all", "-hN", "-o", "%N|%P|%c|%m|%l|%G")

    def site(self) -> Site:
        """All but the cap on jobs."""
        try:
            config, nodes = self._config.answer(), self._nodes.answer()
        except BackendError as error:
            raise Unreachable(error) from None
        return _site(_config(config), nodes)


def _site(config: dict[str, str], nodes: str) -> Site:
    partitions, default = _partitions(nodes)
    max_array = int(config.get("MaxArraySize", "1001"))
    if max_array < 1:
        raise BackendError("This cluster has job arrays turned off (MaxArraySize is 0).")
    if tasks := re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")):
        max_array = min(max_array, int(tasks[1]))
    return Site(
        backend="slurm",
        name=config.get("ClusterName", ""),
        partitions=partitions,
        default_partition=default,
        max_array=min(max_array, 10_001),  # A longer list of tasks may not fit a command line.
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
            gpus=max(map(_gpus, gres)),
            mem_mb=max(int(each.rstrip("+")) for each in memory),
            max_seconds=parse_duration(limits[0]),
        )
    return partitions, next((name[:-1] for name in members if name.endswith("*")), None)


def _gpus(gres: str) -> int:
    """The count in `gpu:8` or `gpu:a100:4(S:0-1),gpu:v100:2`."""
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    counts = (entry.rpartition(":")[2] for entry in entries if entry.startswith("gpu:"))
    return sum(int(count) for count in counts if count.isdigit())
