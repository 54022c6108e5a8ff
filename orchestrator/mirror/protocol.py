"""What a laptop asks of `sweep serve`, and the replies. They travel as JSON."""

from msgspec import Raw, Struct

from orchestrator.mirror.config_files import Files
from orchestrator.mirror.merge import Merged, Offer


class Request(Struct, frozen=True, tag=True):
    folder: str  # As the config spells it.
    sheet: str  # Its name.


class Sync(Request, frozen=True):
    files: Files  # The configs and templates.
    offer: Offer
    screen: tuple[int, int] | None  # The size of the terminal, if the status is wanted too.


class Command(Request, frozen=True):
    words: list[str]  # As they were typed after `sweep`.
    variables: dict[str, str]
    exports: dict[str, str] = {}  # By parameter, the paths that are to be written on the laptop.


class LastStatus(Struct, frozen=True):
    time: float
    screen: list[str]
    json: Raw


class Synced(Struct, frozen=True, tag=True):
    merged: Merged
    status: LastStatus | None


class Exported(Struct, frozen=True, tag=True):
    exit_code: int
    stdout: str
    stderr: str
    files: dict[str, bytes]  # By their paths on the laptop.


class Failed(Struct, frozen=True, tag=True):
    message: str
    is_input: bool
