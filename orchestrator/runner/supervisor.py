"""Running one attempt: launch it, follow it, record its outcome and, if need be, requeue it."""

import errno
import re
import time

from msgspec.structs import replace

from orchestrator.backends.interface import Allocation
from orchestrator.model.attempt import (
    EXIT_OUTCOME_UNWRITTEN,
    Fault,
    Progress,
    Reason,
    carried_on,
    latest_progress,
)
from orchestrator.policy.attempts import runner_requeues
from orchestrator.policy.failed_commands import failed_training, likely_failure
from orchestrator.policy.stopping import Activity, stop_for_log
from orchestrator.policy.verdict import Evidence, verdict, with_tracked_step
from orchestrator.runner.claim import HEARTBEAT, Claim, Recorder
from orchestrator.runner.launch import Launch
from orchestrator.runner.stopping import Signals, Stopper
from orchestrator.runner.watcher import Watcher
from orchestrator.store.attempts import read_tracked_step
from orchestrator.trainer_logs.reader import LogReader
from orchestrator.trainer_logs.signatures import EXCEPTION
from orchestrator.trainer_logs.trainer_state import with_trainer_state

TICK = 0.2  # Seconds between looks at a log that has nothing new.
FULL_DISK_PAUSE = 30  # Seconds, so that a bad minute does not use up a run's attempts.
SUSPENDED = 5.0  # A longer gap between two ticks means that the job was suspended.


def supervise(claim: Claim, allocation: Allocation, signals: Signals) -> int:
    """Returns the exit code of the job."""
    recorder = Recorder(claim)
    recorder.say(
        f"row {claim.task.idx}, attempt {claim.attempt.number}, "
        f"job {claim.attempt.job_id} on {', '.join(allocation.nodes)}"
    )
    try:
        claim.run_dir.mkdir(parents=True, exist_ok=True)
        supervisor = Supervisor(claim, allocation, recorder, signals)
    except OSError as error:  # With no outcome, the node would be blamed.
        recorder.say(message := f"the script could not be started: {error}")
        may_pass = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO)
        time.sleep(FULL_DISK_PAUSE * may_pass)
        reason = Reason.UNFINISHED if may_pass else Reason.ERROR
        recorder.record(ended=True, fault=Fault(reason, message))
    else:
        supervisor.run()
    if not recorder.is_written:
        return EXIT_OUTCOME_UNWRITTEN
    if not recorder.attempt.cut_off:
        recorder.make_a_pass(allocation)
    return 0 if recorder.attempt.done else 1


