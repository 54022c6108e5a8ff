"""Pauses: by a user, of the sweep or of rows, and of a sweep whose rows keep failing alike."""

from msgspec.structs import replace

from orchestrator.model import holds
from orchestrator.model.state import Pause, Run, State, Status


def hold_for(run: Run, state: State) -> holds.AnyHold | None:
    """Failures hold back the rows that might fail too. A user holds back all but running ones."""
    pause = state.pause
    if run.pause:
        return holds.RowPaused()
    if pause is None or run.idx in pause.resumed:
        return None
    return holds.Paused() if pause.by or not (run.progressed or run.stage) else None


def with_pauses(state: State) -> State:
    """The state with a pause if its failures call for one, and no paused run in the queue."""
    if not (state.pause and state.pause.by):
        at_risk = any(_is_unstarted(run) and not run.progressed for run in state.trainings)
        pause = (state.pause or pause_for(state)) if at_risk else None
        state = state if pause is state.pause else replace(state, pause=pause)
    leaving = (
        run.dismiss(Status.WAITING)
        for run in state.runs.values()
        if run.status is Status.QUEUED and (state.pause or run.pause) and hold_for(run, state)
    )
    return state.with_runs(leaving)


def told_to_save(run: Run, state: State, now: float) -> Run:
    """For `pause --now`. Its trainer gets as long as it would before a time limit."""
    retry = run.resources.warned_in_time(state.settings.retry)
    return run.dismiss(Status.WAITING, saves_until=now + retry.warn_before)


def _is_unstarted(run: Run) -> bool:
    return run.status in (Status.WAITING, Status.QUEUED)


def pause_for(state: State) -> Pause | None:
    """A pause, if the latest failures came early, share a cause, and nothing works meanwhile."""
    needed = state.settings.retry.pause_after
    failures = [
        (run.attempts[-1], run.idx, run.fault)
        for run in state.trainings
        if run.status is Status.FAILED
        and run.fault
        and run.attempts
        and run.attempts[-1].started > state.unpaused_at
    ]
    if not 0 < needed <= len(failures):
        return None
    failures.sort(key=lambda failure: failure[0].updated)
    streak = failures[-needed:]
    if len({fault.gist() for _, _, fault in streak}) > 1:
        return None
    since = min(attempt.started for attempt, _, _ in streak)
    attempts = (attempt for run in state.trainings for attempt in run.attempts[-1:])
    if any(a.progressed and (a.updated >= since or not a.ended) for a in attempts):
        return None
    return Pause(streak[-1][2], tuple(sorted(idx for _, idx, _ in streak)))
