"""The processes of a run, be they one or many. Every rank must make the same calls."""

import atexit
import os
import sys
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._alone = not dist.is_initialized()
        self.is_first = self._alone or dist.get_rank() == 0

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        if not self._alone:
            dist.all_reduce(total)
        return total.item()

    def any(self, condition: bool) -> bool:
        return self.sum(condition) > 0

    def count(self) -> int:
        """Counted rather than read from the environment: launchers can leave ranks unconnected."""
        return round(self.sum(1))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self._alone:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def wait_for_all(self) -> None:
        self.sum(0)

    def exit(self) -> NoReturn:
        """End the process with code 0, without tearing the interpreter down.

        Gloo's threads outlive their group while a model refers to it. One that lets go of its last
        tensor during the teardown aborts the process, which would fail a finished run.
        """
        if not self._alone:
            self.wait_for_all()
            dist.destroy_process_group()
        atexit._run_exitfuncs()  # These end Megatron's checkpoint writers.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
