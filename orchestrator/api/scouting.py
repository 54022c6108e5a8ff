"""Asking the site about itself in the background, while a submit gets ready.

Slurm's accounting takes as long to answer as importing Jinja and rendering a thousand rows, so
this module is light and starts first.
"""

from importlib import import_module
from pathlib import Path

from orchestrator.backends.survey import Survey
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
        self._survey = Survey(backend)

    def site(self) -> Site:
        """All but its cap on jobs. Raises BackendError."""
        return self._survey.site

    def capped_site(self) -> Site:
        if self.site().accounting:  # submitit is slow to import, and there is time to kill.
            import_module("orchestrator.backends.slurm.executor")
        return self._survey.capped_site(self.config.resources.qos)
