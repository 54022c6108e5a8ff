"""Seeing one attempt through: from its launch to its outcome and, maybe, its requeue."""

import time
from pathlib import Path

from msgspec.structs import replace

from orchestrator.backends.interface import Allocation
from orchestrator.model.attempt import Attempt, Fault, Progress, Reason, carried_on, latest_progress
from orchestrator.model.state import Status
from orchestrator.policy.attempts import BLAMES_NODE, after, hang
from orchestrator.policy.failed_commands import failed_training, likely_failure
from orchestrator.policy.verdict import Evidence, verdict
from orchestrator.runner.claim import Claim, Journal
from orchestrator.runner.launch import Launch
from orchestrator.runner.marks import Order
from orchestrator.runner.stopping import Signals, Stopper
from orchestrator.runner.watcher import Watcher
from orchestrator.trainer_logs.reader import LogReader
from orchestrator.trainer_logs.trainer_state import with_trainer_state

TICK = 0.2
ABSENT = 5.0
KILLED = 143
LAST_WORDS = 5.0  # When one node has failed, the others may still say why.


def supervise(claim: Claim, allocation: Allocation, signals: Signals) -> Attempt:
    journal = Journal(claim)
    journal.say(
        f"row {claim.task.idx}, attempt {claim.attempt.number}, "
        f"job {claim.attempt.job_id} on {', '.join(allocation.nodes)}"
    )
    try:
        claim.run_dir.mkdir(parents=True, exist_ok=True)
        supervisor = Supervisor(claim, allocation, journal, signals)
    except OSError as error:  # Without an outcome, a quota would be blamed on the node.
        journal.say(message := f"the script could not be started: {error}")
        journal.record(ended=True, fault=Fault(Reason.ERROR, message))
    else:
        supervisor.run()
    return journal.attempt


class Supervisor:
    def __init__(
        self, claim: Claim, allocation: Allocation, journal: Journal, signals: Signals
    ) -> None:
        self._claim, self._allocation = claim, allocation
        self._settings = claim.ticket.settings
        self._earlier = latest_progress(claim.earlier)
        self._journal = journal
        self._launch = Launch(claim, allocation)
        self._awake_since = self._ticked_at = time.monotonic()
        reader = LogReader(
            self._settings.patterns,
            self._earlier if claim.earlier else None,
            divergence=self._settings.divergence,
        )
        self._watcher = Watcher(claim.log, claim.marks, reader)
        self._stopper = Stopper(claim, allocation, self._launch, self._journal, signals)

    def run(self) -> None:
        watcher = self._watcher
        while (exit_code := self._launch.wait(0 if watcher.read() else TICK)) is None:
            self._note_absence()
            self._stopper.poll(watcher.told_to_stop)
            if not (self._stopper.why or watcher.told_to_stop):
                self._check_log()
            if self._journal.is_due(watcher.progress):
                self._record(progress=watcher.progress, diverging=bool(self._divergence()))
        watcher.close()
        self._conclude(exit_code)

    def _note_absence(self) -> None:
        """Time in which we too stood still, as in a suspended job, is no sign of a hang."""
        now = time.monotonic()
        if now - self._ticked_at > ABSENT:
            self._awake_since = now
        self._ticked_at = now

    def _check_log(self) -> None:
        watcher, policy, script = self._watcher, self._settings.retry, self._claim.script
        since_step, since_output = (
            time.monotonic() - max(moment or 0, self._awake_since)
            for moment in (watcher.stepped_at, watcher.printed_at)
        )
        expects_steps = self._earlier.step is not None or script.target is not None
        if watcher.node_failed and len(self._allocation.nodes) > 1:
            self._stopper.after(LAST_WORDS, self._end_other_nodes)
        elif policy.stop_diverged and (diverged := self._divergence()):
            self._stopper.end(diverged, Order.KILL)
        elif hung := hang(watcher.progress, since_step, since_output, expects_steps, policy):
            self._stopper.end(hung)

    def _end_other_nodes(self) -> None:
        if not self._watcher.told_to_stop:
            self._launch.order(Order.KILL)

    def _divergence(self) -> Fault | None:
        fault = self._watcher.reader.fault
        return fault if fault and fault.reason is Reason.DIVERGED else None

    def _conclude(self, exit_code: int) -> None:
        # Exit 0 alone proves nothing. A trainer gives it on a preemption notice, and so does an
        # srun that has lost its node.
        stop = self._stopper.ask_why(self._watcher.told_to_stop)
        standing = self._stopper.standing
        if exit_code == 0 and not (stop or standing.is_ending):
            self._watcher.reader.exited_cleanly()
        progress, evidence = self._evidence(exit_code or KILLED * standing.is_ending, stop)
        fault = verdict(evidence)
        self._journal.say(f"{fault.reason}: {fault.message}" if fault else "done")
        outcome = {"ended": True, "exit_code": exit_code, "progress": progress, "fault": fault}
        requeue = self._should_requeue(replace(self._journal.attempt, **outcome))
        self._record(**outcome, requeued=requeue or standing.requeued, cut_off=standing.is_ending)
        if requeue and not self._allocation.requeue():
            self._record(requeued=False)

    def _evidence(self, exit_code: int, stop: Fault | None) -> tuple[Progress, Evidence]:
        script, watcher = self._claim.script, self._watcher
        target = script.target
        began = [*self._claim.earlier, self._claim.attempt][0].started
        progress = with_trainer_state(
            watcher.progress, self._claim.run_dir, self._earlier, began, time.time()
        )
        tracked = _read_step(Path(target.tracker)) if target and target.tracker else None
        if target and tracked == target.steps:  # The last step is often in no line of the log.
            progress = replace(progress, step=tracked, total_steps=tracked)
        logged = self._logged()
        failed = failed_training(script.text, watcher.failures, logged if script.own else None)
        # srun's complaint is only text, so it counts if Slurm too knows of a step that failed.
        if script.own and watcher.srun_complaint and self._allocation.step_may_have_failed():
            failed = watcher.srun_complaint
        starts = [each.progress.first_step for each in self._claim.earlier] + [progress.first_step]
        return progress, Evidence(
            exit_code=exit_code,
            progress=carried_on(self._earlier, progress),
            logged=logged,
            stop=stop,
            failed_step=failed,
            suspicion=likely_failure(script.text, watcher.failures, logged),
            stepped=progress.first_step is not None,
            counts_from_zero=0 in starts,
            target=target,
            tracked_step=tracked,
        )

    def _logged(self) -> Fault | None:
        """Bash starts its complaints with the script's path, which would crowd out the rest."""
        fault, path = (
            self._watcher.reader.fault,
            self._claim.files.file(self._claim.attempt.number, "sh"),
        )
        return replace(fault, message=fault.message.removeprefix(f"{path}: ")) if fault else None

    def _should_requeue(self, attempt: Attempt) -> bool:
        """A pass knows which nodes to avoid and what the budget allows, so those are left to it."""
        if attempt.fault is None or attempt.fault.reason in BLAMES_NODE:
            return False
        counted = [*self._claim.earlier, attempt][self._claim.task.forgiven :]
        return (
            self._stopper.standing.may_requeue
            and self._settings.budget_gpu_hours is None
            and after(counted, self._settings.retry)[0] is Status.WAITING
        )

    def _record(self, **changes: object) -> None:
        self._journal.record(step_seconds=self._watcher.step_seconds, **changes)


def _read_step(tracker: Path) -> int | None:
    try:
        return int(tracker.read_text())
    except (OSError, ValueError):
        return None
