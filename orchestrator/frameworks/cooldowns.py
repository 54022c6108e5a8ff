"""The rules by which `[branch]` sets a row's schedule, for each trainer that a template knows."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

from jinja2 import Undefined
from msgspec import Struct

from orchestrator.model.errors import RowError
from orchestrator.model.script import Saves

MOST_CHECKPOINTS = 100  # A trunk saves no more often than this to meet its branches.
_LONGEST_FACT = 100  # Characters. A blend of data can have a thousand paths.


class BranchApi(Protocol):
    """What is read here of a template's `sweep.branch`, which render/branches.py explains."""

    is_branch: bool
    is_trunk: bool
    start: int | None
    cooldown: int | None
    steps: list[int]
    parent: Saves


class RowApi(Protocol):
    """What is used here of a template's `sweep`, which render/script.py explains."""

    declared_saves: Saves | None

    @property
    def branch(self) -> BranchApi | None: ...

    def refuse(self, message: str) -> None: ...

    def saves(
        self,
        every: int | None,
        steps: int | None,
        folder: str | None,
        cooled: bool,
        facts: Mapping[str, object],
    ) -> None: ...


def implied_end(branch: BranchApi | None) -> int | None:
    """The last step of a branch that has no length of its own."""
    if branch and branch.cooldown and branch.start is not None:
        return branch.start + branch.cooldown
    return None


def cooldown_of(branch: BranchApi | None, end: int | None) -> int | None:
    """Over how many last steps the rate falls. 0 keeps it constant; None keeps the default."""
    if branch is None:
        return None
    if branch.cooldown is not None:
        return branch.cooldown
    if branch.is_trunk:
        return 0
    if not branch.is_branch:
        return None
    if end is None or branch.start is None:
        raise RowError("its own steps cannot be counted in advance. Set cooldown under [branch].")
    return max(0, end - branch.start)


def save_interval(branch: BranchApi | None, end: int | None, usual: int) -> int:
    """The interval nearest to `usual` at which a trunk saves for all its branches.

    If that would take too many checkpoints it is `usual`, and the branches are told to move.
    """
    common = math.gcd(*(step for step in (branch.steps if branch else ()) if step != end))
    if common % usual == 0:
        return usual
    intervals = (common // n for n in range(1, MOST_CHECKPOINTS + 1) if common % n == 0)
    few = (every for every in intervals if every * MOST_CHECKPOINTS >= (end or common))
    return min(few, key=lambda every: abs(math.log(every / usual)), default=usual)


def parents_warmup(branch: BranchApi | None) -> int | None:
    told = branch.parent.facts.get("warmup") if branch else None
    return None if told is None else int(told)


def other_folder(folder: Any, run_dir: str) -> str | None:
    """The folder that a trainer is told to save in, unless that is the run folder."""
    return str(folder) if isinstance(folder, str | int) and folder != run_dir else None


class Schedule(Struct, frozen=True, kw_only=True):
    """A row's training in steps, as its final flags have it. None means that it is not known."""

    end: int | None
    every: int | None  # Steps between checkpoints.
    folder: str | None  # None is the run folder.
    warmup: int | None
    cooldown: int | None  # None if the rate decays throughout.
    style_setting: str  # The name of the setting that chooses a schedule. Empty if there is none.
    warmup_setting: str  # The name of the setting for the warm-up.
    is_chosen: bool  # Whether the user has set `style_setting`.
    shared: Mapping[str, Any]  # The settings that a branch must share with its parent.
    weights_only: str | None = None  # The setting that keeps the optimizer out of checkpoints.

    def declare(self, sweep: RowApi, name_of: Callable[[str], str] = str) -> None:
        """Tell later branches of this row, and refuse it if it cannot continue its parent."""
        facts = {name: _as_fact(value) for name, value in self.shared.items()} | {
            "warmup": self.warmup,
            "cools_after": self.end - self.cooldown if self.end and self.cooldown else None,
            "rate": "decays" if self.cooldown is None else "steady",
            "weights_only": self.weights_only,
        }
        sweep.saves(self.every, self.end, self.folder, self.cooldown != 0, facts)
        branch, saves = sweep.branch, sweep.declared_saves
        if not (branch and saves):
            return
        faults = [*self._own_faults(branch)]
        if branch.is_branch:
            faults += self._rate_faults(branch)
            faults += self._differences(branch.parent.facts, saves.facts, name_of)
            if saves.folder and saves.folder == branch.parent.folder:
                faults.append("it would save in its parent's folder. Save in {{ run_dir }}.")
        for fault in faults:
            sweep.refuse(fault)

    def _own_faults(self, branch: BranchApi) -> Iterator[str]:
        lacking = branch.parent.facts.get("weights_only")
        if lacking or (branch.is_trunk and self.weights_only):
            yield (
                f"{'its parent' if lacking else 'it'} has {lacking or self.weights_only}, but a "
                "branch needs a checkpoint with the optimizer's state. Train the trunk without it."
            )
        if not (self.cooldown and self.end and (branch.is_branch or branch.cooldown)):
            return
        own = self.end - (branch.start or 0)
        if self.cooldown > own > 0:
            yield (
                f"its cooldown of {self.cooldown} steps is longer than the {own} that it trains. "
                f"Use cooldown {own}, or end at step {self.end - own + self.cooldown}."
            )
        elif own > 0 and (cools := self.end - self.cooldown) < (self.warmup or 0):
            yield (
                f"its cooldown begins at step {cools}, within the warm-up of {self.warmup} steps. "
                f"Use {self.warmup_setting} {cools} or less, in a trunk and its branches alike."
            )

    def _rate_faults(self, branch: BranchApi) -> Iterator[str]:
        theirs, start = branch.parent.facts, branch.start
        warmup = parents_warmup(branch)
        if (
            self.cooldown is not None
            and None not in (warmup, self.warmup)
            and warmup != self.warmup
        ):
            yield (
                f"it warms up for {self.warmup} steps, but its parent for {warmup}. "
                f"Use {self.warmup_setting} {warmup}, and no fraction of the run."
            )
        if self.is_chosen:
            return
        style = self.style_setting
        anyway = f" To go on from there anyway, set this row's {style}." if style else ""
        if "rate" not in theirs and style:
            yield f"its parent's schedule was not recorded, so its rate may have decayed.{anyway}"
        elif theirs.get("rate") == "decays":
            no_style = f" and no {style}" if style else ""
            yield (
                "its parent's rate decays from the start, and would jump back up here. Train the "
                f"parent with cooldown 0{no_style}.{anyway}"
            )
        elif start and start > (last := int(theirs.get("cools_after", start))):
            yield f"its parent cools down after step {last}. Use step {last} or less.{anyway}"

    def _differences(
        self, theirs: Mapping[str, str], ours: Mapping[str, str], name_of: Callable[[str], str]
    ) -> Iterator[str]:
        for name in self.shared if theirs else ():
            if (here := ours.get(name)) != (there := theirs.get(name)):
                cure = "Leave it out" if there is None else "Use the parent's"
                yield (
                    f"{name_of(name)} is {here or 'not set'}, but {there or 'not set'} in its "
                    f"parent, whose training a branch continues. {cure}, or change both."
                )


def _as_fact(value: Any) -> str | None:
    """A setting as a short text, which is the same for 1e-3 and 0.001."""
    if value is None or isinstance(value, Undefined):
        return None
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    with suppress(TypeError, ValueError, OverflowError):
        text = "true" if value is True else f"{float(value):.12g}"
    if len(text) > _LONGEST_FACT:
        return f"{text[:_LONGEST_FACT]}… ({zlib.crc32(text.encode()):08x})"
    return text
