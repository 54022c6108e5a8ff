"""Frozen code: a tar file for each distinct content, and the list of which run is to have which.

A job reads that list as its attempt starts, so `submit --new-code` costs no place in the queue.
"""

import io
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from orchestrator.model.script import Code
from orchestrator.model.state import State
from orchestrator.store.files import names_in, read_file, replace_file
from orchestrator.store.paths import Paths
from orchestrator.store.readers import readers_of


class CodeFile(NamedTuple):
    content: bytes
    mode: int
    mtime: float  # A build tool compiles a source again if it seems newer than its output.


def save_snapshot(paths: Paths, digest: str, root: Path, files: Mapping[str, CodeFile]) -> None:
    """`files` are by their paths below `root`. Nobody may read it who could not read them all."""
    if paths.snapshot(digest).exists():
        return
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, file in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(file.content), file.mode, int(file.mtime)
            archive.addfile(member, io.BytesIO(file.content))
    readers = readers_of(paths.state, *(root / name for name in files))
    replace_file(paths.snapshot(digest), content.getvalue(), readers)


def files_of(paths: Paths, digest: str) -> Iterator[tuple[str, CodeFile]]:
    """One at a time, to keep the runner small. Raises OSError if the file is lost or damaged."""
    try:
        with tarfile.open(paths.snapshot(digest), "r:") as archive:
            for member in archive:
                if content := archive.extractfile(member):
                    yield member.name, CodeFile(content.read(), member.mode, member.mtime)
    except tarfile.TarError as error:
        raise OSError(f"{paths.snapshot(digest)} is damaged: {error}") from None


def edited_files(paths: Paths, digest: str, root: Path) -> Iterator[str]:
    """Contents are compared, since NFS may give a file's old size and time until it is opened."""
    return (name for name, file in files_of(paths, digest) if not holds(root / name, file))


def holds(path: Path, file: CodeFile) -> bool:
    try:
        with path.open("rb") as opened:
            return opened.read(len(file.content) + 1) == file.content
    except OSError:
        return False


def save_assignments(paths: Paths, state: State) -> None:
    runs: dict[Code, list[str]] = {}
    for run in state.runs.values():
        if run.code and not run.cleaned:
            runs.setdefault(run.code, []).append(run.key)
    if runs or paths.code.exists():
        replace_file(paths.code, msgspec.json.encode(list(runs.items())))


def assigned_code(paths: Paths, run_key: str) -> Code | None:
    if paths.code.name not in names_in(paths.home):  # The listing also refreshes the NFS cache.
        return None
    assignments = msgspec.json.decode(read_file(paths.code), type=list[tuple[Code, list[str]]])
    return next((code for code, keys in assignments if run_key in keys), None)