class Supervisor:
    def __init__(
        self, claim: Claim, allocation: Allocation, recorder: Recorder, signals: Signals
    ) -> None:
        self._claim, self._allocation = claim, allocation
        self._settings = claim.ticket.settings
        self._earlier = latest_progress(claim.earlier)
        self._recorder = recorder
        self._launch = Launch(claim, allocation)
        self._awake_since = self._ticked_at = time.monotonic()
        reader = LogReader(
            self._settings.patterns,
            self._earlier if claim.earlier else None,
            divergence=self._settings.divergence,
        )
        self._watcher = Watcher(claim.log, claim.marks, reader)
        self._stopper = Stopper(claim, allocation, self._launch, self._recorder, signals)

    def run(self) -> None:
        watcher = self._watcher
        while (exit_code := self._launch.wait(0 if watcher.read() else TICK)) is None:
            self._note_suspension()
            self._stopper.poll(watcher.told_to_stop)
            if not (self._stopper.why or watcher.told_to_stop):
                self._check_log()
            if self._recorder.is_due(watcher.progress):
                self._check_log_is_written()
                self._record(progress=watcher.progress, diverging=bool(self._divergence()))
        watcher.close()
        self._conclude(exit_code)

    def _note_suspension(self) -> None:
        """Restart the hang timer after a suspension, during which the trainer could not log."""
        now = time.monotonic()
        if now - self._ticked_at > SUSPENDED:
            self._awake_since = now
        self._ticked_at = now

    def _check_log_is_written(self) -> None:
        """A log that is silent may be on a full disk. A new step makes up for what was lost."""
        if time.monotonic() - (self._watcher.printed_at or 0) > HEARTBEAT / 2:
            self._recorder.check_log()
        if self._watcher.progress.step != self._recorder.attempt.progress.step:
            self._recorder.log_error = None

    def _check_log(self) -> None:
        watcher, now = self._watcher, time.monotonic()
        activity = Activity(
            progress=watcher.progress,
            since_step=now - max(watcher.stepped_at or 0, self._awake_since),
            since_output=now - max(watcher.printed_at or 0, self._awake_since),
            expects_steps=self._earlier.step is not None or self._claim.script.target is not None,
            divergence=self._divergence(),
            nodes=len(self._allocation.nodes),
            script_failed=watcher.script_failed,
        )
        self._stopper.carry_out(stop_for_log(activity, self._settings.retry))

    def _divergence(self) -> Fault | None:
        fault = self._watcher.reader.fault
        return fault if fault and fault.reason is Reason.DIVERGED else None

    def _conclude(self, exit_code: int) -> None:
        stop = self._stopper.ask_why(self._watcher.told_to_stop)
        standing = self._stopper.standing
        if exit_code == 0 and not (stop or standing.is_ending):
            self._watcher.reader.exited_cleanly()
        progress, evidence = self._evidence(exit_code, stop)
        self._check_log_is_written()
        self._recorder.check_log()
        fault = verdict(evidence)
        if not self._recorder.log_error:
            self._recorder.say(f"{fault.reason}: {fault.message}" if fault else "done")
        if error := self._recorder.log_error:
            fault = verdict(replace(evidence, log_error=error.strerror or str(error)))
        outcome = {"ended": True, "exit_code": exit_code, "progress": progress, "fault": fault}
        attempts = [*self._claim.earlier, replace(self._recorder.attempt, **outcome)]
        counted = attempts[self._claim.task.forgiven :]
        requeue = runner_requeues(counted, self._settings, may_requeue=standing.may_requeue)
        self._record(**outcome, requeued=requeue or standing.requeued, cut_off=standing.is_ending)
        if requeue and not self._allocation.requeue():
            self._record(requeued=False)

    def _evidence(self, exit_code: int, stop: Fault | None) -> tuple[Progress, Evidence]:
        """This attempt's own progress, and the facts that its verdict rests on."""
        script, watcher = self._claim.script, self._watcher
        began = [*self._claim.earlier, self._claim.attempt][0].started
        progress = with_trainer_state(
            watcher.progress, self._claim.run_dir, self._earlier, began, time.time()
        )
        tracked = read_tracked_step(script.target)
        progress = with_tracked_step(progress, script.target, tracked)
        logged = self._logged()
        raised = bool(logged and re.match(EXCEPTION, logged.message))
        failed = failed_training(script, watcher.failures, logged)
        # A trainer could print srun's error from an old log, so Slurm must confirm a failed step.
        if script.own and watcher.srun_error and self._allocation.step_may_have_failed():
            failed = watcher.srun_error
        starts = [each.progress.first_step for each in self._claim.earlier] + [progress.first_step]
        return progress, Evidence(
            exit_code=exit_code,
            progress=carried_on(self._earlier, progress),
            logged=logged,
            stop=stop,
            cut_off=self._stopper.standing.is_ending,
            failed_step=failed,
            suspicion=likely_failure(
                script.text, watcher.failures, logged, logged_exception=raised
            ),
            stepped=progress.first_step is not None,
            counts_from_zero=0 in starts,
            target=script.target,
            tracked_step=tracked,
        )

    def _logged(self) -> Fault | None:
        """The log's first error, without the script's long path that bash puts before its own."""
        fault = self._watcher.reader.fault
        path = self._claim.files.file(self._claim.attempt.number, "sh")
        return replace(fault, message=fault.message.removeprefix(f"{path}: ")) if fault else None

    def _record(self, **changes: object) -> None:
        self._recorder.record(step_seconds=self._watcher.step_seconds, **changes)
