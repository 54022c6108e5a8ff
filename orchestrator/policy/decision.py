"""A decision in two halves, `assess` and `respond`. A command changes runs between them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import Attempt
from orchestrator.model.holds import ParentStopped
from orchestrator.model.script import Request
from orchestrator.model.site import Obstacle, Phase, Snapshot
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import count, name_rows
from orchestrator.policy.admit import Submit, admit
from orchestrator.policy.attempts import halved
from orchestrator.policy.nodes import bad_nodes, excluded_for
from orchestrator.policy.pauses import with_pauses
from orchestrator.policy.settle import MAX_RELEASES, absorb, settle, take_late_outcome
from orchestrator.policy.starts import wrongly_started


class Revoke(Struct, frozen=True):
    """Write a run's cancel marker, which holds even if the backend never hears the Cancel."""

    run_key: str
    may_save: bool = False


class Outdate(Struct, frozen=True):
    """Tell a running job to leave the run's next attempt to a new one."""

    run_key: str
    token: str


class Cancel(Struct, frozen=True):
    job_ids: tuple[str, ...]


class Release(Struct, frozen=True):
    job_ids: tuple[str, ...]


class Exclude(Struct, frozen=True):
    """Change the nodes that pending jobs of one request avoid."""

    job_ids: tuple[str, ...]
    request: Request
    nodes: tuple[str, ...]


class Notify(Struct, frozen=True):
    event: str
    message: str


Action = Submit | Revoke | Outdate | Cancel | Release | Exclude | Notify


Outcomes = Mapping[str, Sequence[Attempt]]
"""What runners have written, by run."""


class Decision(Struct, frozen=True):
    state: State  # As it stands before the actions. A pass saves it first.
    actions: list[Action]


def assess(state: State, snapshot: Snapshot, outcomes: Outcomes, now: float) -> State:
    """The first half of a decision: where each run stands."""
    retry = state.settings.retry
    unsettled = {key: run for key, run in state.runs.items() if run.job or key in outcomes}
    settled = {
        key: settle(absorb(run, outcomes.get(key, ())), snapshot, retry, now)
        if run.job
        else take_late_outcome(run, outcomes[key], retry)
        for key, run in unsettled.items()
    }
    state = replace(state, runs=state.runs | settled)
    state = state.with_runs(wrongly_started(state, unsettled))
    return with_pauses(state.with_runs(halved(state, now)))


def respond(state: State, snapshot: Snapshot, now: float) -> Decision:
    """The second half of a decision: what to do about the runs."""
    state, outdating = _replace_outdated(state)
    bad = bad_nodes(state, now)
    steered, steering = _steer(state, snapshot, bad)
    waiting, submits = admit(state, snapshot, bad)
    state = state.with_runs(steered + waiting)
    news = notices(state)
    unheard = [notice for key, notice in news.items() if key not in state.notified]
    actions = [*_dismissals(state, snapshot, now), *outdating, *steering, *submits, *unheard]
    return Decision(replace(state, notified=tuple(news)), actions)


def _replace_outdated(state: State) -> tuple[State, list[Action]]:
    """An outdated job is replaced if it is pending, and otherwise once its attempt has ended."""
    jobs = [(run, run.job) for run in state.runs.values() if run.job and run.job.outdated]
    pending = (run.dismiss(Status.WAITING) for run, _ in jobs if run.status is Status.QUEUED)
    actions: list[Action] = [Outdate(run.key, job.token) for run, job in jobs if not job.dismissed]
    return state.with_runs(pending) if jobs else state, actions


