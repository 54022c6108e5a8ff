"""Picking a backend by name. Each is imported only when it is wanted."""

import shutil
from collections.abc import Callable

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


def with_cap(site: Site, qos: object) -> Callable[[], Site]:
    """Starts to read the site's cap on jobs. The function returned waits for it."""
    if not site.accounting:
        return lambda: site
    from orchestrator.backends.slurm.cap import ask_for_cap

    cap = ask_for_cap(site.name, None if qos is None else str(qos))
    return lambda: replace(site, max_jobs=cap())


def backend_of(paths: Paths, state: State) -> Backend:
    if state.site.backend == "slurm":
        from orchestrator.backends.slurm.backend import SlurmBackend

        return SlurmBackend(paths, state)
    from orchestrator.backends.local.backend import LocalBackend

    return LocalBackend(paths, state)
