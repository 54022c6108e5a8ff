"""What a row is frozen into: its script, and the resources that it asks for."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.settings import RetryPolicy


class StopSignal(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a script asks to be told that its time is nearly up, as with sbatch's --signal."""

    name: str  # Without SIG.
    batch: bool = False  # It is for the script's own shell, which passes it on.
    seconds: int = 0  # It is wanted at least this long before the limit.


class Resources(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Rows with equal resources go out in one array."""

    nodes: int = 1
    gpus: int = 0  # In all.
    cpus: int | None = None  # A node.
    mem_mb: int | None = None  # A node.
    seconds: float | None = None
    partition: str | None = None
    options: tuple[str, ...] = ()  # All of the above and the rest, as sbatch takes them.
    signal: StopSignal | None = None  # None is SIGTERM, at the time that the config sets.

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def gpu_hours(self) -> float | None:
        """The most that one attempt can spend."""
        return self.gpus * self.seconds / 3600 if self.seconds else None

    def warned_in_time(self, retry: RetryPolicy) -> RetryPolicy:
        """The policy, with a warning that comes no later than the script asked for."""
        asked = self.signal.seconds if self.signal else 0
        return replace(retry, warn_before=max(retry.warn_before, asked))

    def option(self, name: str) -> str | None:
        prefix = f"--{name}="
        return next((o.removeprefix(prefix) for o in self.options if o.startswith(prefix)), None)


class Target(Struct, frozen=True, omit_defaults=True):
    """What a template knows of being done, beyond what the log says."""

    steps: int
    tracker: str | None = None  # A file that must hold `steps`.
    evaluated: bool = False  # The log must show the final evaluation.


class Script(Struct, frozen=True, omit_defaults=True):
    text: str
    own: bool = False  # The user's sbatch script, which runs once and not on each node.
    target: Target | None = None
    enter: str = ""  # Shell words that run a command inside the job's container.
    commit: str | None = None
    template: str = ""  # The file name of the user's script, by which it may resubmit itself.

    @property
    def enters_by_step(self) -> bool:
        """Whether it reaches its container through an srun of its own, as under Pyxis."""
        return self.enter.startswith('srun "${step[@]}"')

    @property
    def makes_its_steps(self) -> bool:
        """Its srun must be in no step of ours: srun answers a notice by killing its tasks."""
        return self.own or self.enters_by_step


class ScriptRef(Struct, frozen=True, array_like=True):
    """Where a frozen script lies: one file holds all that one command accepted."""

    file: str
    offset: int
