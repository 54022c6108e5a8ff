"""The files through which passes and the workers of packed runs hand over slots.

`queue.json` is a pass's list of the slots that wait. `SLOT` is a link to the worker that has taken
one, or to `cancelled`. Whoever makes that link first has the slot, so it never starts twice.
`SLOT.exit-N` is there once its runner has exited with code N.
"""

import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from orchestrator.policy.packs import Queue, Taken
from orchestrator.policy.settle import LATE_FILES
from orchestrator.store.allocations import load_allocation
from orchestrator.store.files import names_in, read_file, replace_file
from orchestrator.store.paths import Paths

_CANCELLED, _EXIT = "cancelled", ".exit-"


class Slots:
    def __init__(self, paths: Paths) -> None:
        self._paths, self._folder = paths, paths.slots
        self._queue = paths.slots / "queue.json"

    def offer(self, queue: Queue) -> None:
        if queue != self.queue():
            replace_file(self._queue, msgspec.json.encode(queue), durable=False)

    def queue(self) -> Queue:
        """Empty if it cannot be read, as NFS may fail to just after it was replaced."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(read_file(self._queue), type=Queue)
        return Queue()

    def take(self, slot: str, worker: str, restarts: int) -> bool:
        holder = f"{worker}.{restarts}"
        try:
            (self._folder / slot).symlink_to(holder)
        except FileExistsError:  # NFS also says so if it had to send our own request twice.
            return str((self._folder / slot).readlink()) == holder
        return True

    def cancel(self, slot: str) -> None:
        """Cancel a waiting slot. A taken one is stopped by its run's permit, or by its worker."""
        self._folder.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (self._folder / slot).symlink_to(_CANCELLED)

    def note_exit(self, slot: str, code: int) -> None:
        (self._folder / f"{slot}{_EXIT}{code}").symlink_to(slot)

    def taken(self, slots: Collection[str]) -> dict[str, Taken]:
        names = set(names_in(self._folder))
        exits = dict(name.split(_EXIT) for name in names if _EXIT in name)
        found, heard = {}, dict[str, bool]()
        for slot in names.intersection(slots):
            holder = str((self._folder / slot).readlink())
            if holder == _CANCELLED:
                found[slot] = Taken(None)
                continue
            if holder not in heard:
                record = load_allocation(self._paths, holder)
                is_recent = record is not None and time.time() - record.updated < LATE_FILES
                heard[holder] = is_recent and record is not None and not record.ended
            worker, _, restarts = holder.rpartition(".")
            code = int(exits[slot]) if slot in exits else None
            found[slot] = Taken(worker, int(restarts), code, heard[holder])
        return found
