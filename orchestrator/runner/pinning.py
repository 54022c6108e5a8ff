"""Pinning the checkpoints that a run's branches wait for, before its trainer can delete them."""

import threading
from collections.abc import Callable
from contextlib import suppress

from orchestrator.model.script import BranchPoint
from orchestrator.runner.claim import Claim

LOOK_EVERY = 2.0  # Seconds. It also looks at each new step.


class Pinner:
    """It works in a thread, since a copy to another file system can take minutes."""

    def __init__(self, claim: Claim, on_pinned: Callable[[], None]) -> None:
        self._claim, self._on_pinned = claim, on_pinned
        self._step: int | None = None
        self._pinned: set[str] = set()
        self._points: list[BranchPoint] = []
        self._closing = False
        self._stepped = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def reached(self, step: int | None) -> None:
        if step != self._step:
            self._step = step
            if self._points:
                self._stepped.set()

    def close(self) -> None:
        self._closing = True
        self._stepped.set()
        self._thread.join()

    def _work(self) -> None:
        while True:
            is_last = self._closing
            self._stepped.clear()
            asked = self._claim.files.branch_points()  # A branch may be added at any time.
            self._points = [point for point in asked if point.pin not in self._pinned]
            if [point for point in self._points if self._pin(point)] and not is_last:
                threading.Thread(target=self._on_pinned, daemon=True).start()
            if is_last:
                return
            self._stepped.wait(0 if self._closing else LOOK_EVERY)

    def _pin(self, point: BranchPoint) -> bool:
        with suppress(OSError, ImportError):  # The package may be away, during a reinstall.
            from orchestrator.store.checkpoints import Checkpoints

            checkpoints = Checkpoints(self._claim.paths, point, self._step, done=False)
            if checkpoints.look(pin=True).pinned is not None:
                self._pinned.add(point.pin)
        return point.pin in self._pinned


def take_checkpoint(claim: Claim) -> None:
    """Give a branch its parent's checkpoint. From its first step on, it resumes like any run."""
    point = claim.task.branch
    if point and point.pin and not any(attempt.progressed for attempt in claim.earlier):
        from orchestrator.store.checkpoints import hand_over

        hand_over(claim.paths, point)
