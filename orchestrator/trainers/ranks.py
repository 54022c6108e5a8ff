"""The processes of a run, be they one or many. Every rank must make the same calls."""

from typing import TypeVar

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

    def disband(self) -> None:
        if not self._alone:
            self.wait_for_all()
            dist.destroy_process_group()
