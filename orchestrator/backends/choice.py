"""The backend of a site, or of the job that this process is in. Only that one is imported."""

from orchestrator.backends.api import Allocation, Backend
from orchestrator.model.script import Resources
from orchestrator.model.site import Site
from orchestrator.model.state import State
from orchestrator.store.paths import Paths


def backend_for(site: Site) -> type[Backend]:
    if site.backend == "slurm":
        from orchestrator.backends.slurm.backend import SlurmBackend

        return SlurmBackend
    from orchestrator.backends.local.backend import LocalBackend

    return LocalBackend


def backend_of(paths: Paths, state: State) -> Backend:
    return backend_for(state.site)(paths, state)


def allocation_of(paths: Paths, resources: Resources, local_job_id: str | None) -> Allocation:
    """The job that this process is in. Only the local backend names it on the command line."""
    if local_job_id:
        from orchestrator.backends.local.allocation import LocalAllocation

        return LocalAllocation(local_job_id, resources)
    from orchestrator.backends.slurm.allocation import SlurmAllocation

    return SlurmAllocation(paths)
