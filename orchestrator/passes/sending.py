"""Handing arrays to the backend: intent first, then action."""

import os
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from orchestrator.backends.protocol import Backend, BackendError, Full, Refused, Unanswered
from orchestrator.decide.actions import Submit
from orchestrator.decide.admit import CAPPED
from orchestrator.decide.settle import UNCONFIRMED
from orchestrator.records.progress import Fault, Reason
from orchestrator.records.state import Job, Run, State, Status
from orchestrator.records.ticket import Task, Ticket
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.frozen import save_ticket
from orchestrator.store.paths import Paths


class Sender:
    def __init__(
        self, paths: Paths, backend: Backend, state: State, save: Callable[[State], None]
    ) -> None:
        self.state = state
        self.problems: list[BackendError] = []
        self._paths, self._backend, self._save = paths, backend, save

    def send(self, submits: Sequence[Submit]) -> None:
        tickets = [self._intend(submit) for submit in submits]
        self._save(self.state)
        for position, (submit, ticket) in enumerate(zip(submits, tickets, strict=True)):
            try:
                self._confirm(submit, self._backend.submit(ticket))
            except Refused as error:
                if submit.excluded:  # They may be the only nodes that meet its constraints.
                    self._update(list(submit.runs))
                    self.send([replace(submit, excluded=())])
                    continue
                self.problems.append(error)
                fault = Fault(Reason.ERROR, str(error))
                self._update([run.dismiss(Status.FAILED, fault) for run in submit.runs])
            except BackendError as error:
                self._stop(error, submits[position:])
                return

    def _stop(self, error: BackendError, unsent: Sequence[Submit]) -> None:
        first = unsent[0]
        if isinstance(error, Unanswered):  # Its intent stands until a pass has looked for it.
            unsent = unsent[1:]
        note = CAPPED if isinstance(error, Full) else str(error)
        self._update([replace(run, note=note) for submit in unsent for run in submit.runs])
        if not isinstance(error, Full):
            self.problems.append(error)
        elif len(first.runs) > 1:  # A cap that could not be read. An array is refused whole.
            self.send([replace(first, runs=first.runs[: len(first.runs) // 2])])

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
