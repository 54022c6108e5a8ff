"""An event: something that happened to a row, or to the whole sweep."""

from msgspec import Struct

SWEEP_ITSELF = "sweep"  # As `by`, for what one of sweep's own rules decided.


class Event(Struct, frozen=True, gc=False):
    time: float
    idx: int | None  # None for the whole sweep.
    stage: str | None
    event: str
    by: str | None = None  # The user who asked for it. None if it only happened.
    detail: str = ""
