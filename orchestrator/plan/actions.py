"""What `submit` and `retry` do to a node."""

from collections.abc import Collection
from enum import Enum, StrEnum, auto

from msgspec import Struct

from orchestrator.model.attempt import Reason
from orchestrator.model.state import ENDED, Run, Status
from orchestrator.plan.nodes import NodeId
from orchestrator.plan.staleness import Match


class Action(Enum):
    LEAVE = auto()
    ASK = auto()  # Only the user can say whether the checkpoint still serves.
    START = auto()  # A new run, in a new folder.
    RESUME = auto()  # The same run with today's script, and with its retries back.
    REFRESH = auto()  # A live run takes today's script and request, if those have changed.
    KEEP = auto()  # The same run and script stand for today's settings.
    ADOPT = auto()  # The results that were typed in stand for a run.


class Effect(StrEnum):
    """What an edit means for a row, as `submit` reports it."""

    STALE = "stale"  # It needs a new run, which was not asked for.
    NEW_RUN = "new_run"
    KEPT = "kept"  # The user said that the edit changes nothing that matters.
    NEXT_ATTEMPT = "next_attempt"  # As APPLIED, once the attempt that is running has ended.
    APPLIED = "applied"  # The run goes on from its checkpoint, with the new values.
    ON_RETRY = "on_retry"  # As APPLIED, but only once the row is retried.
    NONE = "none"  # It is done, and its results stand.


APPLIED_EFFECTS = (Effect.APPLIED, Effect.NEXT_ATTEMPT)


class SubmitRules(Struct, frozen=True):
    rows: Collection[int]
    for_stale: Action = Action.LEAVE  # START with --stale, and KEEP with --keep.
    adopted: Collection[int] = ()

    def __call__(self, match: Match) -> Action:
        run, node = match.run, match.node
        if node.row.idx not in self.rows or (node.stage and not match.is_ready):
            return Action.LEAVE
        if node.row.idx in self.adopted:
            return Action.ADOPT
        if run is None:
            return Action.START
        if node.stage and run.status not in ENDED and not run.attempts:
            return Action.REFRESH  # It has done nothing yet, so an edit costs nothing.
        if match.stale and self.for_stale is Action.LEAVE and _needs_only_a_new_script(match, run):
            return Action.REFRESH
        if match.stale:
            # No word of the user's can make a run the child of another than its own parent.
            cannot_be_kept = match.follows_another or not match.is_ready
            is_refused = self.for_stale is Action.KEEP and cannot_be_kept
            return Action.LEAVE if is_refused else self.for_stale
        if was_refused(run):
            return Action.RESUME
        return Action.REFRESH if effect_on(match) in APPLIED_EFFECTS else Action.LEAVE


class RetryRules(Struct, frozen=True):
    """A row is retried with its failed and cancelled stages."""

    chosen: Collection[NodeId]
    fresh: bool = False
    resume: bool = False
    lifts_pause: bool = False  # The sweep was paused, since rows failed alike.

    def __call__(self, match: Match) -> Action:
        run, idx = match.run, match.node.row.idx
        is_chosen = match.node.id in self.chosen
        action = Action.LEAVE
        if is_chosen or ((idx, "") in self.chosen and match.is_ready):
            action = self._for_a_chosen(match, fresh=self.fresh and is_chosen)
        if action is Action.ASK and not is_chosen:
            return Action.LEAVE
        if action is not Action.LEAVE:
            return action
        if match.node.stage:
            follows_a_change = any(each.taken for each in match.followed)
            return SubmitRules([idx])(match) if follows_a_change else Action.LEAVE
        # Rows that the pause held back have the same fault in their scripts, and need that mend.
        is_held = run and run.status is Status.WAITING and not (run.progressed or run.pause)
        if run and is_held and self.lifts_pause:
            return Action.START if match.stale and run.attempts else Action.RESUME
        return Action.LEAVE

    def _for_a_chosen(self, match: Match, *, fresh: bool) -> Action:
        run = match.run
        if run is None or obstacle_to_retry(match):
            return Action.LEAVE
        if fresh:
            return Action.START
        if run.status is Status.DONE:
            return Action.LEAVE
        if match.follows_another and run.attempts:  # Its folder grew from another run's checkpoint.
            return Action.ASK if self.resume or _may_have_saved(run) else Action.START
        if self.resume:
            return Action.RESUME
        if run.fault and run.fault.reason is Reason.WRONG_START:
            return Action.START  # Whatever it saved grew from the wrong checkpoint.
        if match.stale:
            return Action.ASK if _may_have_saved(run) else Action.START
        return Action.ASK if run.progressed and run.recipe != match.node.digest else Action.RESUME


def obstacle_to_retry(match: Match) -> Run | None:
    """A run of the node that is live. One that only waits, under other settings, gives way."""
    live = (run for run in match.history if run.status not in ENDED)
    return next((run for run in live if run is match.run or run.status is not Status.WAITING), None)


def effect_on(match: Match) -> Effect:
    """For an edit that leaves the node current. A new `setup` alone costs no place in the queue."""
    run = match.run
    assert run
    is_same_recipe = run.recipe == match.node.digest
    has_no_place = run.status is Status.WAITING or run.blocked
    if was_refused(run) or (has_no_place and (is_same_recipe or not run.progressed)):
        return Effect.APPLIED
    if run.status is Status.DONE:
        return Effect.NONE
    if run.status in ENDED or not is_same_recipe:
        return Effect.ON_RETRY
    return Effect.APPLIED if run.status is Status.QUEUED else Effect.NEXT_ATTEMPT


def _needs_only_a_new_script(match: Match, run: Run) -> bool:
    """A run that was never sent has trained nothing, so it takes a mended command unasked."""
    is_unsent = run.status is Status.WAITING and not (run.attempts or run.job)
    is_same_row = run.inputs == match.node.inputs and match.is_ready and not match.follows_another
    return is_unsent and is_same_row and run.recipe != match.node.digest


def was_refused(run: Run) -> bool:
    """The backend never took its request, so any `submit` may try it again."""
    return run.status is Status.FAILED and not run.job_id


def _may_have_saved(run: Run) -> bool:
    return run.progressed or any(attempt.may_have_saved for attempt in run.attempts)
