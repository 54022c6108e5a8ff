"""A runner's work on checkpoints: pinning those that branches wait for, and taking its own."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator.model.script import BranchPoint
from orchestrator.runner.claim import Claim

LOOK_EVERY = 2.0  # Seconds, while the trainer prints. It also looks at each new step.
LOOK_IN_SILENCE = 30.0
LEAST_REST = 0.5


class Pinner:
    """It works in a thread, since a copy to another file system can take minutes."""

    def __init__(self, claim: Claim, on_pinned: Callable[[], None]) -> None:
        self._claim, self._on_pinned = claim, on_pinned
        self._step: int | None = None
        self._printed_at: float | None = None
        self._pinned: dict[str, BranchPoint] = {}
        # When an unfinished checkpoint was first seen, by pin and whether the log is past its step.
        self._waiting_since: dict[tuple[str, bool], float] = {}
        self._due_at: dict[str, float] = {}  # By pin, when to look at such a checkpoint again.
        self._copying: dict[str, threading.Thread] = {}
        self._points = claim.files.branch_points()
        self._closing = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def want(self, points: list[BranchPoint]) -> None:
        """Take the latest list of checkpoints to pin, since a branch may be added at any time."""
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
                # The Trainer may have saved a pinned step once more, on the signal to stop.
                for point in list(self._pinned.values()):
                    self._look(point)
                return
            if not self._closing:
                self._woken.wait(self._rest())

    def _rest(self) -> float:
        usual = LOOK_IN_SILENCE if self._is_silent() else LOOK_EVERY
        due_at = min(
            (self._due_at.get(each.pin, math.inf) for each in self._points), default=math.inf
        )
        return min(usual, max(LEAST_REST, due_at - time.monotonic()))

    def _pin_those_in_reach(self) -> bool:
        """Whether any was pinned. Of those that lie ahead of the log, only the next is tried."""
        before = len(self._pinned)
        for point in sorted(self._points, key=lambda point: point.step or 0):
            is_ahead = self._step is not None and (point.step or 0) > self._step
            if not (point.pin in self._pinned or self._pin(point)) and is_ahead:
                break
        return len(self._pinned) > before

    def _pin(self, point: BranchPoint) -> bool:
        now = time.monotonic()
        if now < self._due_at.get(point.pin, 0) and not self._closing:
            return False
        self._due_at.pop(point.pin, None)
        is_pinned, is_begun = self._look(point)
        if is_pinned:
            self._pinned[point.pin] = point
        elif is_begun:
            # A look opens each file of the checkpoint, so they thin out as the wait goes on.
            is_passed = (self._step or 0) > (point.step or 0)
            since = self._waiting_since.setdefault((point.pin, is_passed), now)
            self._due_at[point.pin] = now + (now - since) / 10
        if (is_pinned or is_begun) and not self._closing:
            self._protect(point)
        return is_pinned

    def _look(self, point: BranchPoint) -> tuple[bool, bool]:
        """Whether the checkpoint is pinned, and whether its save has begun."""
        with suppress(OSError, ImportError):  # The package may be away, during a reinstall.
            from orchestrator.frameworks.checkpoints import LAYOUTS
            from orchestrator.store.checkpoints import Checkpoints

            saved = Checkpoints(self._claim.paths, point, self._step, done=False, layouts=LAYOUTS)
            return saved.look(pin=True).pinned is not None, saved.is_begun
        return False, False

    def _protect(self, point: BranchPoint) -> None:
        """Copying has a thread of its own, for which neither a look nor the job's end waits."""
        earlier = self._copying.get(point.pin)

        def protect() -> None:
            if earlier:
                earlier.join()
            with suppress(OSError, ImportError):
                from orchestrator.frameworks.checkpoints import LAYOUTS
                from orchestrator.store.pins import Pin

                Pin(self._claim.paths, point).protect(LAYOUTS)

        if point.pin in self._pinned or not (earlier and earlier.is_alive()):
            self._copying[point.pin] = threading.Thread(target=protect, daemon=True)
            self._copying[point.pin].start()


def take_checkpoint(claim: Claim) -> None:
    """See that the run finds no checkpoint but its own, or a branch its parent's.

    Raises OSError if the script must not start.
    """
    folder, point = claim.script.saves and claim.script.saves.folder, claim.task.branch
    run_dir = os.path.normpath(claim.run_dir)
    if not folder or Path(os.path.normpath(folder)).is_relative_to(run_dir):
        _take_parents_checkpoint(claim)
        return
    from orchestrator.frameworks.huggingface.ownership import OutputFolder

    output = OutputFolder(claim.paths.located(folder))
    output.check(claim.run_id, _first_began(claim), point.pinned if point else None)
    _take_parents_checkpoint(claim)
    output.take(claim.run_id)


def _first_began(claim: Claim) -> float | None:
    """The start of the first earlier attempt whose script may have run, and so may have saved.

    A runner writes N.sh after the checks of this module and just before it starts the script. So
    one that was killed and left no N.sh has written nothing, and vouches for no checkpoint.
    """
    for attempt in claim.earlier:
        script = claim.files.file(attempt.number, "sh")
        if attempt.script_started or (attempt.may_have_begun and script.exists()):
            return attempt.started
    return None


def _take_parents_checkpoint(claim: Claim) -> None:
    """Hand a branch its checkpoint. Once the branch has logged a step, it resumes like any run."""
    point, saves = claim.task.branch, claim.script.saves
    if not (point and point.pin):
        return
    from orchestrator.frameworks.checkpoints import LAYOUTS
    from orchestrator.store.checkpoints import hand_over

    copy_in = saves.start_copy if saves else ""
    if not any(attempt.progressed for attempt in claim.earlier):
        has_run = _first_began(claim) is not None
        hand_over(claim.paths, point, LAYOUTS, copy_in, has_run=has_run)
    elif copy_in and not claim.paths.located(copy_in).exists():
        with suppress(OSError):  # The branch may have a checkpoint of its own by now.
            hand_over(claim.paths, point, LAYOUTS, copy_in)
