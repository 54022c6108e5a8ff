"""Handing arrays to the backend: intent first, then action."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from orchestrator.backends.interface import Backend, BackendError, Full, Refused, Unanswered
from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.state import Job, Run, State, Status, Task, Ticket
from orchestrator.policy.admit import CAPPED, Submit
from orchestrator.policy.settle import UNCONFIRMED
from orchestrator.store.attempts import AttemptFiles, save_ticket
from orchestrator.store.paths import Paths

AT_ONCE = 4  # Most of an sbatch is waiting, but the controller is shared.


class Sender:
    def __init__(
        self, paths: Paths, backend: Backend, state: State, save: Callable[[State], None]
    ) -> None:
        self.state = state
        self.problems: list[BackendError] = []
        self._paths, self._backend, self._save = paths, backend, save
        self._trouble: BackendError | None = None

    def send(self, submits: Sequence[Submit]) -> None:
        tickets = [self._intend(submit) for submit in submits]
        self._save(self.state)
        self._trouble = None
        with ThreadPoolExecutor(AT_ONCE) as pool:
            replies = list(zip(submits, pool.map(self._hand_over, tickets), strict=True))
        again: list[Submit] = []
        for submit, reply in replies:
            if isinstance(reply, str):
                self._confirm(submit, reply)
            elif isinstance(reply, Refused):
                again += self._refused(submit, reply)
            else:
                self._not_sent(submit, reply)
        # A cap that could not be read. An array is refused whole, so half of one may fit.
        full = next((submit for submit, reply in replies if isinstance(reply, Full)), None)
        if full and len(full.runs) > 1:
            again.append(replace(full, runs=full.runs[: len(full.runs) // 2]))
        if again:
            self.send(again)

    def _hand_over(self, ticket: Ticket) -> str | BackendError:
        """The array's id, or why it has none. A backend in trouble is not asked again."""
        if trouble := self._trouble:
            return trouble if isinstance(trouble, Full) else BackendError(str(trouble))
        try:
            return self._backend.submit(ticket)
        except Refused as error:
            return error
        except BackendError as error:
            self._trouble = error
            return error

    def _refused(self, submit: Submit, error: Refused) -> list[Submit]:
        """What is worth sending again."""
        if submit.excluded:  # They may be the only nodes that meet its constraints.
            self._update(list(submit.runs))
            return [replace(submit, excluded=())]
        self.problems.append(error)
        fault = Fault(Reason.ERROR, str(error))
        self._update([run.dismiss(Status.FAILED, fault) for run in submit.runs])
        return []

    def _not_sent(self, submit: Submit, error: BackendError) -> None:
        if not isinstance(error, Full):
            self.problems.append(error)
        if not isinstance(error, Unanswered):  # Or its intent stands until a pass has looked.
            note = CAPPED if isinstance(error, Full) else str(error)
            self._update([replace(run, note=note) for run in submit.runs])

    def _intend(self, submit: Submit) -> Ticket:
        state, token, now = self.state, os.urandom(4).hex(), time.time()
        tasks, intended = {}, []
        for run in submit.runs:
            task = run.idx % state.site.max_array
            tasks[task] = Task(run.idx, run.number, run.folder, run.script, run.forgiven)
            job = Job(token, task, now, excluded=submit.excluded)
            sent = run.jobs_sent + 1
            intended.append(
                replace(run, status=Status.UNKNOWN, note=UNCONFIRMED, job=job, jobs_sent=sent)
            )
            if run.jobs_sent:
                AttemptFiles(self._paths, run.key).permit(token)
        resources = submit.runs[0].resources
        ticket = Ticket(
            token, state.id, state.logs, resources, state.settings, tasks, submit.excluded
        )
        save_ticket(self._paths, ticket)
        self._update(intended)
        return ticket

    def _confirm(self, submit: Submit, array: str) -> None:
        confirmed = []
        for run in (self.state.runs[each.key] for each in submit.runs):
            assert run.job
            job = replace(run.job, array=array)
            confirmed.append(replace(run, status=Status.QUEUED, note=None, job=job, job_id=job.id))
        self._update(confirmed)

    def _update(self, runs: list[Run]) -> None:
        self.state = self.state.with_runs(runs)
