"""Run each row of a spreadsheet as a training job, on Slurm or one machine."""

TYPE_CHECKING = False  # Every job imports this package on every node, so not even `typing` is.
if TYPE_CHECKING:
    from orchestrator.commands.sweep import Sweep
    from orchestrator.model.errors import InputError, SweepError

__all__ = ["InputError", "Sweep", "SweepError"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from orchestrator.commands import sweep
    from orchestrator.model import errors

    return getattr(sweep if name == "Sweep" else errors, name)
