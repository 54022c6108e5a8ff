"""A sweep's backend. Each is imported only when it is wanted."""

from orchestrator.backends.protocol import Backend
from orchestrator.records.state import State
from orchestrator.store.paths import Paths


def backend_of(paths: Paths, state: State) -> Backend:
    if state.site.backend == "slurm":
        from orchestrator.backends.slurm.backend import SlurmBackend

        return SlurmBackend(paths, state)
    from orchestrator.backends.local.backend import LocalBackend

    return LocalBackend(paths, state)
