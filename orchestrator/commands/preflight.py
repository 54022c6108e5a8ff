"""What a submit finds out first: its config, the stored sweep and the site.

Slurm's accounting takes as long to answer as importing Jinja and rendering a thousand rows, so
this module is light and starts first.
"""

from pathlib import Path

from orchestrator.backends.survey import Survey
from orchestrator.config.file import load_config
from orchestrator.model.errors import InputError, nearest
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
        self.survey = Survey(backend)
