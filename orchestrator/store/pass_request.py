"""How jobs that end together share one pass.

The first to end leaves a request and waits for the lock. Any other that finds the request can exit
at once, since it has written its outcome, and the pass that removes the request reads it later.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.store.paths import Paths

ABANDONED = 60.0  # Seconds after which a request's maker has died, since it would have given up.


@contextmanager
def pass_requested(paths: Paths, *, only_report: bool) -> Iterator[bool]:
    """Gives whether the caller is to make the pass. One that only reports submits nothing."""
    request = paths.report_request if only_report else paths.pass_request
    is_ours = _make(request)
    try:
        yield is_ours
    except BaseException:
        if is_ours:
            request.unlink(missing_ok=True)
        raise


def take_requests(paths: Paths, *, only_report: bool) -> None:
    """A pass calls this when it has the lock, and before it reads any outcome."""
    with suppress(OSError):
        paths.report_request.unlink(missing_ok=True)
        if not only_report:
            paths.pass_request.unlink(missing_ok=True)


def _make(request: Path) -> bool:
    try:
        request.touch(exist_ok=False)
    except FileExistsError:
        with suppress(FileNotFoundError):
            if abs(time.time() - request.stat().st_mtime) < ABANDONED:
                return False
        request.touch()
    return True
