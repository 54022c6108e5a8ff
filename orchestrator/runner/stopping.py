"""Why and how an attempt is stopped before its script ends by itself."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.backends.interface import Allocation, Standing
from orchestrator.model.attempt import STOPPED_BY_US, TIME_IS_UP, Fault, Reason
from orchestrator.runner.claim import Claim, Journal
from orchestrator.runner.launch import Launch
from orchestrator.runner.marks import FENCE_EVERY, Order

TELLING = 10.0  # The longest wait for an agent to say that it has told the script.
UNKILLABLE = 60.0  # After this long, processes that survive SIGKILL are left to the backend.

# Not a preemption, which costs nothing: whatever sent it may do so every time.
SIGNALLED = Fault(Reason.UNFINISHED, "the job was sent SIGTERM")
FENCED = Fault(Reason.NODE_FAILURE, "a later attempt took over")


class Signals:
    """Holds signals until they are asked for. Made first, so that none arrives unheard."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda number, _: self.pending.append(number))


class Stopper:
    def __init__(
        self,
        claim: Claim,
        allocation: Allocation,
        launch: Launch,
        journal: Journal,
        signals: Signals,
    ) -> None:
        self.why: Fault | None = None
        self.standing = Standing()  # As last asked.
        self._claim, self._allocation = claim, allocation
        self._launch, self._journal, self._signals = launch, journal, signals
        self._alarms: dict[Callable[[], None], float] = {}
        self._ordered: set[Order] = set()
        self.after(FENCE_EVERY, self._check_fence)
        if not allocation.enforces_time:
            self._plan_for_time_limit()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self._alarms.setdefault(action, time.monotonic() + seconds)

    def poll(self, script_was_told: bool) -> None:
        if script_was_told and self._allocation.stop_steps in self._alarms:
            self._alarms[self._allocation.stop_steps] = 0
        while self._signals.pending:
            if self._signals.pending.pop(0) == signal.SIGUSR2:
                self._plan_for_time_limit()
            else:
                self._on_sigterm()
        for action, due in list(self._alarms.items()):
            if time.monotonic() >= due:
                del self._alarms[action]
                action()

    def ask_why(self, signalled: bool) -> Fault | None:
        """Why the script was stopped, if it was. A preemption notice reaches it, and not us."""
        self.standing = self._allocation.standing()
        if self.why is FENCED:
            return FENCED
        if not self._claim.files.permits(self._claim.attempt.token):
            return STOPPED_BY_US
        signalled = signalled or signal.SIGTERM in self._signals.pending
        return self.standing.cause or self.why or (SIGNALLED if signalled else None)

    def end(self, why: Fault, order: Order = Order.END) -> None:
        self.why = why
        self._order(order, f"stopping: {why.message}")
        self.after(UNKILLABLE, self._launch.abandon)

    def _on_sigterm(self) -> None:
        why = self.ask_why(signalled=True) or SIGNALLED
        if not self._allocation.enforces_time:
            self.end(why)
            return
        # Slurm kills the job in a moment, and us with it, so write down what is known.
        self.why = why
        self._journal.record(fault=why, requeued=self.standing.requeued)
        self._allocation.wake_keeper()
        if self.standing.may_requeue:  # Only we were signalled, as by `scancel --batch`.
            self._warn(why)

    def _plan_for_time_limit(self) -> None:
        """Slurm's warning can be a minute early, or stand for a preemption. So ask."""
        standing, enforced = self._allocation.standing(), self._allocation.enforces_time
        left = standing.ends_at - time.time() if standing.ends_at else math.inf
        if standing.cause or (enforced and standing == Standing()):
            self._warn(standing.cause or TIME_IS_UP)
        elif standing.time_limit:
            lead = self._claim.ticket.settings.retry.warning_lead(standing.time_limit)
            if left - lead > 0.5:
                self.after(left - lead, self._plan_for_time_limit)
                return
            self._warn(TIME_IS_UP)
            if not enforced:
                self.after(left, lambda: self.end(TIME_IS_UP))

    def _check_fence(self) -> None:
        files, attempt = self._claim.files, self._claim.attempt
        with suppress(OSError):
            if files.last_number() > attempt.number:
                self.end(FENCED, Order.KILL)
            elif not files.permits(attempt.token):
                self.end(STOPPED_BY_US)
        self.after(FENCE_EVERY, self._check_fence)

    def _warn(self, why: Fault) -> None:
        self.why = self.why or why
        first = self._order(Order.WARN, "telling the trainer to save and stop")
        # Such a trainer is below no agent. Its script is told first, or it would run its next line.
        if first and self._claim.script.makes_its_steps:
            self.after(TELLING, self._allocation.stop_steps)

    def _order(self, order: Order, saying: str) -> bool:
        """Each order is given once. False if it was given before."""
        if order in self._ordered:
            return False
        self._ordered.add(order)
        self._journal.say(saying)
        self._launch.order(order)
        return True