def _dismissals(state: State, snapshot: Snapshot, now: float) -> list[Action]:
    """End the jobs that no run wants: dismissed ones, and any that appear after being replaced."""
    jobs = {key: run.job for key, run in state.runs.items() if run.job}
    wanted = {(job.token, job.task) for job in jobs.values() if not job.dismissed}
    saving = {(job.token, job.task) for job in jobs.values() if now < (job.saves_until or 0)}
    unwanted = tuple(
        listing.id
        for key, listing in snapshot.listed.items()
        if listing.phase not in (Phase.ENDING, Phase.ENDED) and key not in wanted
        if not (listing.is_foreign or (key in saving and listing.phase is Phase.RUNNING))
    )
    actions: list[Action] = [
        Revoke(key, (job.token, job.task) in saving) for key, job in jobs.items() if job.dismissed
    ]
    return [*actions, Cancel(unwanted)] if unwanted else actions


def _steer(state: State, snapshot: Snapshot, bad: list[str]) -> tuple[list[Run], list[Action]]:
    """Release pending jobs that a failed launch left held, and keep them off bad nodes."""
    changed, held = [], []
    excludes: dict[tuple[Request, tuple[str, ...]], list[str]] = {}
    for run in state.runs.values():
        job = run.job
        if run.status is not Status.QUEUED or job is None or job.pool:
            continue
        listing = snapshot.listed.get((job.token, job.task))
        if listing is None:  # It was submitted after the snapshot.
            continue
        if listing.obstacle is Obstacle.LAUNCH_HOLD and job.releases < MAX_RELEASES:
            held.append(listing.id)
            job = replace(job, releases=job.releases + 1)
        nodes = excluded_for(run.resources, bad, state.site)
        if nodes != job.excluded:
            excludes.setdefault((run.resources, nodes), []).append(listing.id)
            job = replace(job, excluded=nodes)
        if job is not run.job:
            changed.append(replace(run, job=job))
    actions: list[Action] = [Exclude(tuple(ids), *change) for change, ids in excludes.items()]
    stuck = (each.listing for each in snapshot.workers.values())
    held += (each.id for each in stuck if each.obstacle is Obstacle.LAUNCH_HOLD)
    return changed, [*actions, Release(tuple(held))] if held else actions


def notices(state: State) -> dict[str, Notify]:
    """All that is worth telling now, by a key that stays the same while the news does."""
    if state.settings.notify is None or not state.runs:
        return {}
    # A stage that follows a failure is no news of its own.
    runs = [r for r in state.runs.values() if not (r.stage and isinstance(r.hold, ParentStopped))]
    latest = list({(run.idx, run.stage): run for run in runs}.values())
    if all(run.status in ENDED for run in runs):
        tally = Counter(run.status for run in latest if not run.stage)
        summary = ", ".join(f"{n} {status}" for status, n in tally.most_common())
        if failed := sum(run.status is Status.FAILED for run in latest if run.stage):
            summary += f"; {count(failed, 'stage')} failed"
        return {"ended": Notify("ended", f"{count(tally.total(), 'row')} ended: {summary}")}
    if state.pause and state.pause.fault:
        rows, fault = name_rows(state.pause.rows), state.pause.fault
        return {"paused": Notify("paused", f"paused, since {rows} failed alike: {fault.message}")}
    news: dict[str, tuple[str, list[int]]] = {}
    for run in latest:
        if run.status is Status.FAILED and run.fault:
            failed_in = f"failed in {run.stage}" if run.stage else "failed"
            text = f"{failed_in} ({run.fault.reason}): {run.fault.message}"
            news.setdefault(f"{failed_in}: {run.fault.gist()}", (text, []))[1].append(run.idx)
        elif run.hold and run.blocked and not (state.pause or run.pause):
            key = f"cannot start: {run.hold.words.format(run.hold.detail)}"
            news.setdefault(key, (f"cannot start: {run.hold}", []))[1].append(run.idx)
    return {
        key: Notify("attention", f"{name_rows(rows)} {text}") for key, (text, rows) in news.items()
    }


def has_news(state: State, before: State | None) -> bool:
    """Whether a run has changed its status, job or attempt. A new step or heartbeat is no news."""

    def summary(state: State) -> list[object]:
        return [(run.status, run.jobs_sent, len(run.attempts)) for run in state.runs.values()]

    return before is None or (state.runs is not before.runs and summary(state) != summary(before))
