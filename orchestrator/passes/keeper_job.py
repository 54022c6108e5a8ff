"""Seeing to it that there is exactly one keeper to come, for as long as work remains."""

import time
from contextlib import suppress

from msgspec.structs import replace

from orchestrator.backends.interface import Backend, BackendError
from orchestrator.model.site import Phase, Snapshot
from orchestrator.model.state import Keeper, State
from orchestrator.policy.keeper import next_delay, usual_delay, work_remains
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper, save_keeper, was_woken


class Keeping:
    """A keeper that is running does not count: it may be about to find that no work is left."""

    def __init__(self, paths: Paths, backend: Backend, snapshot: Snapshot) -> None:
        self.keeper = load_keeper(paths)
        self._paths, self._backend = paths, backend
        self._blind = snapshot.error is not None
        self._pending = {k: v for k, v in snapshot.keepers.items() if v.phase is Phase.PENDING}
        self._sound = [k for k, listing in self._pending.items() if listing.obstacle is None]
        self._tried = False

    @property
    def in_place(self) -> bool:
        return self.keeper.job_id in self._sound

    def ensure(self, state: State) -> None:
        settings = state.settings
        if (
            self._blind
            or self._tried
            or not settings.keeper
            or not work_remains(state, time.time())
        ):
            return
        self._tried = True
        wanted = settings.keeper_options, state.home
        serves = self.in_place and (self.keeper.options, self.keeper.home) == wanted
        self._stop(
            {job_id for job_id in self._pending if not serves or job_id != self.keeper.job_id}
        )
        if not serves:
            self._start(state)

    def _start(self, state: State) -> None:
        settings = state.settings
        delay = usual_delay(state, self.keeper.idle_passes)
        try:
            job_id = self._backend.start_keeper(delay, settings.keeper_options)
        except BackendError as error:
            self._save(job_id=None, problem=str(error))
            return
        self._sound.append(job_id)
        self._save(
            job_id=job_id,
            due=time.time() + delay,
            options=settings.keeper_options,
            home=state.home,
            problem=None,
        )

    def pace(self, state: State, *, changed: bool, by_keeper: bool) -> None:
        """After a pass: bring the next one forward if need be, or call it off."""
        now = time.time()
        idle = 0 if changed else self.keeper.idle_passes + by_keeper
        self._save(idle_passes=idle, last_ran=now if by_keeper else self.keeper.last_ran)
        if self._blind:
            return
        if not (state.settings.keeper and work_remains(state, now)):
            self._stop({*self._pending, *self._sound})
            self._save(job_id=None, problem=None)
            return
        delay, job_id = next_delay(state, idle), self.keeper.job_id
        too_late = self.in_place and now + delay + 1 < self.keeper.due
        if job_id and too_late and not was_woken(self._paths, job_id):
            with suppress(BackendError):  # It has just started.
                self._backend.hasten_keeper(job_id, delay)
                self._save(due=now + delay)

    def _stop(self, job_ids: set[str]) -> None:
        if job_ids:
            with suppress(BackendError):  # One that still runs makes a harmless pass.
                self._backend.stop_keepers(sorted(job_ids))
        self._pending = {k: v for k, v in self._pending.items() if k not in job_ids}
        self._sound = [job_id for job_id in self._sound if job_id not in job_ids]

    def _save(self, **changes: object) -> None:
        keeper: Keeper = replace(self.keeper, **changes)
        if keeper != self.keeper:
            save_keeper(self._paths, keeper)
        self.keeper = keeper


def no_keeper(problem: str) -> str:
    return (
        f"The keeper could not be queued ({problem}). Set keeper_partition and keeper_account "
        "under [slurm] and submit again, or leave `sweep watch` running."
    )
