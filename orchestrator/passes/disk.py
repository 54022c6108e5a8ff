"""All that a pass reads from the sweep's folder, or writes there."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.model.curve import BriefCurve
from orchestrator.model.script import BranchPoint
from orchestrator.model.site import Snapshot
from orchestrator.model.state import Keeper, State, Status, Ticket
from orchestrator.passes.observe import explained_by_files, read_outcomes, with_checkpoints
from orchestrator.passes.secrets import Secrets
from orchestrator.plan.rows import Plan
from orchestrator.policy.decision import Outcomes
from orchestrator.results.events import events_between
from orchestrator.results.write_back import write_results
from orchestrator.store.attempts import AttemptFiles, save_ticket
from orchestrator.store.curves import load_curve
from orchestrator.store.environment import Environment
from orchestrator.store.files import names_in
from orchestrator.store.journal import append_events
from orchestrator.store.lock import Lease
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper, save_keeper, save_state, was_woken


class Disk:
    """The simulated cluster in the tests has one of its own, which is slow to show a write."""

    def __init__(self, paths: Paths, lease: Lease, stored: State | None) -> None:
        self._paths, self._lease, self._stored = paths, lease, stored

    def outcomes(self, state: State, snapshot: Snapshot) -> Outcomes:
        return read_outcomes(self._paths, state, snapshot)

    def pin(self, state: State) -> State:
        """Pin the whole checkpoints that branches wait for, and leave the rest to the runners."""
        state = with_checkpoints(self._paths, state, pin=True)
        wanted: dict[str, dict[str, BranchPoint]] = {}
        for run in state.runs.values():
            # A pin that a pass has made is listed too, since the runner turns it into a copy.
            if run.branch and run.branch.step is not None and run.active and not run.attempts:
                wanted.setdefault(run.awaits[0], {})[run.branch.pin] = run.branch.as_asked
        for key, points in wanted.items():
            if key in state.runs and state.runs[key].status is not Status.DONE:
                AttemptFiles(self._paths, key).ask_to_pin(list(points.values()))
        return state

    def rescue_outputs(self, state: State) -> None:
        """Move out what killed attempts left in their copies of the code."""
        for key in names_in(self._paths.copies):
            if key in state.runs and state.runs[key].job is None:
                from orchestrator.store.code_copies import CodeCopy

                with suppress(OSError):
                    if copy := CodeCopy.left_by(self._paths, key):
                        copy.dissolve()

    def curves(self, run_keys: Iterable[str]) -> dict[str, BriefCurve | None]:
        return {key: load_curve(self._paths, key) for key in run_keys}

    def save_state(self, state: State) -> None:
        save_state(self._paths, self._lease, state)
        before, self._stored = self._stored, state
        if events := events_between(before, state, time.time()):
            with suppress(OSError):  # A journal that cannot be written must not stop the sweep.
                append_events(self._paths, events)

    def save_ticket(self, ticket: Ticket) -> None:
        save_ticket(self._paths, ticket)

    def permit(self, run_key: str, token: str) -> None:
        files = AttemptFiles(self._paths, run_key)
        if files.permit_holder() != token:
            files.permit(token)

    def outdate(self, run_key: str, token: str) -> None:
        AttemptFiles(self._paths, run_key).outdate(token)

    def ask_for_a_pass(self, homes: Iterable[Path]) -> None:
        for folder in (Paths(home).crowded_out for home in homes):
            with suppress(OSError):
                folder.mkdir(exist_ok=True)
                (folder / str(self._paths.home.stat().st_ino)).symlink_to(self._paths.home)

    def explained(self, state: State, snapshot: Snapshot) -> Snapshot:
        return explained_by_files(self._paths, state, snapshot)

    def secrets(self, senders: Sequence[Environment]) -> Secrets:
        return Secrets(self._paths, senders)

    def load_keeper(self) -> Keeper:
        return load_keeper(self._paths)

    def save_keeper(self, keeper: Keeper) -> None:
        save_keeper(self._paths, keeper)

    def was_woken(self, keeper_id: str) -> bool:
        return was_woken(self._paths, keeper_id)

    def write_sheet(
        self, state: State, save: Callable[[State], None], plan: Plan | None
    ) -> str | None:
        return write_results(self._paths, state, save, plan)
