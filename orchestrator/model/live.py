"""What a live page asks about its sweep, and the reply. For a laptop they travel through ssh."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class LiveRequest(Struct, frozen=True):
    kind: Literal["page", "update", "row"]
    seen: str = ""  # For an update: the version that the page has.
    idx: int = 0  # For a row.


class LiveReply(Struct, frozen=True):
    gzipped: bytes = b""  # It is empty if the page has the newest version, or on a failure.
    failure: str | None = None


Feed = Callable[[LiveRequest], LiveReply]
