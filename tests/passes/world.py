"""A simulated cluster, with its runners and its shared disk, on which the real pass is made."""

from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from orchestrator.model.attempt import NO_OUTCOME, STOPPED_BY_US, Attempt, Fault, Progress, Reason
from orchestrator.model.errors import Full, Unanswered
from orchestrator.model.script import BranchPoint, Request
from orchestrator.model.site import Listing, Phase, Snapshot
from orchestrator.model.state import ENDED, Keeper, Pause, Status
from orchestrator.passes.run_pass import Change, Pass, Role
from orchestrator.passes.secrets import Secrets
from orchestrator.policy.admit import out_of_turn
from orchestrator.policy.attempts import after
from orchestrator.policy.edits import cancelled
from orchestrator.policy.pauses import told_to_save, with_pauses
from tests.policy.records import a_run, a_state

TARGET = 12
TICK = 5


@dataclass
class SimulatedJob:
    token: str
    task: int
    key: str
    phase: Phase = Phase.PENDING
    cause: Reason | None = None
    forgotten_at: float = float("inf")
    attempt: Attempt | None = None

    @property
    def live(self):
        return self.phase is not Phase.ENDED


class Crash(BaseException):
    """The process that makes a pass is killed."""


class World:
    """It serves a pass as its backend and as its disk."""

    shared, keeper_stays_on, keeper_advice = True, False, ""

    def __init__(self, random, rows=4):
        self.random, self.now, self.calm = random, 1000.0, False
        self.accounting = random.random() < 0.5
        self.min_job_age = random.choice([150, 300])
        runs = self._a_tree(rows) if random.random() < 0.5 else [a_run(idx) for idx in range(rows)]
        self.state = a_state(runs, max_queued=random.choice([3, None]), max_stalls=99)
        self.jobs, self.permits = [], {}
        self.writes = {run.key: [] for run in runs}  # When each becomes visible, and what.
        self.checkpoints = {run.key: 0 for run in runs}
        self.finished, self.broken, self.cancelled = set(), set(), set()
        self.squeue, self.squeue_until = "fine", 0
        self.maybe_cancelled, self.outdated, self.failed_unseen = set(), set(), set()
        self.keeper, self.crashes = Keeper(), False

    def _a_tree(self, rows):
        """Each row may branch from an earlier one, and have a stage or two."""
        runs = []
        for idx in range(rows):
            run = a_run(idx)
            if idx and self.random.random() < 0.7:
                parent = self.random.randrange(idx)
                point = BranchPoint(parent, self.random.choice([3, 8, None]), "folder", "pin")
                run = replace(run, awaits=(a_run(parent).key,), branch=point)
            runs.append(run)
            for stage in ("convert", "eval")[: self.random.choice([0, 0, 1, 2])]:
                runs.append(a_run(idx, stage=stage, awaits=(run.key, runs[-1].key)))
        return runs

    def is_ready(self, run):
        """In truth, whatever the state says."""
        if run.branch and run.branch.step:
            return self.checkpoints[run.awaits[0]] >= run.branch.step
        return self.finished.issuperset(run.awaits)

    def chance(self, probability):
        return not self.calm and self.random.random() < probability

    def tick(self):
        self.now += TICK
        if self.now >= self.squeue_until:
            was_fine, self.squeue = self.squeue == "fine", "fine"
            if was_fine and self.chance(0.05):
                self.squeue = self.random.choice(["down", "empty", "unfamiliar"])
                self.squeue_until = self.now + self.random.choice(
                    [10, 60 if self.squeue == "empty" else 600]
                )
        for job in [job for job in self.jobs if job.live]:
            self._advance(job)
        if self.chance(0.01):
            self._sweep_cancel()
        if self.chance(0.08):
            self._make_pass(
                self.random.choice([self._pause, self._resume, self._edit]), Role.COMMAND
            )
        if self.calm and (self.state.pause or any(r.pause for r in self.state.runs.values())):
            self._make_pass(self._resume, Role.COMMAND)
        if self.random.random() < 0.5:
            self._make_pass()

    # The cluster and the runners

    def _advance(self, job):
        if self.chance(0.004):
            self._scancel(job)
        elif job.phase is Phase.PENDING:
            if self.random.random() < 0.3:
                self._start(job)
        elif self.permits.get(job.key, job.token) != job.token:
            self._write(job, ended=True, fault=STOPPED_BY_US)
            self._end(job)
        elif self.chance(0.25):
            self.random.choice([self._notice, self._notice, self._killed, self._node_dies])(job)
        elif self.chance(0.01):
            self.broken.add(job.key)
            if (job.key, job.token) in self.outdated:  # It looks like a runner that declined.
                self.failed_unseen.add(job.key)
            self._outcome(job, Reason.ERROR)
            self._end(job)
        else:
            self._train(job)

    def _start(self, job):
        earlier = list({a.number: a for _, a in self.writes[job.key]}.values())
        if self.permits.get(job.key, job.token) != job.token or (earlier and earlier[-1].done):
            return self._end(job)
        if (job.key, job.token) in self.outdated:
            return self._end(job)
        if job.key in self.failed_unseen:
            self.failed_unseen.remove(job.key)
            self.broken.remove(job.key)
        assert job.key not in self.cancelled | self.broken, "a row that had ended was started"
        assert self.is_ready(self.state.runs[job.key]), "a run started before what it follows"
        job.phase = Phase.RUNNING
        job.attempt = Attempt(len(earlier) + 1, job.token, "id", self.now, self.now)
        return self._write(job)

    def _train(self, job):
        step = self.checkpoints[job.key] = min(TARGET, self.checkpoints[job.key] + 1)
        first = job.attempt.progress.first_step or step
        self._write(job, progress=Progress(first_step=first, step=step, total_steps=TARGET))
        if step == TARGET:
            self.finished.add(job.key)
            self._outcome(job, None)
            self._end(job)

    def _notice(self, job):
        """The trainer stops in time. The runner requeues its job, unless the site forbids it."""
        reason = self.random.choice(
            [Reason.PREEMPTED, Reason.TIMEOUT, Reason.HANG, Reason.UNFINISHED]
        )
        requeued = self._may_requeue(job) and self.random.random() < 0.8
        self._outcome(job, reason, requeued=requeued)
        assert (
            after([job.attempt.closed(NO_OUTCOME)], self.state.settings.retry)[0] is Status.WAITING
        )
        self._requeue(job) if requeued else self._end(job)

    def _may_requeue(self, job):
        return True

    def _killed(self, job):
        reason = self.random.choice([Reason.PREEMPTED, Reason.TIMEOUT])
        requeued = reason is Reason.PREEMPTED and self.random.random() < 0.5
        self._write(job, fault=Fault(reason), requeued=requeued)
        self._requeue(job) if requeued else self._end(job, reason)

    def _node_dies(self, job):
        self._requeue(job) if self.random.random() < 0.5 else self._end(job, Reason.NODE_FAILURE)

    def _scancel(self, job):
        """Without accounting, the cancel of a pending job can leave nothing for anyone to find."""
        self.maybe_cancelled.add(job.key)
        held = self.state.runs[job.key].job
        vanishes_plainly = job.attempt is None and held is not None and held.id is not None
        is_wanted = held is None or not (held.dismissed or held.outdated)
        if is_wanted and (self.accounting or job.phase is Phase.RUNNING or vanishes_plainly):
            self.cancelled.add(job.key)
        self._cancel(job)

    def _cancel(self, job):
        pending = job.phase is Phase.PENDING
        if not pending:
            by_us = self.permits.get(job.key, job.token) != job.token
            self._write(job, ended=True, fault=STOPPED_BY_US if by_us else Fault(Reason.CANCELLED))
        self._end(job, Reason.CANCELLED)
        if pending and job.attempt is None:  # A task that never ran vanishes from the queue.
            job.forgotten_at = self.now

    def _requeue(self, job):
        job.phase = Phase.PENDING

    def _end(self, job, cause=None):
        job.phase, job.cause, job.forgotten_at = Phase.ENDED, cause, self.now + self.min_job_age

    def _outcome(self, job, reason, **more):
        self._write(job, ended=True, fault=reason and Fault(reason), **more)

    def _write(self, job, **changes):
        job.attempt = replace(job.attempt, updated=self.now, **changes)
        writes = self.writes[job.key]
        visible = self.now + (60 if self.chance(0.15) else 0)
        writes.append((max(visible, writes[-1][0] if writes else 0), job.attempt))

    # The user and the passes

    def _sweep_cancel(self):
        run = self.random.choice(list(self.state.runs.values()))
        if run.status not in (Status.DONE, Status.FAILED):
            self.cancelled.add(run.key)
            self.maybe_cancelled.add(run.key)
            self._make_pass(lambda seen: self._cancel_row(seen.state, run.key), Role.CANCEL)

    def _overrule_unseen_ends(self, state):
        """A job that we give up ourselves can no longer show that someone else cancelled it.

        Nor is its failure awaited, if the disk is slow to show that. The row then gets another try.
        """
        live = {key for key, run in state.runs.items() if run.status not in ENDED}
        self.cancelled -= live
        self.failed_unseen |= self.broken & live

    def _pause(self, seen):
        self._overrule_unseen_ends(seen.state)
        state, mark = seen.state, Pause(None, (), "me", self.now)
        chosen = [run for run in state.runs.values() if run.status not in ENDED]
        if self.random.random() < 0.5:
            state = replace(state, pause=mark)
        else:
            chosen = [replace(run, pause=mark) for run in chosen if self.random.random() < 0.5]
        if self.random.random() < 0.5:
            chosen = [
                told_to_save(run, state, self.now) if run.status is Status.RUNNING else run
                for run in chosen
            ]
        return Change(with_pauses(state.with_runs(chosen)))

    def _resume(self, seen):
        state = replace(seen.state, pause=None)
        return Change(state.with_runs(replace(run, pause=None) for run in state.runs.values()))

    def _edit(self, seen):
        """Each live run gets another time limit and another place in the order."""
        self._overrule_unseen_ends(seen.state)
        edited = [
            replace(
                run,
                resources=self._a_request(),
                job=run.job and replace(run.job, outdated=True),
                order=run.order if run.attempts else self.random.random(),
            )
            for run in seen.state.runs.values()
            if run.status not in ENDED
        ]
        state = seen.state.with_runs(edited)
        return Change(state.with_runs(out_of_turn(state)), accepted=edited)

    def _a_request(self):
        return Request(seconds=self.random.choice([60, 90]))

    def _cancel_row(self, state, key):
        return Change(state.with_runs(cancelled([state.runs[key]]).values()))

    def _make_pass(self, change=None, role=Role.KEEPER):
        self.crashes = role is Role.KEEPER
        with suppress(Crash):
            made = Pass(self, self, lambda: self.now, self.state, self.state)
            made.observe(role)
            if change:
                made.take(change(made.observation))
            made.finish()

    def rescue_outputs(self, state):
        pass

    def _may_crash(self):
        if self.crashes and self.chance(0.03):
            raise Crash

    # The backend

    def snapshot(self, jobs):
        if self.squeue == "down":
            return Snapshot(error="down")
        everything = {
            (job.token, job.task): Listing(
                f"{job.token}_{job.task}", job.phase, fault=job.cause and Fault(job.cause)
            )
            for job in self.jobs
        }
        known = [(job.token, job.task) for job in self.jobs if self.now < job.forgotten_at]
        listed = {} if self.squeue == "empty" else {key: everything[key] for key in known}
        if self.squeue == "unfamiliar":
            listed = {k: Listing(v.id, Phase.UNFAMILIAR, "NEW_STATE") for k, v in listed.items()}
        keepers = {} if self.squeue == "empty" else {"k": Listing("k", Phase.PENDING)}
        return Snapshot(listed, everything if self.accounting else {}, keepers)

    def submit(self, ticket):
        self._may_crash()
        if self.chance(0.05):
            raise Full("the site's cap")
        answered = not self.chance(0.3)
        if answered or self.random.random() < 0.5:
            self.jobs += [
                SimulatedJob(ticket.token, n, task.key) for n, task in ticket.tasks.items()
            ]
        self._may_crash()
        if not answered:
            raise Unanswered("no reply")
        return {task: f"{ticket.token}_{task}" for task in ticket.tasks}

    def remove(self, job_ids):
        pass

    def cancel(self, job_ids):
        self._may_crash()
        for job in self.jobs:
            if f"{job.token}_{job.task}" in job_ids and job.live:
                self._cancel(job)

    def amend(self, job_ids, old, new):
        return self.random.random() < 0.5

    def start_keeper(self, delay, options):
        return "k"

    def _nothing(self, *_):
        pass

    senders = _nothing
    exclude = hasten_keeper = stop_keepers = save_ticket = was_woken = write_sheet = _nothing

    # The disk

    def outcomes(self, state, snapshot):
        return {
            run.key: list(
                {a.number: a for at, a in self.writes[run.key] if at <= self.now}.values()
            )
            for run in state.runs.values()
        }

    def save_state(self, state):
        self._may_crash()
        self.state = state

    def permit(self, run_key, token):
        self._may_crash()
        self.permits[run_key] = token

    def outdate(self, run_key, token):
        self.outdated.add((run_key, token))

    def pin(self, state):
        self._may_crash()
        whole = [run for run in state.runs.values() if run.branch and self.is_ready(run)]
        return state.with_runs(replace(r, branch=replace(r.branch, pinned=1)) for r in whole)

    def explained(self, state, snapshot):
        return snapshot

    def secrets(self, senders):
        secrets = Secrets(None, [{}])
        secrets.digests = lambda scripts: {}
        return secrets

    def load_keeper(self):
        return self.keeper

    def save_keeper(self, keeper):
        self.keeper = keeper
