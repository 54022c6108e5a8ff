"""Asking the site about itself in the background, while a submit gets ready.

Slurm's accounting takes as long to answer as importing Jinja and rendering a thousand rows, so
this module is light and starts first.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.backends.choice import find_site, with_cap
from orchestrator.plan.config import load_config
from orchestrator.plan.faults import nearest
from orchestrator.records.errors import InputError
from orchestrator.records.site import Site
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state

_BACKENDS = ("auto", "slurm", "local")


class Scout:
    def __init__(self, paths: Paths, sheet: Path, backend: str | None) -> None:
        self.config, self.stored = load_config(sheet), load_state(paths)
        backend = backend or self.config.backend
        if backend not in _BACKENDS:
            raise InputError(
                f"There is no backend {backend!r}. {nearest(backend, _BACKENDS, 'backend')}"
            )
        if backend == "auto" and self.stored and self.stored.active:
            backend = self.stored.site.backend
        pool = ThreadPoolExecutor()
        self._site = pool.submit(find_site, backend)
        self._capped = pool.submit(lambda: with_cap(self.site(), self.config.resources.qos))
        pool.shutdown(wait=False)

    def site(self) -> Site:
        """All but its cap on jobs. Raises BackendError."""
        return self._site.result()

    def capped_site(self) -> Site:
        return self._capped.result()
