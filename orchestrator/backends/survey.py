"""Choosing a backend, and finding out what its site is like.

Slurm's accounting takes as long to answer as importing Jinja and rendering a thousand rows. So this
module is light, and a submit makes its survey before it does anything else.
"""

import shutil
from collections.abc import Callable
from functools import cached_property
from typing import get_args

from msgspec.structs import replace

from orchestrator.backends.slurm.site import CapInquiry, SiteInquiry
from orchestrator.backends.tables import BackendName, Tables
from orchestrator.model.errors import BackendError, InputError, nearest
from orchestrator.model.site import Site
from orchestrator.model.state import State

BACKENDS = get_args(BackendName)


class Survey:
    """Slurm is asked at once, and waited for when an answer is needed."""

    def __init__(
        self, backend: str, tables: Tables, stored: State | None = None, *, with_cap: bool = True
    ) -> None:
        if backend not in BACKENDS:
            cure = nearest(backend, BACKENDS, "backend")
            raise InputError(f"There is no backend {backend!r}. {cure}")
        if backend == "auto" and stored and stored.active:
            backend = stored.site.backend
        on_slurm = backend == "slurm" or (backend == "auto" and shutil.which("sbatch"))
        backend = "slurm" if on_slurm else backend
        self._known = stored.site if stored and stored.site.backend == backend else None
        self._kubernetes = tables.kubernetes if backend == "kubernetes" else None
        self._of_cap = CapInquiry() if on_slurm and with_cap else None  # The slower goes first.
        self._of_site = SiteInquiry() if on_slurm else None

    @property
    def site(self) -> Site:
        """Without its cap. If the cluster does not answer, it is what was last known of it."""
        return self._answer[0]

    @property
    def unreachable(self) -> str | None:
        """That the cluster does not answer, and why. Nothing then falls back to this machine."""
        return self._answer[1]

    def capped_site(self, qos: object) -> Site:
        """With the cap on jobs in that QOS."""
        if self.unreachable or not (self._of_cap and self.site.accounting):
            return self.site
        cap = self._of_cap.cap(self.site.name, None if qos is None else str(qos))
        return replace(self.site, max_jobs=cap)

    @cached_property
    def _answer(self) -> tuple[Site, str | None]:
        if self._kubernetes:
            from orchestrator.backends.kubernetes.client import Api
            from orchestrator.backends.kubernetes.requests import check_table

            check_table(self._kubernetes)
            return self._asking("Kubernetes", Api(self._kubernetes.namespace).site)
        if self._of_site is None:
            from orchestrator.backends.local.machine import local_site

            return local_site(), None
        return self._asking("Slurm", self._of_site.site)

    def _asking(self, name: str, ask: Callable[[], Site]) -> tuple[Site, str | None]:
        try:
            return ask(), None
        except BackendError as error:
            site = self._known or Site(name.lower(), "unknown", {})
            return site, f"{name} does not answer ({error})"
