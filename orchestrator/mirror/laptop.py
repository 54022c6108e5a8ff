"""A sheet on this machine, whose sweep and mirror are on another that ssh or kubectl reaches."""

import base64
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from orchestrator.config.file import RemoteTable, load_config
from orchestrator.mirror import config_files
from orchestrator.mirror.access import Access
from orchestrator.mirror.link import Link, Record
from orchestrator.mirror.merge import Merged, Offer
from orchestrator.mirror.protocol import (
    Command,
    Exported,
    Failed,
    LastStatus,
    Request,
    Sync,
    Synced,
)
from orchestrator.mirror.ssh import Dialogue, connection_to
from orchestrator.model.errors import InputError, SweepError
from orchestrator.sheet import Delayed, replace_sheet, results_beside
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths
from orchestrator.store.readers import readers_of, restrict

_SCREEN_VARIABLES = ("COLUMNS", "LINES", "NO_COLOR")  # No other variable leaves the laptop.

Reply = TypeVar("Reply", Synced, Exported)


class LaptopRecord(Record, kw_only=True):
    remote: RemoteTable  # So that jobs can be stopped while the config is broken.
    status: LastStatus | None = None


class Laptop(Link[LaptopRecord]):
    def __init__(self, sheet: Path) -> None:
        file = Paths.of_sheet(sheet).remote
        record = LaptopRecord.load(file)
        try:
            self.remote = load_config(sheet).remote
        except InputError:
            if record is None:
                raise
            self.remote = record.remote
        super().__init__(sheet, file, record or LaptopRecord(remote=self.remote))
        self.connection = connection_to(self.remote)
        self.wants_status = False  # Whether a sync also fetches the status, for when it is offline.

    def run(self, words: list[str], *, terminal: bool, with_input: bool) -> int:
        """Run a command there. Its words travel as data, which no shell can take for code."""
        request = self._encoded(words)
        return self.connection.stream(request, terminal=terminal, with_input=with_input)

    def converse(self, words: list[str]) -> Dialogue:
        """Start a command there that answers each line of its input with a line."""
        return self.connection.converse(self._encoded(words))

    def _encoded(self, words: list[str]) -> str:
        return base64.b64encode(msgspec.json.encode(self._command(words, {}))).decode()

    def export(self, words: list[str], exports: dict[str, str]) -> Exported:
        """Run a command there, and return the files that it wrote for these parameters."""
        return self._ask(self._command(words, exports), Exported)

    def _command(self, words: list[str], exports: dict[str, str]) -> Command:
        variables = {name: os.environ[name] for name in _SCREEN_VARIABLES if name in os.environ}
        return Command(self.remote.folder, self.sheet.name, words, variables, exports)

    def _ask(self, request: Request, kind: type[Reply]) -> Reply:
        content = self.connection.ask(msgspec.json.encode(request))
        # A logout file may print after the reply's line.
        reply = msgspec.json.decode(content.partition(b"\n")[0], type=kind | Failed)
        if isinstance(reply, Failed):
            raise (InputError if reply.is_input else SweepError)(reply.message)
        assert isinstance(reply, kind)
        return reply

    def _places(self) -> tuple[str, str]:
        return "your copy", f"{self.remote.machine}:{self.remote.folder}/{self.sheet.name}"

    def _read_original(self) -> bytes:
        self._files = config_files.gather(self.sheet)  # It also refuses a sheet that is half-saved.
        for copy in (self.paths.backup(self.sheet), results_beside(self.sheet)):
            restrict(copy, readers_of(self.sheet))
        last = self.record.remote
        if (last.machine, last.folder) != (self.remote.machine, self.remote.folder):
            self.record.base, self.record.sent = None, []  # They were shared with another mirror.
        self.record.remote = self.remote
        return self.sheet.read_bytes()

    def _merge(self, offer: Offer) -> Merged:
        size = shutil.get_terminal_size()
        screen = (size.columns, size.lines) if self.wants_status else None
        shared = config_files.SharedVersions(self.sheet.parent, self.remote)
        files, offer = shared.offer(self._files), replace(offer, access=Access.of(self.sheet))
        reply = self._ask(Sync(self.remote.folder, self.sheet.name, files, offer, screen), Synced)
        shared.confirm(files)
        self.record.status = reply.status or self.record.status
        return reply.merged

    def _write_original(self, content: bytes, merged: Merged) -> bool:
        if merged.beside is not None:
            replace_file(results_beside(self.sheet), merged.beside, readers_of(self.sheet))
        try:
            replace_sheet(self.sheet, content, merged.content, self.paths.backup(self.sheet))
        except Delayed as error:
            self.warnings.append(f"The sheet is behind: {error}")
            return False
        if edits := merged.mirror_edits:
            more = f", and {len(edits) - 1:,} more" if len(edits) > 1 else ""
            what = f"what was edited on {self.remote.machine}: {edits[0].text}{more}"
            self.warnings.append(f"{self.sheet.name} took {what}.")
        return True
