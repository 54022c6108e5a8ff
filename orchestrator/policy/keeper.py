"""Whether a keeper is needed, and how soon."""

from orchestrator.model.state import Run, State, Status

SOON = 4.0
MOST_BACK_OFF = 4
SHEET_PATIENCE = 24 * 3600  # How long a keeper stays on for a sheet that cannot be written.


def work_remains(state: State, now: float) -> bool:
    """Rows that wait for a person are no work: the command that frees them revives the keeper."""
    unwritten = state.unwritten_since is not None and now - state.unwritten_since < SHEET_PATIENCE
    return unwritten or any(
        run.job or (run.status is Status.WAITING and not run.blocked) for run in state.runs.values()
    )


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
        return run.status is Status.WAITING and run.note is None
    if run.status is Status.QUEUED:
        return False
    ending = last is not None and last.token == job.token and (last.ended or last.fault is not None)
    return ending or run.status is not Status.RUNNING
