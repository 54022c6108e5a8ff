"""A link between an original and its mirror: what it remembers, and the steps of a sync."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, Self, TypeVar

import msgspec
from msgspec import Struct

from orchestrator.mirror.merge import Edit, Merged, Offer
from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.units import brief_time
from orchestrator.store.files import replace_file
from orchestrator.store.lock import locked
from orchestrator.store.paths import Paths, ignore_in_git, sources_of
from orchestrator.store.readers import OWNER, readers_of

FORMAT = 1
_MOST_SENT = 8
_MOST_LISTED = 12


class Unreachable(SweepError):
    """There is no connection. Nothing is wrong with either copy."""


class NotInstalled(InputError):
    """The other machine has no `sweep` that this one can work with."""


class Conflict(InputError):
    """A file was edited in both places."""


class Record(Struct, kw_only=True):
    """What a link keeps in the sweep's folder, on the machine that syncs."""

    format: int = FORMAT
    base: bytes | None = None  # `Offer` explains `base`, `sent` and `columns`.
    sent: list[bytes] = []
    columns: list[str] = []
    synced: float | None = None

    @classmethod
    def load(cls, path: Path) -> Self | None:
        try:
            stored = msgspec.json.decode(content := path.read_bytes(), type=Record)
            if stored.format > FORMAT:
                raise InputError(f"{path} has format {stored.format}. Upgrade to a newer sweep.")
            return msgspec.json.decode(content, type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise SweepError(f"{path} is damaged: {error}. Delete it to link anew.") from None

    @property
    def age(self) -> str:
        return f"{brief_time(time.time() - self.synced)} ago" if self.synced else "never"


R = TypeVar("R", bound=Record)


class Link(ABC, Generic[R]):
    """`sheet` is the file on this machine: a laptop's original, or a Google Sheet's mirror."""

    def __init__(self, sheet: Path, file: Path, record: R) -> None:
        self.sheet, self.paths, self.record = sheet, Paths.of_sheet(sheet), record
        self.warnings: list[str] = []
        self.unshared: Sequence[Edit] = ()  # The mirror's edits that the original could not take.
        self._file = file

    def sync(self) -> None:
        """A sync may safely be cut off. Raises Unreachable, Conflict or another SweepError."""
        with locked(self.paths.sync_lock):
            ignore_in_git(self.paths.home.parent)
            self.record = self.record.load(self._file) or self.record
            content = self._read_original()
            base, sent = self.record.base, self.record.sent
            offer = Offer(content, base, sent, self.record.columns, self.record.synced)
            if content not in (base, *sent):  # The mirror may take it, and its reply be lost.
                self.record.sent = [*sent[: _MOST_SENT - 1], content]
                self._save()
            merged = self._merge(offer)
            if merged.conflict is not None:
                self.record.sent = sent  # The mirror did not take this version.
                self._save()
                raise Conflict("\n".join(self._describe_conflict(merged)))
            self.record.base, self.record.sent = content, []
            self.record.columns, self.record.synced = merged.columns, time.time()
            try:
                self.unshared = merged.mirror_edits
                if self._write_original(content, merged):
                    self.record.base, self.unshared = merged.content, ()
            finally:
                self._save()

    def _save(self) -> None:
        """The record holds copies of the sheet, so it is no more readable than that."""
        readers = readers_of(*sources_of(self.sheet)) if self.sheet.exists() else OWNER
        replace_file(self._file, msgspec.json.encode(self.record), readers)

    def _describe_conflict(self, merged: Merged) -> Iterator[str]:
        original, mirror = self._places()
        yield f"{self.sheet.name} differs in its two copies. Neither was overwritten."
        yield from listed(f"Edited in {mirror}:", merged.mirror_edits)
        yield from listed(f"Edited in {original}:", merged.conflict or [])
        yield f"Make the first edits in {original} too. To drop them, delete {mirror}."

    @abstractmethod
    def _places(self) -> tuple[str, str]:
        """What to call the original and the mirror."""

    @abstractmethod
    def _read_original(self) -> bytes: ...

    @abstractmethod
    def _merge(self, offer: Offer) -> Merged: ...

    @abstractmethod
    def _write_original(self, content: bytes, merged: Merged) -> bool:
        """Give the original the results. Returns whether it now has all that the mirror has."""


def listed(title: str, edits: Sequence[Edit]) -> list[str]:
    lines = [f"    {edit.text}" for edit in edits[:_MOST_LISTED]]
    if len(edits) > _MOST_LISTED:
        lines.append(f"    and {len(edits) - _MOST_LISTED:,} more")
    return [f"  {title}", *lines] if edits else []
