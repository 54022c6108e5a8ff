"""Reading how many jobs the site lets a user have."""

import getpass
from concurrent.futures import ThreadPoolExecutor

from orchestrator.backends.protocol import BackendError
from orchestrator.backends.slurm.commands import slurm, table


def read_cap(cluster: str, qos: str | None) -> int | None:
    """The cap of the rows' QOS, or else the user's. Any other is found out by being refused."""
    pool, user = ThreadPoolExecutor(), f"user={getpass.getuser()}"
    of_qos = pool.submit(_ask, "qos", "format=Name,MaxSubmitPU")
    of_user = pool.submit(_ask, "assoc", user, "format=Cluster,MaxSubmit")
    defaults = pool.submit(_ask, "assoc", user, "format=Cluster,DefaultQOS,QOS")
    pool.shutdown(wait=False)  # The last is the slowest, and matters only if some QOS has a cap.
    caps = {name: int(cap) for name, cap in table(of_qos.result(), 2) if cap.isdigit()}
    if caps and (cap := caps.get(qos or _default_qos(defaults.result(), cluster))):
        return cap
    by_account = [cap for name, cap in table(of_user.result(), 2) if name == cluster]
    return max(map(int, by_account)) if by_account and all(map(str.isdigit, by_account)) else None


def _default_qos(associations: str, cluster: str) -> str:
    for name, default, allowed in table(associations, 3):
        if name == cluster and (default or "," not in allowed):
            return default or allowed
    return "normal"


def _ask(*query: str) -> str:
    try:
        return slurm("sacctmgr", "-nP", "show", *query, timeout=10)
    except BackendError:
        return ""
