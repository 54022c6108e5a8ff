"""Noticing that every row fails alike, before the whole sheet has waited its turn to fail."""

from orchestrator.records.state import Pause, State, Status


def pause_for(state: State) -> Pause | None:
    """A pause, if the latest failures came early, share a cause, and nothing works meanwhile."""
    needed = state.settings.retry.pause_after
    failures = [
        (run.attempts[-1], run.idx, run.fault)
        for run in state.runs.values()
        if run.status is Status.FAILED
        and run.fault
        and run.attempts
        and run.attempts[-1].started > state.unpaused_at
    ]
    if not 0 < needed <= len(failures):
        return None
    failures.sort(key=lambda failure: failure[0].updated)
    streak = failures[-needed:]
    if len({fault.cause() for _, _, fault in streak}) > 1:
        return None
    since = min(attempt.started for attempt, _, _ in streak)
    attempts = (attempt for run in state.runs.values() for attempt in run.attempts[-1:])
    if any(a.progressed and (a.updated >= since or not a.ended) for a in attempts):
        return None
    return Pause(streak[-1][2], tuple(sorted(idx for _, idx, _ in streak)))
