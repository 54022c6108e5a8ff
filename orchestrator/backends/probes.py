"""What `doctor` says of one check."""

from enum import StrEnum

from msgspec import Struct


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"  # Sweeps will run, with something missing.
    FAILED = "failed"
    UNKNOWN = "unknown"


class Finding(Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    cure: str | None = None
