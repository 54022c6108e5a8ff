"""The one decision function."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.decide.actions import Action, Cancel, Exclude, Release, Revoke
from orchestrator.decide.admit import admit
from orchestrator.decide.nodes import bad_nodes, excluded_for
from orchestrator.decide.notices import notices
from orchestrator.decide.pause import pause_for
from orchestrator.decide.settle import MAX_RELEASES, absorb, settle
from orchestrator.records.attempt import Attempt
from orchestrator.records.snapshot import Obstacle, Phase, Snapshot
from orchestrator.records.state import Run, State, Status

Outcomes = Mapping[str, Sequence[Attempt]]
"""What runners have written, by run."""


class Decision(Struct, frozen=True):
    state: State  # As it stands before the actions. A pass saves it first.
    actions: list[Action]


def decide(state: State, snapshot: Snapshot, outcomes: Outcomes, now: float) -> Decision:
    """A command that changes runs, such as `submit`, does so between the two halves."""
    return respond(assess(state, snapshot, outcomes, now), snapshot, now)


def respond(state: State, snapshot: Snapshot, now: float) -> Decision:
    """The second half of a decision: what to do about it."""
    bad = bad_nodes(state, now)
    steered, steering = _steer(state, snapshot, bad)
    waiting, submits = admit(state, snapshot, bad)
    state = state.with_runs(steered + waiting)
    news = notices(state)
    unheard = [notice for key, notice in news.items() if key not in state.notified]
    actions = [*_dismissals(state, snapshot), *steering, *submits, *unheard]
    return Decision(replace(state, notified=tuple(news)), actions)


def assess(state: State, snapshot: Snapshot, outcomes: Outcomes, now: float) -> State:
    """The first half of a decision: where each run stands."""
    state = state.with_runs(
        settle(absorb(run, outcomes.get(key, ())), snapshot, state.settings.retry, now)
        for key, run in state.runs.items()
        if run.job
    )
    return _paused(state)


def _paused(state: State) -> State:
    unstarted = [
        run
        for run in state.runs.values()
        if run.status in (Status.WAITING, Status.QUEUED) and not run.progressed
    ]
    if not unstarted:
        return state if state.pause is None else replace(state, pause=None)
    pause = state.pause or pause_for(state)
    if pause is None:
        return state
    return replace(state, pause=pause).with_runs(run.dismiss(Status.WAITING) for run in unstarted)


def _dismissals(state: State, snapshot: Snapshot) -> list[Action]:
    """End the jobs that no run wants: dismissed ones, and any that turn up after a new one went."""
    jobs = {key: run.job for key, run in state.runs.items() if run.job}
    wanted = {(job.token, job.task) for job in jobs.values() if not job.dismissed}
    unwanted = tuple(
        f"{listing.array}_{task}"
        for (token, task), listing in snapshot.listed.items()
        if listing.phase not in (Phase.ENDING, Phase.ENDED) and (token, task) not in wanted
    )
    actions: list[Action] = [Revoke(key) for key, job in jobs.items() if job.dismissed]
    return [*actions, Cancel(unwanted)] if unwanted else actions


def _steer(state: State, snapshot: Snapshot, bad: list[str]) -> tuple[list[Run], list[Action]]:
    """Release pending jobs that a failed launch left held, and keep them off bad nodes."""
    changed, held, excludes = [], [], {}
    for run in state.runs.values():
        job = run.job
        if run.status is not Status.QUEUED or job is None:
            continue
        listing = snapshot.listed.get((job.token, job.task))
        if listing is None:  # It was submitted after the snapshot.
            continue
        if listing.obstacle is Obstacle.LAUNCH_HOLD and job.releases < MAX_RELEASES:
            held.append(f"{listing.array}_{job.task}")
            job = replace(job, releases=job.releases + 1)
        nodes = excluded_for(run.resources, bad, state.site)
        if nodes != job.excluded:
            theirs = run.resources.option("exclude")
            excludes[listing.array] = Exclude(listing.array, (theirs, *nodes) if theirs else nodes)
            job = replace(job, excluded=nodes)
        if job is not run.job:
            changed.append(replace(run, job=job))
    actions: list[Action] = list(excludes.values())
    return changed, [*actions, Release(tuple(held))] if held else actions
