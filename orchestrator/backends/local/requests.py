"""Requests of one machine. They are spelt as for Slurm, so that a config serves on both."""

from msgspec.structs import replace

from orchestrator.backends.slurm.requests import SlurmRequests
from orchestrator.model.errors import RowError
from orchestrator.model.script import Request, Script


class LocalRequests(SlurmRequests):
    def faults(self, request: Request) -> list[str]:
        if request.nodes > 1:
            return [
                f"nodes is {request.nodes}, but the local backend has one machine. Use nodes 1."
            ]
        if request.gpus > (gpus := self._gpus):
            return [
                f"gpus is {request.gpus_used:g}, but this machine has {gpus}. "
                f"Use gpus {gpus}, or submit where there is Slurm."
            ]
        return []

    @property
    def _gpus(self) -> int:
        return self._site.partitions[self._site.name].gpus

    def _gpus_per_node(self, partition: str | None) -> int | None:
        return None

    def _with_default_gpus(self, request: Request) -> Request:
        """One GPU, if the machine has any. Jobs that were given none would all use the first."""
        return replace(request, gpus=min(1, self._gpus))

    def _placed(self, request: Request, script: Script) -> Request:
        if script.enters_by_step:
            raise RowError('Pyxis needs Slurm. Use runtime = "apptainer" under [container].')
        return request
