"""Writes that a reader on any machine sees whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from orchestrator.store.readers import EVERYONE, Readers, open_for

_BLOCK = 1 << 16


def read_file(path: Path) -> bytes:
    """As `Path.read_bytes`, in three system calls for its nine. On Lustre each is a round trip."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        blocks = [os.read(descriptor, _BLOCK)]
        while len(blocks[-1]) == _BLOCK:
            blocks.append(os.read(descriptor, _BLOCK))
        return b"".join(blocks)
    finally:
        os.close(descriptor)


def replace_file(
    path: Path, content: bytes, readers: Readers = EVERYONE, *, durable: bool = True
) -> None:
    """Unless it is `durable`, a power cut may leave the old content or an empty file."""
    with _draft(path, content, readers, durable) as draft:
        draft.replace(path)


def create_file(path: Path, content: bytes, readers: Readers = EVERYONE) -> None:
    """Raises FileExistsError in all but one of any number of processes that try."""
    with _draft(path, content, readers) as draft:
        os.link(draft, path)
        draft.unlink()


@contextmanager
def _draft(path: Path, content: bytes, readers: Readers, durable: bool = True) -> Iterator[Path]:
    """A hidden file with the content, beside the path. It is removed only if something fails."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    create = partial(open_for, draft, os.O_WRONLY, readers)
    try:
        descriptor = create()
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = create()
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        yield draft
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def names_in(folder: Path) -> list[str]:
    """The finished files of a folder, which need not exist yet."""
    try:
        return [name for name in os.listdir(folder) if name[0] != "."]  # noqa: PTH208 (faster)
    except FileNotFoundError:
        return []
