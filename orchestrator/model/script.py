"""What a row is frozen into: its script, and the resources that it asks for."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.formats import Versioned
from orchestrator.model.settings import RetryPolicy


class StopSignal(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a script asks to be told that its time is nearly up, as with sbatch's --signal."""

    name: str  # Without SIG.
    batch: bool = False  # It is for the script's own shell, which passes it on.
    seconds: int = 0  # It is wanted at least this long before the limit.

    @property
    def is_for_the_shell(self) -> bool:
        """Never so for SIGTERM, since a trap of ours cannot be told from one that passes it on."""
        return self.batch and self.name != "TERM"


class Request(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a run asks of the site. Runs with equal requests are submitted together."""

    nodes: int = 1
    gpus: int = 0  # In all. A part of a GPU counts as one.
    cpus: int | None = None  # A node.
    mem_mb: int | None = None  # A node.
    seconds: float | None = None
    queue: str | None = None
    account: str | None = None
    native: tuple[str, ...] = ()  # All of the above and the rest, in the backend's own words.
    names_its_nodes: bool = False
    signal: StopSignal | None = None  # None is SIGTERM, at the time that the config sets.
    gpu_share: float = 1  # Below 1, it shares its GPU with other runs.
    pool: str = ""  # It is packed, and shares its job with the other runs of this pool.
    idle_gpus: int = 0  # The rest of its nodes, where the site bills those whole.

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def gpus_used(self) -> float:
        return self.gpus * self.gpu_share

    @property
    def gpus_billed(self) -> float:
        return self.gpus_used + self.idle_gpus

    @property
    def gpu_hours(self) -> float | None:
        """The most that one attempt can spend."""
        return self.gpus_used * self.seconds / 3600 if self.seconds else None

    def warned_in_time(self, retry: RetryPolicy) -> RetryPolicy:
        """The policy, with a warning that comes no later than the script asked for."""
        asked = self.signal.seconds if self.signal else 0
        return replace(retry, warn_before=max(retry.warn_before, asked))


class Target(Struct, frozen=True, omit_defaults=True):
    """What a template knows of being done, beyond what the log says."""

    steps: int
    tracker: str | None = None  # A file that must hold `steps`.
    evaluated: bool = False  # The log must show the final evaluation.


class Saves(Struct, frozen=True, omit_defaults=True):
    """What a template knows of a row's checkpoints, against which its branches are checked."""

    folder: str | None = None  # By default, the run folder.
    every: int | None = None
    steps: int | None = None  # The run's last step, at which it saves too.
    cooled: bool = False  # Its rate decays, so its final loss belongs in a fit.
    facts: dict[str, str] = {}  # For the same template, when it renders a branch.
    # For a branch whose script names `parent.checkpoint`: the folder for its own copy of that.
    start_copy: str = ""


LAST_STEP = "PARENTS-LAST-STEP"
"""Stands for `parent.step` in a script until the parent has ended. The runner fills it in."""

CheckpointFlaw = Literal["unnumbered", "ambiguous", "unfinished"]
"""Why what a parent has under a checkpoint's name cannot be shown to be its step's, and whole."""


class BranchPoint(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The checkpoint that a branch starts from. Paths are as the state keeps them."""

    idx: int  # The parent's.
    step: int | None  # None is the parent's last.
    folder: str  # In which the parent saves.
    pin: str  # The folder that keeps it. Empty if the script needs no checkpoint.
    name: str = ""  # The checkpoint's path in `folder`. Empty for a layout that we know.
    into: str = ""  # The branch's own folder, if it is to find the checkpoint there.
    # What a pass has found.
    pinned: int | None = None  # The step.
    instead: tuple[int, ...] | None = None  # It is gone or flawed, and these steps are there.
    flaw: CheckpointFlaw | None = None

    @property
    def as_asked(self) -> "BranchPoint":
        return replace(self, pinned=None, instead=None, flaw=None)

    @property
    def pinned_name(self) -> str:
        """The checkpoint's name in the pin. A trainer may read the step or the format from it."""
        return self.name.rpartition("/")[2].replace("*", "") or "checkpoint"


def split_header(script: str) -> tuple[str, str]:
    """The leading comments, in which an own script has its #SBATCH lines, and the rest."""
    header = re.match(r"(?:[ \t]*(?:#.*)?\n)*", script)
    assert header
    return header[0], script[header.end() :]


class Code(Struct, frozen=True, array_like=True):
    """A project's source and settings files, as they were frozen."""

    version: str  # The commit, and the digest if the files differed from it or there is no git.
    digest: str  # Of the files. It names their snapshot.
    root: str  # The project's folder, from the sheet's.
    always_copied: bool = False  # Even while the project has these very files.


class Script(Versioned, frozen=True, omit_defaults=True):
    text: str
    own: bool = False  # The user's sbatch script, which runs once and not on each node.
    target: Target | None = None
    enter: str = ""  # Shell words that run a command inside the job's container.
    # Scripts of formats 1 and 2 have the commit at their submit, and may enter a snapshot's folder.
    commit: str | None = None
    snapshot: str = ""
    template: str = ""  # The file name of the user's script, by which it may resubmit itself.
    saves: Saves | None = None
    branch_steps: tuple[int, ...] | None = None  # Where its branches start, if it has any.
    results: str | None = None  # For a stage: the files that must hold its scores.
    enters_by_step: bool = False  # It reaches its container through an srun, as under Pyxis.
    # Where it has to begin, if that is known. The default is its parent's checkpoint, or else 0.
    first_step: int | Literal["default"] | None = None
    configured_last_step: int | None = None  # For a trainer whose log names no target.
    # The paths that it names or was given, by `named_paths`. None stands for any path.
    paths: tuple[str, ...] | None = None

    @property
    def last_step(self) -> int | None:
        """If its template knows it."""
        return self.target.steps if self.target else self.saves.steps if self.saves else None

    @property
    def makes_its_steps(self) -> bool:
        """Its srun must be in no step of ours: srun answers a notice by killing its tasks."""
        return self.own or self.enters_by_step


class ScriptRef(Struct, frozen=True, array_like=True):
    """Where a frozen script lies: one file holds all that one command accepted."""

    file: str
    offset: int
