"""Whether a keeper is needed, whether the one that is queued will do, and how soon it must run."""

from orchestrator.model.formats import FORMAT
from orchestrator.model.holds import KeeperSends
from orchestrator.model.site import Obstacle, Phase, Snapshot
from orchestrator.model.state import Keeper, Run, State, Status

SOON = 4.0  # Seconds to the next pass while a job is about to end.
MOST_BACK_OFF = 4  # Times `keeper_every`.
OVERDUE = 15 * 60
SHEET_PATIENCE = 24 * 3600  # How long a keeper stays on for a sheet that cannot be written.


def work_remains(state: State, now: float) -> bool:
    """Rows that wait for a person are no work: the command that frees them revives the keeper."""
    unwritten = state.unwritten_since is not None and now - state.unwritten_since < SHEET_PATIENCE
    return unwritten or any(
        run.job or (run.status is Status.WAITING and not run.blocked) for run in state.runs.values()
    )


def is_wanted(state: State, now: float) -> bool:
    return state.settings.keeper and work_remains(state, now)


def pending(snapshot: Snapshot) -> list[str]:
    """A keeper that is running does not count: it may be about to find that no work is left."""
    return [job_id for job_id, job in snapshot.keepers.items() if job.phase is Phase.PENDING]


def running(snapshot: Snapshot) -> str | None:
    return next((k for k, job in snapshot.keepers.items() if job.phase is Phase.RUNNING), None)


def is_queued(keeper: Keeper, snapshot: Snapshot) -> bool:
    """Whether the keeper that its file names is yet to run, and able to."""
    job = snapshot.keepers.get(keeper.job_id or "")
    if job is None or job.phase is not Phase.PENDING:
        return False
    return job.obstacle in (None, Obstacle.UNTIL_MENDED)


def serves(keeper: Keeper, snapshot: Snapshot, state: State) -> bool:
    """Whether it is queued, and with what the sweep would ask for today."""
    wanted = state.settings.keeper_options, state.home, state.python, FORMAT
    has = keeper.options, keeper.home, keeper.python, keeper.format
    return is_queued(keeper, snapshot) and has == wanted


def is_too_late(keeper: Keeper, snapshot: Snapshot, wanted_at: float) -> bool:
    return is_queued(keeper, snapshot) and wanted_at + 1 < keeper.due


def is_overdue(keeper: Keeper, snapshot: Snapshot, now: float) -> bool:
    return keeper.job_id in snapshot.keepers and now - keeper.due > OVERDUE


def usual_delay(state: State, idle_passes: int) -> float:
    return state.settings.keeper_every * min(MOST_BACK_OFF, 1 << min(idle_passes, 16))


def next_delay(state: State, idle_passes: int) -> float:
    """Seconds to the next pass. It grows with each pass that finds nothing new."""
    usual = usual_delay(state, idle_passes)
    if any(map(_is_unsettled, state.runs.values())):
        return min(usual, SOON * (1 << min(idle_passes, 16)))
    return usual


def _is_unsettled(run: Run) -> bool:
    """Whether the run is about to change with no runner left to wake the keeper."""
    job, last = run.job, run.attempts[-1] if run.attempts else None
    if job is None:
        return run.status is Status.WAITING and isinstance(run.hold, KeeperSends | None)
    if run.status is Status.QUEUED:  # With no hold, a packed run has no worker yet.
        return bool(job.pool) and run.hold is None
    ending = last is not None and last.token == job.token and (last.ended or last.fault is not None)
    return ending or run.status is not Status.RUNNING
