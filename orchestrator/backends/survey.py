"""Finding out what a site is like, while the caller gets on with its own work."""

import shutil
from functools import cached_property

from msgspec.structs import replace

from orchestrator.backends.slurm.site import CapInquiry, SiteInquiry
from orchestrator.model.site import Site


class Survey:
    """Slurm is asked at once, and waited for when an answer is needed."""

    def __init__(self, backend: str, *, with_cap: bool = True) -> None:
        on_slurm = backend == "slurm" or (backend == "auto" and shutil.which("sbatch"))
        self._of_cap = CapInquiry() if on_slurm and with_cap else None  # The slower goes first.
        self._of_site = SiteInquiry() if on_slurm else None

    @cached_property
    def site(self) -> Site:
        """All but its cap. If Slurm does not answer, it raises: nothing falls back to local."""
        if self._of_site:
            return self._of_site.site()
        from orchestrator.backends.local_queue import local_site

        return local_site()

    def capped_site(self, qos: object) -> Site:
        """With the cap on jobs in that QOS."""
        if not (self._of_cap and self.site.accounting):
            return self.site
        cap = self._of_cap.cap(self.site.name, None if qos is None else str(qos))
        return replace(self.site, max_jobs=cap)
