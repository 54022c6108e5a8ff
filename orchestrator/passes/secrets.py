"""Who can send a row's job, since it must get the secrets of its own submit and none is stored."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial

from orchestrator.model import holds
from orchestrator.model.state import ENDED, Run, State
from orchestrator.model.units import name_rows
from orchestrator.results.needs_you import cure_for_secrets
from orchestrator.store.environment import Digests, Environment, load_digests, missing_secrets
from orchestrator.store.paths import Paths


class Secrets:
    """Secrets belong to a file of scripts, which holds all that one command accepted."""

    def __init__(self, paths: Paths, senders: Sequence[Environment]) -> None:
        """`senders` are the variables of this process, and of any other that it can draw on."""
        self._senders, self.digests = senders, cache(partial(load_digests, paths))

    def missing(self, scripts: str) -> list[str]:
        return missing_secrets(scripts, self.digests(scripts), self._senders)

    def at_hand(self, state: State) -> set[str]:
        """The files of the live runs for which this process has every secret."""
        return {each for each in live_scripts(state) if not self.missing(each)}

    def covered(self, state: State, held: Iterable[str]) -> set[str]:
        """The files of the live runs whose secrets are all among those of the files `held`."""
        return {each for each in live_scripts(state) if not self.beyond(self.digests(each), held)}

    def beyond(self, wanted: Digests, held: Iterable[str]) -> list[str]:
        """The names of those wanted secrets that the files `held` do not have with that value."""
        known = {digest for each in held for digest in self.digests(each).values()}
        return sorted(name for name, digest in wanted.items() if digest and digest not in known)

    def holds(self, state: State, with_keeper: Collection[str]) -> dict[str, holds.AnyHold]:
        """Why this process must not send the runs of some files."""
        lacking = live_scripts(state) - self.at_hand(state)
        covered = self.covered(state, with_keeper) if lacking else ()
        return {
            each: holds.KeeperSends()
            if each in covered
            else holds.SecretsMissing(" ".join(self.missing(each)))
            for each in lacking
        }

    def notes(self, state: State, sent: Sequence[Run]) -> list[str]:
        """Warnings for the rows that wait for secrets, and those that were sent unchecked."""
        waiting: dict[holds.SecretsMissing, set[int]] = {}
        for run in state.runs.values():
            if isinstance(run.hold, holds.SecretsMissing):
                waiting.setdefault(run.hold, set()).add(run.idx)
        notes = [
            f"Nothing was sent for {name_rows(sorted(rows))}: {hold}. {cure_for_secrets(hold)}"
            for hold, rows in waiting.items()
        ]
        unchecked = {
            file: [name for name, digest in self.digests(file).items() if digest is None]
            for file in {run.script.file for run in sent}
        }
        if rows := sorted({run.idx for run in sent if unchecked[run.script.file]}):
            names = sorted({name for each in unchecked.values() for name in each})
            notes.append(
                f"An earlier version of sweep accepted {name_rows(rows)}, and kept no digest of "
                f"{', '.join(names)}, so another shell's values may be used. To settle on this "
                f"shell's: `sweep rotate {' '.join(names)}`."
            )
        return notes


def live_scripts(state: State) -> set[str]:
    return {run.script.file for run in state.runs.values() if run.status not in ENDED}
