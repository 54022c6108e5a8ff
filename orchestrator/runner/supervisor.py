"""Running one attempt: launch it, follow it, record its outcome and, if need be, requeue it."""

import errno
import os
import signal
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from orchestrator.backends.api import Allocation
from orchestrator.model.attempt import EXIT_OUTCOME_UNWRITTEN, Fault, Reason, latest_progress
from orchestrator.policy.attempts import runner_requeues
from orchestrator.policy.starts import log_interval, wrong_start
from orchestrator.policy.stopping import Activity, stop_for_log, why_stopped
from orchestrator.policy.verdict import verdict
from orchestrator.runner import marks
from orchestrator.runner.claim import HEARTBEAT, Claim, Recorder
from orchestrator.runner.curve import CurveRecorder
from orchestrator.runner.launch import Launch
from orchestrator.runner.orders import FENCE_EVERY
from orchestrator.runner.outcome import Ending, Sources
from orchestrator.runner.pinning import Pinner, take_checkpoint
from orchestrator.runner.stopping import Signals, Stopper
from orchestrator.runner.submissions import Submissions
from orchestrator.runner.workplace import Workplace

TICK = 0.2  # Seconds. What is done in each tick does not touch the shared disk.
FULL_DISK_PAUSE = 30  # Seconds, so that a bad minute does not use up a run's attempts.
SUSPENDED = 5.0  # A longer gap between two ticks means that the job was suspended.


def supervise(claim: Claim, allocation: Allocation, signals: Signals) -> int:
    """Returns the exit code of the job."""
    recorder = Recorder(claim)
    stage = f", stage {claim.task.stage}" if claim.task.stage else ""
    recorder.say(
        f"row {claim.task.idx}{stage}, attempt {claim.attempt.number}, "
        f"job {allocation.shared_job or allocation.job_id} on {', '.join(allocation.nodes)}"
    )
    try:
        claim.run_dir.mkdir(parents=True, exist_ok=True)
        workplace = Workplace(claim)
        stop = _prepare(claim, allocation, recorder, signals, workplace)
        supervisor = None if stop else Supervisor(claim, allocation, recorder, signals, workplace)
    except OSError as error:  # With no outcome, the node would be blamed.
        recorder.say(message := f"the script could not be started: {error}")
        is_transient = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO)
        if is_transient:
            time.sleep(FULL_DISK_PAUSE)
        reason = Reason.UNFINISHED if is_transient else Reason.ERROR
        recorder.record(ended=True, fault=Fault(reason, message))
    else:
        if supervisor:
            supervisor.run()
        else:
            recorder.record(ended=True, fault=stop)
    if not recorder.is_written:
        return EXIT_OUTCOME_UNWRITTEN
    if not allocation.shared_job:  # For a packed run the worker does, so the place is freed now.
        recorder.make_a_pass(allocation)
    return 0 if recorder.attempt.done else 1


def _prepare(
    claim: Claim, allocation: Allocation, recorder: Recorder, signals: Signals, workplace: Workplace
) -> Fault | None:
    """Take the run's checkpoint and code. Gives the cause if the job is stopped meanwhile."""
    errors: list[BaseException] = []

    def take() -> None:
        try:
            _take_former_owners_files(claim)
            take_checkpoint(claim)
            workplace.prepare()
        except BaseException as error:
            errors.append(error)

    copying = threading.Thread(target=take, daemon=True)
    copying.start()
    copying.join(FENCE_EVERY)
    while copying.is_alive():
        if recorder.is_due(recorder.attempt.progress, script_started=False):
            recorder.record()
        signalled = signal.SIGTERM in signals.pending
        if signalled or not claim.files.permits(claim.attempt.token):
            return why_stopped(
                runner_cause=None,
                backend_cause=allocation.job_status().cause,
                permitted=claim.files.permits(claim.attempt.token),
                signalled=signalled,
            )
        copying.join(FENCE_EVERY)
    if errors:
        raise errors[0]
    return None


