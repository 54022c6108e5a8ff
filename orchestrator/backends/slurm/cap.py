"""Reading how many jobs the site lets a user have."""

import getpass

from orchestrator.backends.protocol import BackendError
from orchestrator.backends.slurm.commands import Question, table


class CapInquiry:
    """Accounting is slow to answer, so it is asked as soon as this is made."""

    def __init__(self) -> None:
        self._user = f"user={getpass.getuser()}"
        self._of_qos = _ask("qos", "format=Name,MaxSubmitPU")
        self._of_user = _ask("assoc", self._user, "format=Cluster,MaxSubmit")

    def cap(self, cluster: str, qos: str | None) -> int | None:
        """That of the rows' QOS, or else the user's. Any other is found out by being refused."""
        caps = {name: int(cap) for name, cap in _lines(self._of_qos, 2) if cap.isdigit()}
        if caps and (cap := caps.get(qos or self._default_qos(cluster))):
            return cap
        by_account = [cap for name, cap in _lines(self._of_user, 2) if name == cluster]
        capped = by_account and all(map(str.isdigit, by_account))
        return max(map(int, by_account)) if capped else None

    def _default_qos(self, cluster: str) -> str:
        associations = _ask("assoc", self._user, "format=Cluster,DefaultQOS,QOS")
        for name, default, allowed in _lines(associations, 3):
            if name == cluster and (default or "," not in allowed):
                return default or allowed
        return "normal"


def _ask(*query: str) -> Question:
    return Question("sacctmgr", "-nP", "show", *query)


def _lines(question: Question, fields: int) -> list[list[str]]:
    try:
        return table(question.answer(timeout=10), fields)
    except BackendError:
        return []
