"""Stopping a running attempt: the signals, timers and orders that carry out `policy.stopping`."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.backends.interface import Allocation, Standing
from orchestrator.model.attempt import Fault, Reason
from orchestrator.policy import stopping
from orchestrator.policy.stopping import Method, Stop
from orchestrator.runner import marks
from orchestrator.runner.claim import Claim, Recorder
from orchestrator.runner.launch import Launch
from orchestrator.runner.marks import FENCE_EVERY, Audience, Order
from orchestrator.store.attempts import SAVE_AND_STOP

WARNING_TIMEOUT = 10.0  # The longest wait for an agent to confirm that it has warned the script.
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
        signals: Signals,
    ) -> None:
        self.why: Fault | None = None  # Why the runner is stopping the script, once it is.
        self.standing = Standing()  # The backend's answer at the last `ask_why`.
        self._claim, self._allocation = claim, allocation
        self._launch, self._recorder, self._signals = launch, recorder, signals
        self._timers: dict[Callable[[], None], float] = {}
        self._ordered: set[Order] = set()
        self._script_was_told = False
        asked = claim.ticket.resources.signal
        self._signal = asked if asked and asked.name != "TERM" else None
        self._after(FENCE_EVERY, self._check_claim)
        if not allocation.enforces_time:
            self._check_time_limit()

    def poll(self, script_was_told: bool) -> None:
        """Handle the signals that have arrived and the timers that are due."""
        self._script_was_told = script_was_told
        if script_was_told and self._stop_steps in self._timers:
            self._timers[self._stop_steps] = 0
        while self._signals.pending:
            if self._signals.pending.pop(0) == signal.SIGUSR2:
                self._check_time_limit()
            else:
                self._on_sigterm()
        for action, due in list(self._timers.items()):
            if time.monotonic() >= due:
                del self._timers[action]
                action()

    def carry_out(self, stop: Stop | None) -> None:
        if stop is None:
            return
        if stop.why is None:  # The script failed on one node, and its own error is the cause.
            self._after(stop.delay, self._kill_other_nodes)
        elif stop.method is Method.WARN:
            self.why = self.why or stop.why
            first = self._order(Order.WARN, "telling the trainer to save and stop", *self._how())
            # Agents cannot signal a trainer in the script's own srun step, so the backend does.
            # The script must be warned first, or it would run its next line when the step ends.
            if first and self._claim.script.makes_its_steps:
                self._after(WARNING_TIMEOUT, self._stop_steps)
        else:
            self.why = stop.why
            self._order(Order[stop.method.name], f"stopping: {stop.why.message}")
            self._after(UNKILLABLE, self._launch.abandon)

    def ask_why(self, signalled: bool) -> Fault | None:
        """Why the script was stopped, if it was.

        The backend must be asked, since a preemption notice reaches the script but not the runner.
        """
        self.standing = self._allocation.standing()
        return stopping.why_stopped(
            runner_cause=self.why,
            backend_cause=self.standing.cause,
            permitted=self.why is not stopping.SUPERSEDED and self._is_permitted(),
            signalled=signalled or signal.SIGTERM in self._signals.pending,
        )

    def _how(self) -> tuple[str, ...]:
        """The signal and the audience of a warning. Nothing, for the usual SIGTERM."""
        if self._signal is None:
            return ()
        others = Audience.STEPS if self._claim.script.own else Audience.TRAINERS
        return self._signal.name, Audience.SHELL if self._signal.batch else others

    def _stop_steps(self) -> None:
        if self._signal and not self._signal.batch:
            self._allocation.stop_steps(self._signal.name)
        elif not marks.was_left(self._claim.marks, marks.TRAPPED):
            self._allocation.stop_steps("TERM")

    def _on_sigterm(self) -> None:
        why = self.ask_why(signalled=True) or stopping.SIGNALLED
        standing, kills = self.standing, self._allocation.enforces_time
        if kills:  # The runner may die with the job in a moment, so record the cause now.
            is_new, self.why = self.why != why, why
            self._recorder.record(fault=why, requeued=standing.requeued)
            self._allocation.wake_keeper()
            if is_new and why.reason is Reason.CANCELLED:  # The keeper may have been cancelled too.
                self._recorder.make_a_pass(self._allocation)
        stop = stopping.stop_for_sigterm(why, backend_kills=kills, may_requeue=standing.may_requeue)
        self.carry_out(stop)

    def _check_time_limit(self) -> None:
        standing, enforced = self._allocation.standing(), self._allocation.enforces_time
        left = standing.ends_at - time.time() if standing.ends_at else math.inf
        warning = stopping.stop_for_time_limit(
            self._claim.ticket.resources.warned_in_time(self._claim.ticket.settings.retry),
            time_limit=standing.time_limit,
            time_left=left,
            backend_cause=standing.cause,
            backend_silent=enforced and standing == Standing(),
        )
        if warning and warning.delay:
            self._after(warning.delay, self._check_time_limit)
        elif warning:
            self.carry_out(warning)
            if not enforced:
                self._after(left, lambda: self.carry_out(stopping.AT_THE_TIME_LIMIT))

    def _check_claim(self) -> None:
        with suppress(OSError):
            superseded = self._claim.files.last_number() > self._claim.attempt.number
            holder = self._claim.files.permit_holder()
            stop = stopping.stop_for_claim(
                superseded=superseded,
                permitted=holder in (self._claim.attempt.token, None),
                may_save=holder == SAVE_AND_STOP,
            )
            self.carry_out(stop)
        self._after(FENCE_EVERY, self._check_claim)

    def _is_permitted(self) -> bool:
        return self._claim.files.permits(self._claim.attempt.token)

    def _kill_other_nodes(self) -> None:
        if not self._script_was_told:  # After a preemption notice they may be saving.
            self._launch.order(Order.KILL)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """Set a timer, unless this action already has one."""
        self._timers.setdefault(action, time.monotonic() + seconds)

    def _order(self, order: Order, message: str, *details: str) -> bool:
        """Log the message and send the order to the agents. False if it was sent before."""
        if order in self._ordered:
            return False
        self._ordered.add(order)
        self._recorder.say(message)
        self._launch.order(order, *details)
        return True
