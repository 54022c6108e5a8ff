"""Who may read a file, in a form that means the same on another machine."""

import grp
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from orchestrator.store.readers import EVERYONE, OWNER, Readers, readers_of


class Access(Struct, frozen=True):
    everyone: bool = True
    group: str | None = None  # By its name, since its number differs between machines.

    @classmethod
    def of(cls, path: Path) -> Self:
        readers = readers_of(path)
        with suppress(KeyError):
            if readers.group is not None and not readers.acl:
                return cls(False, grp.getgrgid(readers.group).gr_name)
        return cls(readers.everyone)

    @property
    def readers(self) -> Readers:
        """If this machine has no group of that name, only the owner may read."""
        with suppress(KeyError):
            if self.group is not None:
                return Readers(group=grp.getgrnam(self.group).gr_gid)
        return EVERYONE if self.everyone else OWNER
