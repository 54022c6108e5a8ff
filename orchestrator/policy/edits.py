"""What `submit`, `cancel` and `retry` do to a row's runs, given what was edited since."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.state import ENDED, Run, Status

BY_THE_USER = Fault(Reason.CANCELLED, "cancelled with `sweep cancel`")
SUPERSEDED = Fault(Reason.CANCELLED, "a later run took its place")
NOT_WANTED = Fault(Reason.CANCELLED, "the config no longer has this stage for the row")


def needs_new_job(run: Run) -> bool:
    """Its job was held after every launch, so even the same request deserves another."""
    return run.blocked and run.job is not None and run.job.releases > 0


def withdrawn(run: Run) -> Run:
    """The run, waiting for a new job. One that is saving for a pause keeps its time to do so."""
    return run.dismiss(Status.WAITING, saves_until=run.job.saves_until if run.job else None)


def given_another_try(run: Run) -> Run:
    """Its earlier attempts no longer count against it."""
    branch = run.branch if run.progressed else run.branch and run.branch.as_asked
    forgiven = len(run.attempts)
    return replace(withdrawn(run), forgiven=forgiven, false_starts=0, pause=None, branch=branch)


def cancelled(runs: Sequence[Run]) -> dict[str, Run | None]:
    """What becomes of a row's live runs, by key. None removes one, which leaves the row stale."""
    # A run that only seems cancelled still has its job, and is now cancelled for certain.
    live = [r for r in runs if r.status not in ENDED or (r.job and r.status is Status.CANCELLED)]
    return {
        run.key: run.dismiss(Status.CANCELLED, BY_THE_USER)
        if run is live[0] or run.jobs_sent
        else None
        for run in live
    }
