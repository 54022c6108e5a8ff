"""The jobs that an earlier owner of the sweep sent, which today's owner can see but not cancel."""

import pwd
import time

from msgspec.structs import replace

from orchestrator.backends.choice import scheduler_of
from orchestrator.model.site import Listing, Phase, Snapshot
from orchestrator.model.state import Job, Run, State
from orchestrator.policy.settle import LATE_FILES
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.paths import Paths


def with_their_jobs(paths: Paths, state: State, snapshot: Snapshot) -> Snapshot:
    """Add former owners' jobs to the snapshot, less their keepers and workers, which are idle."""
    for owner, uid in state.former_owners.items():
        runs = [(run, run.job) for run in state.runs.values() if run.job]
        runs = [(run, job) for run, job in runs if job.sent_by == owner]
        if snapshot.error or snapshot.hidden or not runs:
            continue
        theirs = _snapshot(paths, replace(state, owner=owner, uid=uid), [job for _, job in runs])
        if theirs.error:
            return theirs
        listed = {}
        for run, job in runs:
            key = job.token, job.task
            listing = _by_its_heartbeat(paths, run) if theirs.hidden else theirs.listed.get(key)
            # Its permit keeps it from ever training, so the row need not wait for it to start.
            if job.dismissed and (listing.phase is Phase.PENDING if listing else not run.attempts):
                listing = Listing(job.id or "", Phase.ENDED)
            if listing:
                listed[key] = replace(listing, is_foreign=True)
        accounted = snapshot.accounted | theirs.accounted
        snapshot = replace(snapshot, listed=snapshot.listed | listed, accounted=accounted)
    return snapshot


def _snapshot(paths: Paths, as_theirs: State, jobs: list[Job]) -> Snapshot:
    try:
        pwd.getpwnam(as_theirs.owner)
    except KeyError:  # Slurm answers no question about an account that was deleted.
        return Snapshot(hidden=True)
    return scheduler_of(paths, as_theirs).snapshot(jobs)


def _by_its_heartbeat(paths: Paths, run: Run) -> Listing | None:
    """For a site that hides other users' jobs."""
    assert run.job
    for last in AttemptFiles(paths, run.key).read(len(run.attempts))[-1:]:
        is_recent = time.time() - last.updated < LATE_FILES
        if last.token == run.job.token and is_recent and not last.ended:
            return Listing(last.job_id, Phase.RUNNING, host=last.shared_job or None)
    return None
