"""Stopping a running attempt: the signals, timers and orders that carry out `policy.stopping`."""

import math
import signal
import time
from collections.abc import Callable

from orchestrator.backends.api import Allocation, JobStatus
from orchestrator.model.attempt import Fault, Reason
from orchestrator.policy import stopping
from orchestrator.policy.stopping import Method, Stop
from orchestrator.runner import marks
from orchestrator.runner.claim import Claim, Recorder
from orchestrator.runner.launch import Launch
from orchestrator.runner.orders import Order
from orchestrator.runner.watcher import Watcher
from orchestrator.store.attempts import SAVE_AND_STOP, Directions

WARNING_TIMEOUT = 10.0  # The longest wait for an agent to confirm that it has warned the script.
TRAP_TIME = 10.0  # Seconds in which a script's trap has passed on its signal, if it is going to.
UNKILLABLE = 60.0  # After this long, processes that survive SIGKILL are left to the backend.


class Signals:
    """Queues the runner's signals for `Stopper.poll`. Create it first, so that none is lost."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        for number in (signal.SIGTERM, signal.SIGUSR2):  # SIGUSR2 is Slurm's time-limit warning.
            signal.signal(number, lambda number, _: self.pending.append(number))


class Stopper:
    def __init__(
        self,
        claim: Claim,
        allocation: Allocation,
        launch: Launch,
        recorder: Recorder,
        watcher: Watcher,
        signals: Signals,
    ) -> None:
        self.why: Fault | None = None  # Why the runner is stopping the script, once it is.
        self.job_status = JobStatus()  # The backend's answer at the last `ask_why`.
        self._claim, self._allocation, self._launch = claim, allocation, launch
        self._recorder, self._watcher, self._signals = recorder, watcher, signals
        self._timers: dict[Callable[[], None], float] = {}
        self._ordered: set[Order] = set()
        if not allocation.enforces_time:
            self._check_time_limit()

    @property
    def is_stopping(self) -> bool:
        return bool(self._ordered) or marks.WARNED in self._watcher.marks

    def poll(self) -> None:
        """Handle the notice, the signals that have arrived and the timers that are due."""
        if (listeners := self._launch.listeners) and listeners.heard_notice():
            self._warn()
            self._after(TRAP_TIME, self._warn_the_rest)
        if self._warn_steps in self._timers and marks.STOPPED in self._watcher.read_marks():
            self._timers[self._warn_steps] = 0
        while self._signals.pending:
            if self._signals.pending.pop(0) == signal.SIGUSR2:
                self._check_time_limit()
            else:
                self._on_sigterm()
        for action, due in list(self._timers.items()):
            if time.monotonic() >= due:
                del self._timers[action]
                action()

    def follow(self, directions: Directions) -> None:
        """Stop if a later attempt or a pass says so, and otherwise tell the agents to carry on."""
        stop = stopping.stop_for_claim(
            superseded=directions.last_claim > self._claim.attempt.number,
            permitted=directions.permit in (self._claim.attempt.token, None),
            may_save=directions.permit == SAVE_AND_STOP,
        )
        self.carry_out(stop)
        self._launch.order(Order.CARRY_ON)

    def carry_out(self, stop: Stop | None) -> None:
        if stop is None:
            return
        if stop.why is None:  # The script failed on one node, and its own error is the cause.
            self._after(stop.delay, self._kill_other_nodes)
        elif stop.method is Method.WARN:
            self.why = self.why or stop.why
            self._warn()
        else:
            self.why = stop.why
            self._order(Order[stop.method.name], f"stopping: {stop.why.message}")
            self._after(UNKILLABLE, self._launch.abandon)

    def ask_why(self, signalled: bool) -> Fault | None:
        """Why the script was stopped, if it was. Only the backend knows what a SIGTERM meant."""
        self.job_status = self._allocation.job_status()
        return stopping.why_stopped(
            runner_cause=self.why,
            backend_cause=self.job_status.cause,
            permitted=self.why is not stopping.SUPERSEDED and self._is_permitted(),
            signalled=signalled or signal.SIGTERM in self._signals.pending,
        )

    def _warn(self) -> None:
        is_first = self._order(Order.WARN, "telling the trainer to save and stop")
        # The script must be warned before its steps, or it would run its next line when they end.
        if is_first and self._launch.listeners:
            self._after(WARNING_TIMEOUT, self._warn_steps)

    def _warn_steps(self) -> None:
        if self._launch.listeners and marks.TRAPPED not in self._watcher.read_marks():
            self._launch.listeners.order(Order.WARN)

    def _warn_the_rest(self) -> None:
        """A script with a trap for time limits may still rely on a preemption's own SIGTERM."""
        if self._launch.listeners and marks.TRAPPED in self._watcher.marks:
            self._launch.order(Order.SIGTERM_THE_REST)
            self._launch.listeners.order(Order.SIGTERM_THE_REST)

    def _on_sigterm(self) -> None:
        if not self._allocation.gives_notice:
            self.carry_out(Stop(Method.END, self.ask_why(signalled=True) or stopping.SIGNALLED))
            return
        # The backend may kill the job in a moment, and may be slow to say why. So the trainer
        # hears first, and the cause is recorded at once.
        self._warn()
        why = self.ask_why(signalled=True) or stopping.SIGNALLED
        is_new, self.why = self.why != why, why
        self._recorder.record(
            fault=why,
            requeued=self.job_status.requeued,
            told_to_save=True,
            progress=self._watcher.progress,
        )
        self._allocation.wake_keeper()
        if is_new and why.reason is Reason.CANCELLED:  # The keeper may have been cancelled too.
            self._recorder.make_a_pass(self._allocation)

    def _check_time_limit(self) -> None:
        job_status, enforced = self._allocation.job_status(), self._allocation.enforces_time
        left = job_status.ends_at - time.time() if job_status.ends_at else math.inf
        warning = stopping.stop_for_time_limit(
            self._claim.ticket.resources.warned_in_time(self._claim.ticket.settings.retry),
            time_limit=job_status.time_limit,
            time_left=left,
            backend_cause=job_status.cause,
            backend_silent=enforced and job_status == JobStatus(),
        )
        if warning and warning.delay:
            self._after(warning.delay, self._check_time_limit)
        elif warning:
            self.carry_out(warning)
            if not enforced:
                self._after(left, lambda: self.carry_out(stopping.AT_THE_TIME_LIMIT))

    def _is_permitted(self) -> bool:
        return self._claim.files.permits(self._claim.attempt.token)

    def _kill_other_nodes(self) -> None:
        self._watcher.read_marks()
        if not self.is_stopping:  # After a preemption notice they may be saving.
            self._launch.order(Order.KILL)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """Set a timer, unless this action already has an earlier one."""
        self._timers[action] = min(self._timers.get(action, math.inf), time.monotonic() + seconds)

    def _order(self, order: Order, message: str) -> bool:
        """Log the message and send the order to the agents. False if it was sent before."""
        if order in self._ordered:
            return False
        self._ordered.add(order)
        self._recorder.say(message)
        self._launch.order(order)
        return True
