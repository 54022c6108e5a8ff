"""Where one run stands, given its attempts and what the backend says of its job."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.model import holds
from orchestrator.model.attempt import (
    EXIT_CANNOT_START,
    EXIT_OUTCOME_UNWRITTEN,
    NO_OUTCOME,
    REQUEUED,
    STOPPED_BY_US,
    Attempt,
    Cause,
    Fault,
    Reason,
)
from orchestrator.model.settings import RetryPolicy
from orchestrator.model.site import Listing, Obstacle, Phase, Snapshot
from orchestrator.model.state import ENDED, Job, Run, Status
from orchestrator.policy.attempts import BY_US, FALSE_STARTS_A_STALL, after
from orchestrator.policy.packs import is_a_slot

# How long each kind of silence lasts, in seconds, before it is believed.
SECOND_LOOK = 15  # A job is missing from the queue, or an unanswered submission is not in it.
LATE_FILES = 120  # A job has ended, and its files have not appeared.
STALE_ACCOUNTING = 30 * 60  # Accounting calls a job live that the queue does not list.

MAX_RELEASES = 3
# After a job that ended before its runner started, the next waits twice as long as the last did.
FIRST_BACK_OFF, LONGEST_BACK_OFF = 5, 600

NO_RUNNER = Fault(Reason.ERROR, "the job ended before its runner started", cause=Cause.NO_RUNNER)
_BY_EXIT_CODE = {
    EXIT_CANNOT_START: replace(
        NO_RUNNER, message="the job could not write to the sweep's disk, which may be full"
    ),
    EXIT_OUTCOME_UNWRITTEN: Fault(
        Reason.UNFINISHED, "its outcome could not be written to the sweep's disk, which may be full"
    ),
}
_VANISHED = Fault(Reason.CANCELLED, "the job left the queue before it started")


def absorb(run: Run, found: Sequence[Attempt]) -> Run:
    """Bring in what runners wrote. Every attempt but the last has ended, one way or another."""
    if not found:
        return run
    merged = {attempt.number: attempt for attempt in run.attempts}
    for attempt in found:
        known = merged.get(attempt.number)
        if attempt.ended or known is None or not known.ended or _goes_on(run, known, attempt):
            merged[attempt.number] = _with_known_cause(attempt, known)
    *earlier, last = (merged[number] for number in sorted(merged))
    return replace(run, attempts=(*(a.closed(NO_OUTCOME) for a in earlier), last))


def _with_known_cause(found: Attempt, known: Attempt | None) -> Attempt:
    """A runner takes an unexplained end of its job for a cancel, where a pass may know more."""
    cause = known.fault if known and known.ended else None
    is_corrected = cause and cause != NO_OUTCOME and cause.reason is not Reason.CANCELLED
    is_a_guess = _says_cancelled(found) and found.cause not in BY_US
    return replace(found, fault=cause) if is_corrected and is_a_guess else found


def _goes_on(run: Run, known: Attempt, found: Attempt) -> bool:
    """A job that started just after it was listed as pending was taken for one that is requeued."""
    is_current = run.job is not None and run.job.token == found.token
    return is_current and known.inferred and known.requeued and found.updated > known.updated


def settle(run: Run, snapshot: Snapshot, policy: RetryPolicy, now: float) -> Run:
    job = run.job
    if job is None:
        return run
    if snapshot.hidden:
        return _conclude(run, policy) or _by_files_alone(run, job, now)
    if snapshot.error:
        return _conclude(run, policy) or run.becomes(
            Status.UNKNOWN, holds.BackendSays(snapshot.error)
        )
    listed = snapshot.listed.get((job.token, job.task))
    listing = listed or snapshot.accounted.get((job.token, job.task))
    gone_since = None if listed and listed.live else job.gone_since or now
    job_id = listing.id if listing else job.id
    if (job_id, gone_since) != (job.id, job.gone_since):
        job = replace(job, id=job_id, gone_since=gone_since)
    shown = (listing and listing.host) or (None if job.pool and job.dismissed else job.id)
    if job is not run.job or (shown and shown != run.job_id):
        run = replace(run, job=job, job_id=shown or run.job_id)
    if listed and listed.live:
        return _seems_cancelled(run, listed, snapshot) or _live(run, job, listed, policy, now)
    if _is_backing_off(run, now):
        return run
    return _GoneJob(run, job, listing, snapshot, policy, now).settle()


def take_late_outcome(run: Run, found: Sequence[Attempt], policy: RetryPolicy) -> Run:
    """For a run that lacks an outcome: what its runner wrote outranks what a pass inferred."""
    late = absorb(run, found)
    counted = late.attempts[late.forgiven :]
    if late.attempts == run.attempts or not counted or not counted[-1].ended:
        return run
    status, fault = after(counted, policy)
    we_stopped_it = any(each.cause in BY_US for each in (*run.attempts[-1:], counted[-1]))
    if (run.status is Status.CANCELLED or we_stopped_it) and status is not Status.DONE:
        return late
    return replace(late.becomes(status), fault=fault, false_starts=0)


def _by_files_alone(run: Run, job: Job, now: float) -> Run:
    last = run.attempts[-1] if run.attempts and run.attempts[-1].token == job.token else None
    if last and not last.ended and now - last.updated < LATE_FILES:
        return run.becomes(Status.RUNNING)
    if last and last.requeued:
        return run.becomes(Status.QUEUED)
    return run.becomes(Status.UNKNOWN, holds.Unlisted()) if last else run


def _seems_cancelled(run: Run, listing: Listing, snapshot: Snapshot) -> Run | None:
    """After `scancel -u` no keeper is left to see the jobs go, so the sheet is told as they end."""
    assert run.job
    last = run.attempts[-1] if run.attempts and run.attempts[-1].token == run.job.token else None
    is_ending = listing.phase is Phase.ENDING and not (snapshot.keepers or run.job.dismissed)
    if is_ending and last and _says_cancelled(last) and not last.requeued:
        return replace(run.becomes(Status.CANCELLED), fault=last.fault)
    return None


def _is_backing_off(run: Run, now: float) -> bool:
    """Such a run keeps its ended job, which holds the time and stops another from being sent."""
    assert run.job
    if not (run.status is Status.WAITING and run.fault and run.false_starts):
        return False
    delay = min(LONGEST_BACK_OFF, FIRST_BACK_OFF << (run.false_starts - 1))
    return now - (run.job.gone_since or now) < delay


def _conclude(run: Run, policy: RetryPolicy) -> Run | None:
    """The run, if its status follows from its own files, whatever the backend says."""
    assert run.job
    attempts = run.attempts[run.forgiven :]
    if attempts and attempts[-1].done:
        return run.becomes(Status.DONE)
    if run.job.dismissed:
        return run
    if attempts and attempts[-1].ended and attempts[-1].token == run.job.token:
        status, fault = after(attempts, policy)
        if status is Status.FAILED:
            return replace(run.becomes(status), fault=fault)
    return None


def _live(run: Run, job: Job, listing: Listing, policy: RetryPolicy, now: float) -> Run:
    pending = listing.phase is Phase.PENDING
    if pending and run.attempts and run.attempts[-1].token == job.token:
        run = _with_last(run, _requeued(run.attempts[-1]))
    if concluded := _conclude(run, policy):
        # The backend requeues by its own rules, also a run that has ended by ours.
        return concluded.dismiss(concluded.status, concluded.fault) if pending else concluded
    if listing.phase is Phase.UNFAMILIAR:
        return run.becomes(Status.UNKNOWN, holds.UnfamiliarState(listing.detail))
    if not pending:
        last = run.attempts[-1] if run.attempts else None
        silent = last and not last.ended and now - last.updated > LATE_FILES
        return run.becomes(Status.RUNNING, holds.NoHeartbeat() if silent else None)
    held_for_good = listing.obstacle is Obstacle.LAUNCH_HOLD and job.releases >= MAX_RELEASES
    if held_for_good or listing.obstacle in (Obstacle.IMPOSSIBLE, Obstacle.UNTIL_MENDED):
        return run.becomes(Status.QUEUED, holds.CannotStart(listing.detail, listing.code))
    return run.becomes(Status.QUEUED, holds.BackendSays(listing.detail) if listing.detail else None)


def _requeued(attempt: Attempt) -> Attempt:
    """The attempt of a job that is pending again. Its runner took the requeue for a cancel."""
    attempt = replace(attempt.closed(NO_OUTCOME), requeued=True)
    return replace(attempt, fault=REQUEUED) if _says_cancelled(attempt) else attempt


def _fault_of(listing: Listing) -> Fault | None:
    """What ended the job. The last words of a runner that could not start say the most."""
    if listing.fault and listing.fault.cause is Cause.NO_RUNNER:
        return listing.fault
    return _BY_EXIT_CODE.get(listing.exit_code or 0) or listing.fault


def _says_cancelled(attempt: Attempt) -> bool:
    return attempt.fault is not None and attempt.fault.reason is Reason.CANCELLED


def _with_last(run: Run, attempt: Attempt) -> Run:
    return replace(run, attempts=(*run.attempts[:-1], attempt))


class _GoneJob:
    """The evidence on a job that has ended or is not listed."""

    def __init__(
        self,
        run: Run,
        job: Job,
        listing: Listing | None,
        snapshot: Snapshot,
        policy: RetryPolicy,
        now: float,
    ) -> None:
        self.run, self.job, self.policy, self.now = run, job, policy, now
        self.listing = listing
        self.listed = (job.token, job.task) in snapshot.listed
        # Slots are listed from our own files, so they do not show that the backend answers.
        self.queue_answers = bool(
            snapshot.keepers or snapshot.workers or snapshot.other_jobs
        ) or not all(is_a_slot(each.id) for each in snapshot.listed.values())
        self.ended = listing is not None and not listing.live
        self.fault = listing and _fault_of(listing)
        self.gone_for = now - (job.gone_since or now)
        mine = run.attempts and run.attempts[-1].token == job.token
        self.last = run.attempts[-1] if mine else None

    def settle(self) -> Run:
        last = self.last
        heard_lately = last and not last.ended and self.now - last.updated < LATE_FILES
        if concluded := _conclude(self.run, self.policy):
            if not self.ended and (heard_lately or not self._surely_over()):
                return concluded
            return self._forget_job(concluded, STOPPED_BY_US)
        if self.fault and self.fault.reason is Reason.CANCELLED:
            if self.listing and self.listing.unattributed and self.gone_for < LATE_FILES:
                return replace(self.run.becomes(Status.CANCELLED), fault=self.fault)
            return self._forget_job(self.run.dismiss(Status.CANCELLED, self.fault), self.fault)
        if heard_lately and not self.ended:
            return self._in_doubt(holds.AliveButUnlisted())
        if last and not last.ended and self.fault and self.fault.cause is Cause.NO_RUNNER:
            # The job was requeued before that attempt could say so, and then could not start.
            self.run = _with_last(self.run, last := _requeued(last.closed(REQUEUED)))
        if last is None or last.requeued:
            return self._never_started()
        if not self._surely_over():
            return self._in_doubt(holds.Unlisted(), presume=last)
        if not (last.ended or last.fault or self.fault) and self.gone_for < LATE_FILES:
            return self._in_doubt(holds.NoOutcomeYet())
        last = last.closed(self.fault or NO_OUTCOME)
        if self.fault and _says_cancelled(last):  # The runner could not tell who stopped it.
            last = replace(last, fault=self.fault)
        return self._by_policy(_with_last(self.run, last))

    def _surely_over(self) -> bool:
        if self.listed:
            return True
        if self.listing and self.listing.live:
            return self.gone_for >= STALE_ACCOUNTING
        # A queue that lists nothing at all may be a squeue that failed without saying so.
        return self.gone_for >= (SECOND_LOOK if self.queue_answers or self.ended else LATE_FILES)

    def _never_started(self) -> Run:
        """No runner has spoken since the job was submitted or requeued."""
        if self.fault and self._surely_over():
            return self._false_start(self.fault)
        if self.job.outdated:  # Its runner declined to start, which Slurm may have forgotten.
            if not self._surely_over():
                return self._in_doubt(holds.Unlisted())
            return replace(self.run.becomes(Status.WAITING), job=None)
        if self.ended:
            if self.gone_for < LATE_FILES:
                return self._in_doubt(holds.NoOutcomeYet())
            if self.last:
                return self._by_policy(self.run)
            return self._false_start(NO_RUNNER)
        if self.job.id is None and self.last is None:
            if not self._surely_over():
                return self._in_doubt(holds.Unconfirmed())
            return replace(self.run.becomes(Status.WAITING), job=None)
        # scancel of a pending task leaves no trace in the queue, and accounting still says PENDING.
        started = self.listing is not None and self.listing.phase is not Phase.PENDING
        cancelled = replace(self.run.becomes(Status.CANCELLED), fault=_VANISHED)
        trusted = self.queue_answers and not started
        if self.gone_for >= LATE_FILES and (trusted or self._surely_over()):
            return replace(cancelled, job=None)
        return cancelled if trusted else self._in_doubt(holds.Unlisted())

    def _false_start(self, fault: Fault) -> Run:
        if fault.reason is Reason.PREEMPTED:
            return replace(self.run.becomes(Status.WAITING), job=None)
        run = replace(self.run, false_starts=self.run.false_starts + 1)
        is_persistent = run.false_starts > FALSE_STARTS_A_STALL * self.policy.max_stalls
        if is_persistent and fault.cause is not Cause.PARTLY_STARTED:  # The site may only be busy.
            return replace(run.dismiss(Status.FAILED, fault), job=None)
        job = replace(self.job, dismissed=True, gone_since=self.now)
        hold = (holds.CannotStart if is_persistent else holds.BackingOff)(fault.message)
        return replace(run.becomes(Status.WAITING, hold), job=job, fault=fault)

    def _by_policy(self, run: Run) -> Run:
        status, fault = after(run.attempts[run.forgiven :], self.policy)
        return replace(run.becomes(status), fault=fault, job=None, false_starts=0)

    def _in_doubt(self, hold: holds.AnyHold, presume: Attempt | None = None) -> Run:
        """Keep the job, so that no other is sent. An outcome that ends the run shows meanwhile."""
        if presume and presume.ended:
            shown = self._by_policy(self.run)
            if shown.status in ENDED:
                return replace(shown, job=self.job)
        return self.run.becomes(Status.UNKNOWN, hold)

    def _forget_job(self, run: Run, fault: Fault) -> Run:
        if self.last:
            run = _with_last(run, self.last.closed(fault))
        return replace(run, job=None)
