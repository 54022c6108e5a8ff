"""What a runner is handed, so that it never reads the state."""

from msgspec import Struct

from orchestrator.records.script import Resources, ScriptRef
from orchestrator.records.settings import Settings
from orchestrator.records.state import run_key


class Task(Struct, frozen=True, array_like=True):
    idx: int
    number: int
    folder: str
    script: ScriptRef
    forgiven: int

    @property
    def key(self) -> str:
        return run_key(self.idx, self.number)


class Ticket(Struct, frozen=True):
    """One array."""

    token: str
    sweep_id: str
    logs: str
    resources: Resources
    settings: Settings
    tasks: dict[int, Task]
    excluded: tuple[str, ...] = ()
