"""Decoding a stored record of any released format, and refusing one of a newer format."""

import re
from pathlib import Path
from typing import TypeVar

import msgspec

from orchestrator.model.errors import InputError
from orchestrator.model.formats import FORMAT

Record = TypeVar("Record")


class _Header(msgspec.Struct):
    format: int = 2  # Before format 3, only the state had this field.


_HEADER = msgspec.json.Decoder(_Header)


def decode(content: bytes, kind: type[Record], path: Path) -> Record:
    """Raises msgspec.DecodeError if the content is damaged. `path` is only for messages."""
    version = _HEADER.decode(content).format
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this version of sweep reads up to "
            f"format {FORMAT}. Upgrade to a newer sweep."
        )
    try:
        if version == FORMAT:
            return msgspec.json.decode(content, type=kind)
        from orchestrator.store import migrate

        migrated = migrate.FORWARD[kind](msgspec.json.decode(content))
        return msgspec.json.decode(msgspec.json.encode(migrated), type=kind)
    except msgspec.ValidationError as error:
        if not re.search("unknown field|Invalid (enum )?value", str(error)):
            raise
        raise InputError(
            f"{path} holds something that this version of sweep does not know, and would lose: "
            f"{error}. Nothing was changed. Upgrade to a newer sweep."
        ) from None
    except (TypeError, AttributeError, KeyError) as error:  # The migration met the wrong shape.
        raise msgspec.DecodeError(repr(error)) from None
