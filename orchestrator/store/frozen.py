"""Scripts and tickets: written once by a pass, read by runners."""

import os

import msgspec

from orchestrator.records.script import Script, ScriptRef
from orchestrator.records.ticket import Ticket
from orchestrator.store.environment import freeze_environment
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths


class ScriptFile:
    """Gathers the scripts that one command accepts, so that a thousand rows make one file."""

    def __init__(self) -> None:
        self._name = f"{os.urandom(4).hex()}.jsonl"
        self._content = bytearray()

    def add(self, script: Script) -> ScriptRef:
        ref = ScriptRef(self._name, len(self._content))
        self._content += msgspec.json.encode(script) + b"\n"
        return ref

    def save(self, paths: Paths) -> None:
        if self._content:
            freeze_environment(paths, self._name)
            replace_file(paths.scripts / self._name, bytes(self._content))


def load_script(paths: Paths, ref: ScriptRef) -> Script:
    with (paths.scripts / ref.file).open("rb") as file:
        file.seek(ref.offset)
        return msgspec.json.decode(file.readline(), type=Script)


def save_ticket(paths: Paths, ticket: Ticket) -> None:
    replace_file(paths.ticket(ticket.token), msgspec.json.encode(ticket))


def load_ticket(paths: Paths, token: str) -> Ticket:
    return msgspec.json.decode(paths.ticket(token).read_bytes(), type=Ticket)