def _take_former_owners_files(claim: Claim) -> None:
    """A former owner's umask may keep this user from writing to the trainer's files."""
    if claim.earlier and claim.run_dir.stat().st_uid != os.getuid():
        from orchestrator.frameworks.checkpoints import LAYOUTS
        from orchestrator.store.permissions import make_own_below

        make_own_below(claim.run_dir, LAYOUTS.of)


class Supervisor:
    def __init__(
        self,
        claim: Claim,
        allocation: Allocation,
        recorder: Recorder,
        signals: Signals,
        workplace: Workplace,
    ) -> None:
        self._claim, self._allocation, self._workplace = claim, allocation, workplace
        self._settings = claim.ticket.settings
        self._earlier = latest_progress(claim.earlier)
        self._recorder = recorder
        self._sources = Sources(
            claim.task,
            claim.attempt,
            claim.earlier,
            self._settings,
            claim.files,
            claim.log,
            claim.run_dir,
        )
        if metric_files := self._sources.metric_files(keeps_losses=True):
            metric_files.skip_existing()
        self._start = self._sources.start(claim.script)
        if workplace.is_a_copy:
            recorder.say(f"it runs in a copy of the code as it was submitted: {workplace.folder}")
        recorder.note(code=workplace.version, snapshot=workplace.snapshot)
        self._launch = Launch(claim, allocation, workplace)
        self._awake_since = self._ticked_at = time.monotonic()
        self._curve = CurveRecorder(claim)
        self._watcher = self._sources.watcher(metric_files, on_loss=self._curve.on_loss)
        self._stopper = Stopper(claim, allocation, self._launch, recorder, self._watcher, signals)
        self._pinner = Pinner(claim, lambda: recorder.make_a_pass(allocation))
        self._directed_at = time.monotonic()

    def run(self) -> None:
        watcher, pinner = self._watcher, self._pinner
        while (exit_code := self._launch.wait(0 if watcher.read_if_due() else TICK)) is None:
            self._note_suspension()
            if watcher.read_metric_files():
                self._sources.save_spans(watcher.metric_files)
                self._ticked_at = time.monotonic()  # A slow read of the files is no suspension.
            if time.monotonic() - self._directed_at > FENCE_EVERY:
                self._take_directions()
            pinner.reached(watcher.progress.step, watcher.printed_at)
            self._stopper.poll()
            if not self._stopper.is_stopping:
                self._check_log()
            if self._recorder.is_due(watcher.progress, self._has_started):
                self._check_log_is_written()
                self._curve.save(watcher)
                self._record(progress=watcher.progress, diverging=bool(self._divergence()))
        self._leave_workplace()
        watcher.close()
        self._sources.save_spans(watcher.metric_files)
        self._curve.save(watcher, ended=True)
        self._conclude(exit_code)
        pinner.reached(watcher.progress.step, watcher.printed_at)
        pinner.close()
        if self._launch.listeners:
            self._launch.listeners.await_exit()

    @property
    def _has_started(self) -> bool:
        return marks.STARTED in self._watcher.marks or self._watcher.stepped_at is not None

    def _take_directions(self) -> None:
        """The one regular look at the shared disk, apart from the log and the heartbeat."""
        self._directed_at = time.monotonic()
        is_quiet = False
        with suppress(OSError):
            directions = self._claim.files.directions(self._claim.attempt.number)
            is_quiet = directions.is_quiet
            self._stopper.follow(directions)
            self._pinner.want(directions.branch_points)
        # On several nodes, only the marks show that the script has failed or was warned on one.
        has_news = len(self._allocation.nodes) > 1 and not is_quiet
        if has_news or marks.STARTED not in self._watcher.marks:
            self._watcher.read_marks()

    def _note_suspension(self) -> None:
        """Restart the hang timer after a suspension, during which the trainer could not log."""
        now = time.monotonic()
        if now - self._ticked_at > SUSPENDED:
            self._awake_since = now
        self._ticked_at = now

    def _check_log_is_written(self) -> None:
        """A silent log may be on a full disk. A new step shows that the log works again."""
        if time.monotonic() - (self._watcher.printed_at or 0) > HEARTBEAT / 2:
            self._recorder.check_log()
        if self._watcher.progress.step != self._recorder.attempt.progress.step:
            self._recorder.log_error = None

    def _check_log(self) -> None:
        watcher, now = self._watcher, time.monotonic()
        activity = Activity(
            progress=watcher.progress,
            since_step=now - max(watcher.active_at, self._awake_since),
            since_output=now - max(watcher.printed_at or 0, self._awake_since),
            expects_steps=self._earlier.step is not None or self._claim.script.target is not None,
            divergence=self._divergence(),
            wrong_start=wrong_start(watcher.progress, self._start, ended=False),
            nodes=len(self._allocation.nodes),
            script_failed=marks.EXITED in watcher.marks,
        )
        self._stopper.carry_out(stop_for_log(activity, self._settings.retry))

    def _divergence(self) -> Fault | None:
        fault = self._watcher.fault
        return fault if fault and fault.reason is Reason.DIVERGED else None

    def _leave_workplace(self) -> None:
        """If the outputs cannot be moved now, they stay in the copy, and a pass tries again."""
        with suppress(OSError):
            self._recorder.note(edited_meanwhile=self._workplace.edited_meanwhile())
            for path in self._workplace.leave():
                self._recorder.say(f"what it wrote is in {path}, since that file was also edited")

    def _conclude(self, exit_code: int) -> None:
        # The disk and the installation are checked first: both may be back before Slurm answers.
        self._check_log_is_written()
        self._recorder.check_log()
        lacked_sweep = self._watcher.stepped_at is None and self._launch.may_have_lacked_sweep()
        stop = self._stopper.ask_why(self._stopper.is_stopping)
        job_status = self._stopper.job_status
        script = self._claim.script
        memory_kill = self._allocation.had_memory_kill()
        ending = Ending(exit_code, time.time(), stop, job_status.is_ending, memory_kill)
        progress, evidence = self._sources.outcome(self._watcher, script, ending)
        evidence = replace(evidence, not_launched=lacked_sweep or not self._has_started)
        submissions = Submissions(self._claim)
        if not (exit_code or stop or evidence.work_left or evidence.reached_target):
            handed_on = submissions.work_left(progress, self._allocation)
            evidence = replace(evidence, work_left=handed_on)
        if fault := verdict(evidence):
            submissions.cancel_successors(
                self._allocation, self._recorder, self._watcher.stepped_at
            )
        if not self._recorder.log_error:
            self._recorder.say(f"{fault.reason}: {fault.message}" if fault else "done")
        if error := self._recorder.log_error:
            fault = verdict(replace(evidence, log_error=error.strerror or str(error)))
        outcome = {"ended": True, "exit_code": exit_code, "progress": progress, "fault": fault}
        outcome["log_length"] = self._watcher.length_read
        if self._start and log_interval(progress) is None and self._start.lead(progress) > 1:
            outcome["unexplained_lead"] = self._start.lead(progress)
        ended = replace(self._recorder.attempt, script_started=self._has_started, **outcome)
        attempts = [*self._claim.earlier, ended]
        counted = attempts[self._claim.task.forgiven :]
        is_outdated = self._claim.files.is_outdated(self._claim.attempt.token)
        may_requeue = job_status.may_requeue and not is_outdated
        requeue = runner_requeues(counted, self._settings, may_requeue=may_requeue)
        self._record(
            **outcome, requeued=requeue or job_status.requeued, cut_off=job_status.is_ending
        )
        if requeue and not self._allocation.requeue():
            self._record(requeued=False)

    def _record(self, **changes: object) -> None:
        self._recorder.record(
            step_seconds=self._watcher.step_seconds,
            script_started=self._has_started,
            told_to_save=marks.WARNED in self._watcher.marks,
            **changes,
        )
