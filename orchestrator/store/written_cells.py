"""All that write-back has ever put into the sheet, by which it knows what the user typed.

An old copy of the sheet may come back at any time, so nothing is forgotten. The file has twelve
bytes for each distinct cell: a hash of its result's name and value, and its row's index.
"""

import hashlib
import os
import struct
from collections.abc import Collection, Iterable

from orchestrator.store.paths import Paths

_RECORD = struct.Struct("<8sI")


class WrittenCells:
    def __init__(self, paths: Paths) -> None:
        self._path = paths.written_cells
        self._rows: dict[bytes, set[int]] = {}
        self._unsaved = bytearray()
        self.exists = self._path.exists()
        content = self._path.read_bytes() if self.exists else b""
        self._length = len(content) - len(content) % _RECORD.size  # A crash may cut the last short.
        for key, idx in _RECORD.iter_unpack(content[: self._length]):
            self._rows.setdefault(key, set()).add(idx)

    def rows_with(self, name: str, text: str) -> Collection[int]:
        return self._rows.get(_key(name, text), ())

    def add(self, idx: int, cells: Iterable[tuple[str, str]]) -> None:
        for key in (_key(name, text) for name, text in cells):
            if idx not in (rows := self._rows.setdefault(key, set())):
                rows.add(idx)
                self._unsaved += _RECORD.pack(key, idx % (1 << 32))

    def save(self) -> None:
        """Under the sweep's lock, and before the sheet is written."""
        if self._unsaved or not self.exists:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb") as file:
                file.seek(self._length)
                self._length += file.write(self._unsaved)
                file.flush()
                os.fsync(descriptor)
            self._unsaved, self.exists = bytearray(), True


def _key(name: str, text: str) -> bytes:
    return hashlib.blake2b(f"{name}\0{text}".encode(errors="replace"), digest_size=8).digest()
