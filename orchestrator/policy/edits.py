"""What `submit`, `cancel` and `retry` do to a row's runs, given what was edited since."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.state import ENDED, Run, Status

BY_THE_USER = Fault(Reason.CANCELLED, "cancelled with `sweep cancel`")


class Effect(StrEnum):
    """What an edit means for a row."""

    STALE = "stale"  # It needs a new run, which was not asked for.
    NEW_RUN = "new_run"
    KEPT = "kept"  # The user said that the edit changes nothing that matters.
    NEXT_ATTEMPT = "next_attempt"  # As APPLIED, once the attempt that is running has ended.
    APPLIED = "applied"  # The run goes on from its checkpoint, with the new values.
    ON_RETRY = "on_retry"  # As APPLIED, but only once the row is retried.
    NONE = "none"  # It is done, and its results stand.


class Retrial(Enum):
    """What `retry` does with an ended run."""

    LEAVE = auto()
    ASK = auto()  # Only the user can say whether the checkpoint still serves.
    START_AFRESH = auto()
    RESUME = auto()


def was_refused(run: Run) -> bool:
    """The backend never took its request, so any `submit` may try it again."""
    return run.status is Status.FAILED and not run.job_id


def effect_on(run: Run, same_recipe: bool) -> Effect:
    """For an edit that leaves the row fresh. A new command alone costs no place in the queue."""
    has_no_place = run.status is Status.WAITING or run.blocked
    if was_refused(run) or (has_no_place and (same_recipe or not run.progressed)):
        return Effect.APPLIED
    if run.status is Status.DONE:
        return Effect.NONE
    if run.status in ENDED or not same_recipe:
        return Effect.ON_RETRY
    return Effect.APPLIED if run.status is Status.QUEUED else Effect.NEXT_ATTEMPT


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


def retrial(run: Run, *, stale: bool, same_recipe: bool, fresh: bool, resume: bool) -> Retrial:
    """`fresh` and `resume` are the user's flags."""
    if fresh:
        return Retrial.START_AFRESH
    if run.status is Status.DONE:
        return Retrial.LEAVE
    if run.fault and run.fault.reason is Reason.WRONG_START and not resume:
        return Retrial.START_AFRESH  # Whatever it saved grew from the wrong checkpoint.
    if resume or (same_recipe and not stale):
        return Retrial.RESUME
    if run.progressed:
        return Retrial.ASK
    # A program that reports no steps may still have saved under the old values.
    return Retrial.START_AFRESH if stale else Retrial.RESUME


def retrial_after_pause(run: Run, *, stale: bool) -> Retrial:
    """Rows that a pause held back have the same fault in their scripts, and need the same mend."""
    if run.status is not Status.WAITING or run.progressed or run.pause:
        return Retrial.LEAVE
    return Retrial.START_AFRESH if stale and run.attempts else Retrial.RESUME
