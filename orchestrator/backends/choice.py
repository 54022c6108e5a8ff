"""Picking a backend by name. Each is imported only when it is wanted."""

import shutil

from msgspec.structs import replace

from orchestrator.backends.protocol import Backend
from orchestrator.records.site import Site
from orchestrator.records.state import State
from orchestrator.store.paths import Paths


def find_site(backend: str) -> Site:
    """Raises BackendError if there is a Slurm that does not answer: nothing falls back to local."""
    if backend == "slurm" or (backend == "auto" and shutil.which("sbatch")):
        from orchestrator.backends.slurm.site import slurm_site

        return slurm_site()
    from orchestrator.backends.local.machine import local_site

    return local_site()


def with_cap(site: Site, qos: object) -> Site:
    """The site with its cap on jobs, which is slow to read."""
    if not site.accounting:
        return site
    from orchestrator.backends.slurm.cap import read_cap

    return replace(site, max_jobs=read_cap(site.name, None if qos is None else str(qos)))


def backend_of(paths: Paths, state: State) -> Backend:
    if state.site.backend == "slurm":
        from orchestrator.backends.slurm.backend import SlurmBackend

        return SlurmBackend(paths, state)
    from orchestrator.backends.local.backend import LocalBackend

    return LocalBackend(paths, state)
