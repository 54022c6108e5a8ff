"""Reading how many jobs the site lets a user have."""

import getpass
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from orchestrator.backends.protocol import BackendError
from orchestrator.backends.slurm.commands import slurm, table


def ask_for_cap(cluster: str, qos: str | None) -> Callable[[], int | None]:
    """sacctmgr takes as long as planning a thousand rows, so its answer is fetched later."""
    pool, fields = ThreadPoolExecutor(), "format=Cluster,MaxSubmit,DefaultQOS,QOS"
    accounts = pool.submit(_ask_accounting, "assoc", f"user={getpass.getuser()}", fields)
    qualities = pool.submit(_ask_accounting, "qos", "format=Name,MaxSubmitPU")
    pool.shutdown(wait=False)
    return lambda: _max_jobs(qos, cluster, accounts.result(), qualities.result())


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
