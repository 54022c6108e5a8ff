"""Pinning the checkpoints that a run's branches wait for, before its trainer can delete them."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.model.script import BranchPoint
from orchestrator.runner.claim import Claim

LOOK_EVERY = 2.0  # Seconds, while the trainer prints. It also looks at each new step.
LOOK_IN_SILENCE = 30.0


class Pinner:
    """It works in a thread, since a copy to another file system can take minutes."""

    def __init__(self, claim: Claim, on_pinned: Callable[[], None]) -> None:
        self._claim, self._on_pinned = claim, on_pinned
        self._step: int | None = None
        self._printed_at: float | None = None
        self._pinned: set[str] = set()
        self._points = claim.files.branch_points()
        self._closing = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def want(self, points: list[BranchPoint]) -> None:
        """A branch may be added at any time."""
        if points != self._points:
            self._points = points
            self._woken.set()

    def reached(self, step: int | None, printed_at: float | None) -> None:
        was_silent = printed_at != self._printed_at and self._is_silent()
        is_news, self._step, self._printed_at = step != self._step, step, printed_at
        if self._points and (is_news or was_silent):
            self._woken.set()

    def close(self) -> None:
        self._points, self._closing = self._claim.files.branch_points(), True
        self._woken.set()
        self._thread.join()

    def _is_silent(self) -> bool:
        return time.monotonic() - (self._printed_at or 0) > LOOK_IN_SILENCE

    def _work(self) -> None:
        while True:
            is_last = self._closing
            self._woken.clear()
            if self._pin_those_in_reach() and not is_last:
                threading.Thread(target=self._on_pinned, daemon=True).start()
            if is_last:
                return
            if not self._closing:
                self._woken.wait(LOOK_IN_SILENCE if self._is_silent() else LOOK_EVERY)

    def _pin_those_in_reach(self) -> bool:
        """Whether any was pinned. Of those that lie ahead of the log, only the next is tried."""
        before = len(self._pinned)
        for point in sorted(self._points, key=lambda point: point.step or 0):
            is_ahead = self._step is not None and (point.step or 0) > self._step
            if not (point.pin in self._pinned or self._pin(point)) and is_ahead:
                break
        return len(self._pinned) > before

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
