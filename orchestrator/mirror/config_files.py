"""The configs and templates that go with a sheet from the laptop to the cluster."""

import hashlib
import os
import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from orchestrator.config.file import SHARED_CONFIG, RemoteTable, config_path, load_config
from orchestrator.mirror.access import Access
from orchestrator.mirror.link import Conflict
from orchestrator.model.errors import InputError, RowError
from orchestrator.render.templates import TemplateLibrary
from orchestrator.sheet import read_sheet
from orchestrator.store.files import replace_file
from orchestrator.store.lock import locked
from orchestrator.store.paths import STATE_FOLDER
from orchestrator.store.readers import OWNER, readers_of, restrict


class File(msgspec.Struct, frozen=True):
    content: bytes | None  # None for a config that the laptop does not have.
    shared: list[str] = []  # Digests of the versions that this laptop has had in that folder.
    access: Access = Access()


Files = dict[str, File]


class SharedVersions:
    """What a laptop's folder has sent to one folder of a cluster. Its sheets share `sweep.toml`."""

    def __init__(self, folder: Path, remote: RemoteTable) -> None:
        place = _digest(f"{remote.machine}:{remote.folder}".encode())[:16]
        self._folder, self._file = folder, folder / STATE_FOLDER / ".sent" / f"{place}.json"

    def offer(self, contents: dict[str, bytes | None]) -> Files:
        """The cluster may take these and its reply be lost, so they count as shared from now."""
        known = self._load()
        self._save({n: [*known.get(n, ()), *_digests(n, each)] for n, each in contents.items()})
        return {
            name: File(content, known.get(name, []), Access.of(self._folder / name))
            for name, content in contents.items()
        }

    def confirm(self, files: Files) -> None:
        self._save({name: _digests(name, file.content) for name, file in files.items()})

    def _load(self) -> dict[str, list[str]]:
        with suppress(FileNotFoundError, msgspec.DecodeError):  # Any difference is then a conflict.
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, list[str]])
        return {}

    def _save(self, changes: dict[str, list[str]]) -> None:
        known = self._load()
        after = known | {name: list(dict.fromkeys(each)) for name, each in changes.items()}
        if after != known:
            replace_file(self._file, msgspec.json.encode(after), OWNER)


def _digests(name: str, content: bytes | None) -> list[str]:
    return [] if content is None else [_digest(content), _split(name, content)[1]]


def gather(sheet: Path) -> dict[str, bytes | None]:
    """The files to send. A template that is missing, or has a full path, is the cluster's own."""
    files: dict[str, bytes | None] = {}
    for name in (config_path(sheet).name, SHARED_CONFIG):
        files[name] = path.read_bytes() if (path := sheet.with_name(name)).exists() else None
    for name in map(os.path.normpath, _templates(sheet)):
        if name.startswith(os.pardir + os.sep):
            raise InputError(
                f"The template {name} cannot be sent, since it lies outside the sheet's folder. "
                "Move it in, or name a copy on the cluster by its full path."
            )
        if not name.startswith((os.sep, "~")):
            files[name] = (sheet.parent / name).read_bytes()
    return files


def _templates(sheet: Path) -> set[str]:
    config = load_config(sheet)
    library = TemplateLibrary(config, sheet.parent)
    cells = (
        line.cells.get("command")
        for line in read_sheet(sheet, config.tab, encoding=config.encoding).lines
    )
    commands = {config.command, *(stage.command for stage in config.after.values())}
    commands |= {cell.text for cell in cells if cell and "{%" in cell.text}
    readings = [partial(library.for_command, command) for command in commands if command]
    for read in readings + [partial(library.named, name) for name in [config.template] if name]:
        with suppress(RowError):  # The cluster reports it, unless it has the missing template.
            read()
    return set(library.files)


def receive(folder: Path, files: Files) -> None:
    """Write them all, unless that would replace a version that this laptop has never had."""
    if any(_content(folder / name) != file.content for name, file in files.items()):
        with locked(folder / STATE_FOLDER / ".receiving"):
            for name in [name for name, file in files.items() if _must_replace(folder, name, file)]:
                _write(folder, name, files[name])
    for name, file in files.items():
        restrict(folder / name, file.access.readers)


def _must_replace(folder: Path, name: str, file: File) -> bool:
    """Whether the cluster's copy is to become the laptop's. Raises Conflict."""
    old, new = _content(folder / name), file.content
    if old == new:
        return False
    if old is None:
        removed = _content(_tombstone(folder, name)) or b""
        if new is not None and removed.decode() in file.shared:
            raise Conflict(
                f"{name} was deleted from another machine. Delete yours too, or to bring it back, "
                f"delete {_tombstone(folder, name)} on the cluster."
            )
        return True
    if _digest(old) in file.shared or _differs_only_in_remote(name, old, file):
        return True
    if new is None:  # A config that only the cluster has.
        return False
    raise Conflict(
        f"{name} was changed on the cluster or from another machine, and differs from yours. "
        f"Neither was overwritten. Copy {folder / name} over yours, or delete it there."
    )


def _write(folder: Path, name: str, file: File) -> None:
    path, tombstone = folder / name, _tombstone(folder, name)
    if file.content is None:
        replace_file(tombstone, _digest(path.read_bytes()).encode())
        path.unlink()
    else:
        replace_file(path, file.content, file.access.readers & readers_of(path))
        tombstone.unlink(missing_ok=True)


def _tombstone(folder: Path, name: str) -> Path:
    """It holds the digest of a file that a laptop deleted, so that no other brings it back."""
    return folder / STATE_FOLDER / ".deleted" / name


def _differs_only_in_remote(name: str, old: bytes, file: File) -> bool:
    """Each laptop may have a [remote] of its own, and a sweep that began on the cluster none."""
    remote, rest = _split(name, old)
    their_remote, their_rest = _split(name, file.content or b"")
    is_known = rest == their_rest or rest in file.shared
    return file.content is not None and remote != their_remote and is_known


def _split(name: str, content: bytes) -> tuple[object, str]:
    """A config's [remote], and a digest of what else it says."""
    with suppress(ValueError, RecursionError):
        if name.endswith(".toml"):
            config = tomllib.loads(content.decode("utf-8-sig"))
            return config.pop("remote", None), _digest(repr(config).encode())
    return None, _digest(content)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
