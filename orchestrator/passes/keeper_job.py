"""Seeing to it that exactly one keeper is queued, for as long as work remains."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import asdict, replace

from orchestrator.backends.api import Scheduler
from orchestrator.model.errors import BackendError, Full
from orchestrator.model.formats import FORMAT
from orchestrator.model.site import Listing, Phase, Snapshot
from orchestrator.model.state import Keeper, State
from orchestrator.passes.disk import Disk
from orchestrator.policy import keeper as policy


class KeeperJob:
    def __init__(self, disk: Disk, backend: Scheduler, snapshot: Snapshot) -> None:
        self.record = disk.load_keeper()
        self.snapshot = snapshot  # It follows the keepers that are started and stopped here.
        self._disk, self._backend = disk, backend
        self._tried = False

    @property
    def is_queued(self) -> bool:
        return policy.is_queued(self.record, self.snapshot)

    @property
    def secrets(self) -> tuple[str, ...]:
        """The files of scripts whose secrets a keeper holds."""
        return self.record.secrets if self.record.job_id in self.snapshot.keepers else ()

    def forget_secrets(self, scripts: Collection[str]) -> None:
        """These files are about to get other secrets than the keeper was handed."""
        self._save(secrets=tuple(each for each in self.record.secrets if each not in scripts))

    def ensure(self, state: State, now: float) -> None:
        if self.snapshot.error or self._tried or not policy.is_wanted(state, now):
            return
        self._tried = True
        secrets = self._disk.secrets(self._backend.senders())
        at_hand = secrets.at_hand(state)
        # A keeper gives way to one that can send all the rows that it can, and more.
        lacks_secrets = secrets.covered(state, self.secrets) < at_hand
        serves = policy.serves(self.record, self.snapshot, state) and not lacks_secrets
        self._stop_all(but=self.record.job_id if serves else None)
        if not serves:
            self._start(state, now, at_hand)

    def succeed_itself(self) -> None:
        """The running keeper will requeue its own job, which takes no second place in the queue."""
        self._stop_all()
        self._save(job_id=policy.running(self.snapshot), problem=None, crowded_out=False)

    def ask_other_sweeps(self) -> bool:
        """With no place even for a keeper, have them make our next pass. False if there is none."""
        homes = self._backend.other_sweeps()
        self._disk.ask_for_a_pass(homes)
        helped = "It starts when another of your sweeps has one to spare."
        alone = "Submit again when some of your jobs have ended, or leave `sweep watch` running."
        self._save(
            problem=f"The cap on jobs leaves this sweep no place. {helped if homes else alone}"
        )
        return bool(homes)

    def pace(self, state: State, now: float, *, news: bool, by_keeper: bool) -> None:
        """After a pass: bring the next one forward if need be, or call it off."""
        idle = 0 if news else self.record.idle_passes + by_keeper
        self._save(idle_passes=idle, last_ran=now if by_keeper else self.record.last_ran)
        if self.snapshot.error:
            return
        if not policy.is_wanted(state, now):
            self._stop_all()
            self._save(job_id=None, problem=None, crowded_out=False)
            return
        delay, job_id = policy.next_delay(state, idle), self.record.job_id
        too_late = policy.is_too_late(self.record, self.snapshot, now + delay)
        if job_id and too_late and not self._disk.was_woken(job_id):
            with suppress(BackendError):  # This fails if the keeper has just started.
                self._backend.hasten_keeper(job_id, delay)
                self._save(due=now + delay)

    def _start(self, state: State, now: float, secrets: Collection[str]) -> None:
        options = state.settings.keeper_options
        idle = self.record.idle_passes
        delay = policy.usual_delay(state, idle)
        try:
            job_id = self._backend.start_keeper(delay, options)
        except BackendError as error:
            self._save(job_id=None, problem=str(error), crowded_out=isinstance(error, Full))
            return
        keepers = self.snapshot.keepers | {job_id: Listing(job_id, Phase.PENDING)}
        self.snapshot = replace(self.snapshot, keepers=keepers)
        queued = Keeper(job_id, now + delay, None, 0, options, state.home, state.python, FORMAT)
        queued = replace(queued, secrets=tuple(sorted(secrets)))
        self._save(**asdict(queued) | {"last_ran": self.record.last_ran, "idle_passes": idle})

    def _stop_all(self, but: str | None = None) -> None:
        if unwanted := [job_id for job_id in policy.pending(self.snapshot) if job_id != but]:
            with suppress(BackendError):  # A keeper that is not stopped makes a harmless pass.
                self._backend.stop_keepers(unwanted)
            left = {k: job for k, job in self.snapshot.keepers.items() if k not in unwanted}
            self.snapshot = replace(self.snapshot, keepers=left)

    def _save(self, **changes: object) -> None:
        record = replace(self.record, **changes)
        if record != self.record:
            self._disk.save_keeper(record)
        self.record = record
