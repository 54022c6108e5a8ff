"""What a script's shells saw go wrong, though the script went on to exit 0.

`runner/watch.bash` notes the events, in every bash of the job, and leaves out housekeeping such
as `mkdir`. A failure that training went on after counts for nothing.
"""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from orchestrator.model.attempt import Fault, Reason

_WRAPPER = (
    r"(?:time|env|exec|nohup|nice|timeout|stdbuf|numactl|taskset|setsid)(?: +(?:-\S+|\d\S*))* +"
)
_PREFIX = rf"""\s*(?:\w+=\S* +|{_WRAPPER})*["']?"""
_TRAINER = (
    r"(?:\S*/)?(?:srun|mpirun|mpiexec|torchrun|accelerate|deepspeed|apptainer|singularity|uv"
    r"|python[\d.]*(?! +-c| +-m +(?:pip|wandb|tensorboard|torch\._inductor)| \S*tensorboard))\b"
)
_INDIRECT = r"\$|\./|(?:eval|bash|sh) "  # In a row's own script, these stand for its trainer.
_NOT_FOUND = 127
_CURE = "If that command may fail, end it with `|| true`"


class Event(Struct, frozen=True):
    depth: int  # 1 for the row's script, 2 for a script that it calls, and so on.


class Failed(Event, frozen=True):
    # A failure was `tested` by `if`, `&&` or `||`. That of `cd` or `source` is one of `setup`.
    how: Literal["tested", "unnoticed", "tested-setup", "unnoticed-setup"]
    code: int
    offset: int  # The length of the log when it failed.
    line: int  # 0 if it is in a file that the script sources.
    command: str

    @property
    def fault(self) -> Fault:
        if self.command == "wait":
            return Fault(Reason.ERROR, f"a job in the background exited with {self.code}")
        script = "the script" if self.depth == 1 else "a script that the row calls"
        place = f"line {self.line} of {script}" if self.line else f"a file that {script} sources"
        said = f"`{self.command[:80]}` in {place} exited with {self.code}"
        return Fault(Reason.ERROR, f"{said}. {_CURE}")

    @property
    def is_of_training(self) -> bool:
        names = f"{_TRAINER}|{_INDIRECT}" if self.depth == 1 and self.line else _TRAINER
        return self.command == "wait" or bool(re.match(f"{_PREFIX}(?:{names})", self.command))


class Forgiven(Event, frozen=True):
    """A command failed, and was followed by `|| true`."""

    # The length of the log when it began and ended.
    began: int
    ended: int


class Background(Event, frozen=True):
    """A program was started with `&`."""


class Foreground(Event, frozen=True):
    """A program is about to be started, or waited for."""


class Leftover(Struct, frozen=True):
    """A process that outlived the script, and that its agent ended."""

    offset: int  # The length of the log when the script exited.
    command: str


class ShellReport:
    """`advanced_at` is the offset in the log of the last line that showed training go on."""

    def __init__(self, events: Iterable[Event], advanced_at: int) -> None:
        self._advanced_at = advanced_at
        self._failures: list[Failed] = []
        self._forgiven: list[Forgiven] = []
        self._used_background = False
        self._unawaited: Background | None = None  # No program was started after it.
        # With no program after it, `cd x && train` skipped the training, or the trainer is missing.
        self._last_failure: Failed | None = None
        for event in events:
            self._add(event)

    @property
    def failed_training(self) -> Fault | None:
        """Such a failure would have ended a `command`, which runs under `set -e`."""
        own = (each for each in self._failures if each.depth == 1 and each.how == "unnoticed")
        return next((each.fault for each in own if each.is_of_training), None)

    @property
    def failed_program(self) -> Fault | None:
        first = next(iter(self._failures), self._last_failure)
        return first.fault if first else None

    def forgives(self, error: Fault) -> bool:
        """Whether the error came from a command that may fail, and that was not the trainer."""
        offset = error.offset or 0
        return any(self._advanced_at < each.began <= offset < each.ended for each in self._forgiven)

    def work_cut_short(self, leftovers: Iterable[Leftover]) -> Fault | None:
        """A monitor is no work: the script went on to train after starting it."""
        for leftover in leftovers:
            if self._used_background:
                is_work = self._unawaited is not None
            else:  # Something other than bash left it behind.
                trained_before = 0 <= self._advanced_at < leftover.offset
                is_work = not trained_before and bool(re.match(_TRAINER, leftover.command))
            if is_work:
                message = (
                    f"the script ended while `{leftover.command[:80]}` was still running, so that "
                    "was stopped. Have the script wait for it, or end it if it is only a monitor"
                )
                return Fault(Reason.ERROR, message)
        return None

    def _add(self, event: Event) -> None:
        match event:
            case Failed() if event.offset > self._advanced_at:
                self._add_failure(event)
            case Forgiven():
                self._forgiven.append(event)
                self._failures = [each for each in self._failures if each.depth <= event.depth]
            case Background():
                self._used_background, self._unawaited = True, event
            case Foreground():
                if self._unawaited and event.depth <= self._unawaited.depth:
                    self._unawaited = None
                if self._last_failure and event.depth <= self._last_failure.depth:
                    self._last_failure = None

    def _add_failure(self, failure: Failed) -> None:
        """Each unnoticed failure is noted as a tested one first."""
        is_banner = failure.code == _NOT_FOUND and " " not in failure.command
        if failure.is_of_training and "setup" not in failure.how:
            self._failures.append(failure)
        elif not failure.line:  # Profiles and environment modules are full of commands that fail.
            return
        elif failure.how == "unnoticed-setup":
            self._last_failure = None
        elif failure.how == "tested-setup" or is_banner:
            self._last_failure = failure
        elif failure.how == "unnoticed":
            self._failures.append(failure)
