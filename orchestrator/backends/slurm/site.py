"""Reading a cluster's partitions and limits."""

import getpass
import os
import re
from concurrent.futures import ThreadPoolExecutor

from orchestrator.backends.protocol import BackendError
from orchestrator.backends.slurm.commands import slurm, table
from orchestrator.records.durations import parse_duration
from orchestrator.records.site import Partition, Site


def cluster_name() -> str:
    return os.environ.get("SLURM_CLUSTER_NAME") or _config().get("ClusterName", "")


def slurm_site(qos: str | None) -> Site:
    with ThreadPoolExecutor() as pool:
        nodes = pool.submit(slurm, "sinfo", "--all", "-hN", "-o", "%N|%P|%c|%m|%l|%G")
        fields = "format=Cluster,MaxSubmit,DefaultQOS,QOS"
        accounts = pool.submit(_ask_accounting, "assoc", f"user={getpass.getuser()}", fields)
        qualities = pool.submit(_ask_accounting, "qos", "format=Name,MaxSubmitPU")
        try:
            config = _config()
            partitions, default = _partitions(nodes.result())
        except BackendError as error:
            raise BackendError(
                f"Slurm does not answer ({error}). Nothing was submitted.\n"
                "Try again later, or pass `--backend local` to run on this machine."
            ) from None
    max_array = int(config.get("MaxArraySize", "1001"))
    if max_array < 1:
        raise BackendError("This cluster has job arrays turned off (MaxArraySize is 0).")
    if tasks := re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")):
        max_array = min(max_array, int(tasks[1]))
    name = config.get("ClusterName", "")
    return Site(
        backend="slurm",
        name=name,
        partitions=partitions,
        default_partition=default,
        max_array=min(max_array, 10_001),  # A longer list of tasks may not fit a command line.
        max_jobs=_max_jobs(qos, name, accounts.result(), qualities.result()),
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
    )


def _config() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (.*)$", slurm("scontrol", "show", "config"), re.MULTILINE))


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


def _max_jobs(qos: str | None, cluster: str, accounts: str, qualities: str) -> int | None:
    """The cap of the rows' QOS, or else the user's. Any other is found out by being refused."""
    mine = [line for line in table(accounts, 4) if line[0] == cluster]
    by_qos = {name: int(cap) for name, cap in table(qualities, 2) if cap.isdigit()}
    caps = []
    for _, cap, default, allowed in mine or [[cluster, "", "", ""]]:
        name = qos or default or (allowed if allowed and "," not in allowed else "normal")
        caps.append(by_qos.get(name) or (int(cap) if cap.isdigit() else 0))
    return max(caps) if all(caps) else None


def _ask_accounting(*query: str) -> str:
    try:
        return slurm("sacctmgr", "-nP", "show", *query, timeout=10)
    except BackendError:
        return ""
