"""The configs and templates that go with a sheet from the laptop to the cluster."""

import hashlib
import os
import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from orchestrator.config.file import SHARED_CONFIG, config_path, load_config
from orchestrator.mirror.link import FORMAT, Conflict
from orchestrator.model.errors import InputError, RowError
from orchestrator.render.templates import TemplateLibrary
from orchestrator.sheet import read_sheet
from orchestrator.store.files import replace_file
from orchestrator.store.lock import locked
from orchestrator.store.paths import STATE_FOLDER

Files = dict[str, bytes | None]


class _Received(msgspec.Struct):
    """For each file, the digests of the versions that came from a laptop and may be replaced."""

    format: int = FORMAT
    digests: dict[str, list[str]] = {}


def gather(sheet: Path) -> Files:
    """A template that is not on the laptop, or is named from the root or `~`, is the cluster's."""
    files: Files = {}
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
    return library.files


def receive(folder: Path, files: Files) -> None:
    """Write them all, unless that would replace a file that was written or edited here."""
    changes = {name: new for name, new in files.items() if _content(folder / name) != new}
    record = folder / STATE_FOLDER / ".received.json"
    digests = {name: _digest(content) for name, content in files.items() if content is not None}
    if not changes and all([each] == _load(record).digests.get(n) for n, each in digests.items()):
        return
    with locked(folder / STATE_FOLDER / ".receiving"):
        known = _load(record).digests
        for name, new in list(changes.items()):
            old = _content(folder / name)
            if old is None or _digest(old) in known.get(name, ()) or _say_the_same(old, new):
                continue
            if new is not None:
                raise Conflict(
                    f"{name} was changed on the cluster, and differs from yours. Neither was "
                    f"overwritten. Copy {folder / name} over yours, or delete it there."
                )
            del changes[name]  # A config that only the cluster has.
        # Until every file is written, each may be at its old version or its new one.
        _save(record, known | {n: [*known.get(n, ()), each] for n, each in digests.items()})
        for name, new in changes.items():
            (folder / name).unlink() if new is None else replace_file(folder / name, new)
        _save(record, known | {name: [each] for name, each in digests.items()})


def _say_the_same(config: bytes, other: bytes | None) -> bool:
    """A sweep that began on the cluster has the laptop's config there, but for its [remote]."""
    with suppress(ValueError):
        old, new = (tomllib.loads((each or b"").decode("utf-8-sig")) for each in (config, other))
        return "remote" not in old and new.pop("remote", None) is not None and old == new
    return False


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _load(record: Path) -> _Received:
    return msgspec.json.decode(_content(record) or b"{}", type=_Received)


def _save(record: Path, digests: dict[str, list[str]]) -> None:
    replace_file(record, msgspec.json.encode(_Received(digests=digests)))
